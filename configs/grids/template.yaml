# A grid for your own language. Copy this file next to your data, and change the language and the three paths.
# `metalearn data check FILE` says how a file is read; `metalearn grid FILE --dry-run` says what would run.
tasks:
  mine: {kind: nli, language: id, train: train.tsv, dev: dev.tsv, test: test.tsv}
target: mine

model: FacebookAI/xlm-roberta-base
sources: full  # or small, for a first look
train: {epochs: 1}  # the same budget for every method, which equal `steps` would not be
keep_models: best

axes:
  method: [supervised, reptile, protonet]  # supervised is the baseline that meta-learning has to beat
  languages: [[en], [en, es, de, fr]]
  shot: [4, 8]
  finetune: [none, supervised]  # none is the zero-shot score
  seed: [0, 1, 2]  # with one seed, the report cannot tell a gain from luck

rows:
  - name: no transfer  # the same fine-tuning, from the pretrained model
    settings: {train: null, finetune: {method: supervised}}
