# The number-aware model: trained on English DROP, and scored zero-shot in three other languages.
# `kinds.drop=drop-span` makes it the span-only model. docs/drop.md says which files it needs.
model: google-bert/bert-base-multilingual-cased
train:
  tasks: [drop-en]
  epochs: 3
  batch_size: 6
  lr: 3e-5
  warmup: 0.06
  score: [drop-en, drop-de, drop-zh, drop-fa, drop-en-few, drop-de-few, drop-zh-few, drop-fa-few]
