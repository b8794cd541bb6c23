# FarsTail with no Persian labels: XLM-R base zero-shot, and then self-trained on FarsTail's training pairs without their labels.
# No stage is chosen on Persian dev rows: each keeps its last model.
model: FacebookAI/xlm-roberta-base
sources: small
target: nli-fa
max_length: 256
train:
  - &mnli {tasks: [nli-mnli], epochs: 1, batch_size: 16, lr: 5e-5, warmup: 0.08, frozen_layers: 6}
  - &swapped {<<: *mnli, tasks: [nli-wiki-swapped], eval_every: 10000}

rows:
  - {name: MNLI, settings: {train: *mnli}}
  - {name: Then swapped facts}
  - name: Then self-training
    baseline: Then swapped facts
    settings:
      finetune: {<<: *swapped, method: distill, tasks: [nli-fa-unlabelled-swapped], lr: 3e-5}
