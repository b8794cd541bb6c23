# Ten Indigenous languages of the Americas, at 0, 8 and 32 shots. The model is the first stage of the `no-labels` grid.
model: FacebookAI/xlm-roberta-base
sources: small
max_length: 256
train: {tasks: [nli-mnli], epochs: 1, batch_size: 16, lr: 5e-5, warmup: 0.08, frozen_layers: 6}
evaluate:
  tasks: [americasnli-aym, americasnli-bzd, americasnli-cni, americasnli-gn, americasnli-hch,
    americasnli-nah, americasnli-oto, americasnli-quy, americasnli-shp, americasnli-tar]
  shots: [0, 8, 32]
  draws: 3

rows:
  - {name: MNLI}
