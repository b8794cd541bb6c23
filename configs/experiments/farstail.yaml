# XLM-R base on FarsTail alone, in fewer and larger steps than the paper's five epochs at 1e-5.
target: nli-fa
finetune: {method: supervised, epochs: 2, batch_size: 16, lr: 3e-5, warmup: 0.1, eval_every: 455}
