# FarsTail with no Persian labels: XLM-R base zero-shot, and then trained on FarsTail's training pairs as a teacher labels them.
# Each stage keeps its last model. Run `make results GRID=teacher-english` first, in the same `out`, or the last cell is left out.
model: FacebookAI/xlm-roberta-base
sources: small
target: nli-fa
max_length: 256
train:
  - &mnli {tasks: [nli-mnli], epochs: 1, batch_size: 16, lr: 5e-5, warmup: 0.08, frozen_layers: 6}
  - &swapped {<<: *mnli, tasks: [nli-wiki-swapped, nli-ar-swapped, nli-ur-swapped], epochs: 0.6, eval_every: 10000}

rows:
  - {name: MNLI, settings: {train: [*mnli]}}
  - {name: Then swapped facts}
  - name: Self-trained
    baseline: Then swapped facts
    settings:
      finetune: &distill {<<: *swapped, method: distill, tasks: [nli-fa-unlabelled-swapped], epochs: 1, lr: 3e-5}
  - name: Taught by large
    baseline: Then swapped facts
    settings:
      finetune: {<<: *distill, teacher: grids/teacher-english/best, keep: 0.5}
