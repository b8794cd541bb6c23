# A minute's work on two CPU cores: a small encoder, on the bundled synthetic sample.
model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
sources: demo
target: nli-fa
train: {method: reptile, tasks: [nli-en, nli-es, nli-de, nli-fr], shot: 3, steps: 10, lr: 2e-4}
finetune: {method: supervised, steps: 15, batch_size: 16, lr: 1e-4}
parallel: {ranks: 2}
