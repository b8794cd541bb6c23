# XLM-R base on FarsTail alone. docs/results.md has its scores.
target: nli-fa
finetune: {epochs: 5, batch_size: 32, lr: 2e-5, warmup: 0.1, eval_every: 228}
