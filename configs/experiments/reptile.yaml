# Reptile on four languages, then ordinary fine-tuning on Persian.
target: nli-fa
train: {method: reptile, tasks: [nli-en, nli-es, nli-de, nli-fr], shot: 8}
finetune: {method: supervised}
