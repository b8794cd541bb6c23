# A short budget on which Reptile's updates are compared: 80 outer steps of 4 tasks, scored on XNLI's English dev set.
model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
sources: small
tasks:
  mnli:
    language: en
    train:
      url: https://raw.githubusercontent.com/haoNTT/dsga1011hw2/e4d39102f217ae06d8b149ceb9bf8900f77ac6da/hw2_data/mnli_train.tsv
      stand_in: mnli/mnli_train.tsv
  xnli-en:
    language: en
    train:
      <<: &xnli {hub: facebook/xnli, revision: b8dd5d7af51114dbda02c0e3f6133f332186418e, split: test}
      config: en
      stand_in: xnli/test-en.tsv
    dev: {<<: *xnli, config: en, split: validation, stand_in: xnli/dev-en.tsv}
  xnli-es: {language: es, train: {<<: *xnli, config: es, stand_in: xnli/test-es.tsv}}
  xnli-de: {language: de, train: {<<: *xnli, config: de, stand_in: xnli/test-de.tsv}}
  xnli-fr: {language: fr, train: {<<: *xnli, config: fr, stand_in: xnli/test-fr.tsv}}
target: xnli-en
train:
  method: reptile
  tasks: [mnli, xnli-en, xnli-es, xnli-de, xnli-fr]
  shot: 5
  steps: 80
  eval_every: 80
