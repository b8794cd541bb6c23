# LoRA against full training on 2,048 English NLI pairs, and then on as many as the `defaults` grid has. docs/lora.md has the scores.
model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
sources: small
target: nli-en
train: {tasks: [nli-en], steps: 128, batch_size: 16, eval_every: 10000}  # the last model is scored, so dev chooses only the rate

rows:
  - name: full
    axes: {train.lr: [5e-5, 1e-4, 2e-4]}
  - name: LoRA
    settings: {train: {lora: {rank: 16}}}
    axes: {train.lr: [5e-4, 1e-3]}
  - name: LoRA, 14,976 pairs
    settings: {train: {lora: {rank: 16}, steps: 468, batch_size: 32}}
