# The paper's questions on one machine: a small encoder, and one pass over the small setting's auxiliary pairs.
model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
sources: small
target: nli-fa
train: {epochs: 1, lr: 1e-4}
finetune: {epochs: 2, lr: 5e-5}
keep_models: best

axes:
  method: [supervised, reptile, protonet]
  languages: [[en], [en, es, de, fr]]
  shot: [4, 8]
  finetune: [none, supervised]
  seed: [0, 1, 2]  # axes.seed=[0] takes a third of the time, and gives no verdicts

rows:
  - {name: no transfer, settings: {train: null}}
