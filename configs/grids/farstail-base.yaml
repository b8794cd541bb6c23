# XLM-R base with all of FarsTail's labels: three methods at one budget, and a student of the `best` grid's large model.
# Run `make results GRID=best` first, in the same `out`. Until then the student's cell is left out.
model: FacebookAI/xlm-roberta-base
sources: small
target: nli-fa
max_length: 256
train:
  tasks: [nli-en, nli-es, nli-de, nli-fr, nli-wiki-swapped]
  epochs: 1
  lr: 5e-5
  warmup: 0.08
  frozen_layers: 6
  eval_every: 10000
finetune: {epochs: 4, batch_size: 16, lr: 4e-5, frozen_layers: 0, layer_decay: 0.9, ema_decay: 0.99, eval_every: 455}

rows:
  - {name: transfer}
  - {name: Reptile, settings: {train: {method: reptile, shot: 5}}}
  - {name: ProtoNet, settings: {train: {method: protonet, episodes: single, shot: 4, queries: 8}}}
  - name: transfer, distilled
    baseline: transfer
    settings:
      finetune: {method: distill, teacher: grids/best/best, fresh_pairs: 1, swapped_pairs: 1, epochs: 2, eval_every: 910}
