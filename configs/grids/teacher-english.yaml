# XLM-R large that has seen no Persian: the teacher of the `no-labels` grid.
model: FacebookAI/xlm-roberta-large
sources: small
target: nli-fa
max_length: 256
train: {tasks: [nli-wiki-swapped], steps: 420, batch_size: 24, lr: 3e-5, frozen_layers: 8, layer_decay: 0.95, eval_every: 10000}

rows:
  - {name: large}
