# A few minutes on two CPU cores: a small encoder, two ranks, and the bundled synthetic sample.
extends: demo

axes:
  method:
    supervised: {train: {method: supervised, steps: 14, batch_size: 16}}
    reptile: {train.method: reptile}
    protonet: {train: {method: protonet, queries: 1, steps: 12, lr: 1e-4}}
  finetune: [none, supervised]
