# XLM-R base with all of FarsTail's labels: three methods at one budget, and a student of the `best` grid's large model.
# Transfer starts from the zero-shot model of `no-labels`. Run `make results GRID=best` first, or the student's cell is left out.
model: FacebookAI/xlm-roberta-base
sources: small
target: nli-fa
max_length: 256
train:
  - &mnli {tasks: [nli-mnli], epochs: 1, batch_size: 16, lr: 5e-5, warmup: 0.08, frozen_layers: 6}
  - {<<: *mnli, tasks: [nli-wiki-swapped, nli-ar-swapped, nli-ur-swapped], epochs: 0.6, eval_every: 10000}
finetune: {epochs: 3, batch_size: 16, lr: 5e-5, frozen_layers: 0, layer_decay: 0.9, ema_decay: 0.99, eval_every: 10000}

rows:
  - {name: transfer}
  - {name: Reptile, settings: {train: {method: reptile, shot: 5}}}
  - {name: ProtoNet, settings: {train: {method: protonet, episodes: single, shot: 4, queries: 8}}}
  - name: transfer, distilled
    baseline: transfer
    settings:
      finetune: {method: distill, teacher: grids/best/best, fresh_pairs: 1, swapped_pairs: 1, epochs: 2}
