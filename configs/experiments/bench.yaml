# The data of `metalearn bench`: XNLI's test sets in four languages, and FarsTail.
sources: small
tasks:
  nli-en:
    language: en
    train:
      hub: facebook/xnli
      revision: b8dd5d7af51114dbda02c0e3f6133f332186418e
      config: en
      split: test
      stand_in: xnli/test-en.tsv
train: {tasks: [nli-en, nli-es, nli-de, nli-fr]}
