# LoRA against full training on English NLI, at equal data. docs/lora.md has the scores.
model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
sources: small
target: nli-en
# 2,048 pairs. The last model is scored, so dev chooses only the rate.
train: {tasks: [nli-en], steps: 128, batch_size: 16, eval_every: 10000}

rows:
  - name: full
    axes: {train.lr: [1e-4, 2e-4]}
  - name: LoRA
    settings: {train: {lora: {rank: 16}}}
    axes: {train.lr: [5e-4, 1e-3]}
  # The grid `defaults` trains all the weights on the same 14,976 pairs.
  - name: LoRA at its default rate on 14976 pairs
    settings: {train: {lora: {rank: 16}, steps: 468, batch_size: 32}}
