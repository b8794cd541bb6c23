# XLM-R base on FarsTail alone, in two rounds of two epochs. docs/results.md has its scores.
target: nli-fa
train: {tasks: [nli-fa], epochs: 2, batch_size: 16, lr: 3e-5, warmup: 0.1, eval_every: 455}
finetune: {epochs: 2, batch_size: 32, lr: 2e-5, warmup: 0.05, eval_every: 456}
