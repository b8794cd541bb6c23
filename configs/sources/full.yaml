# The full data sets. `stand_in` is the file under `data_dir` that replaces a download.

# FarsTail: Amirkhani et al. 2020, Apache-2.0.
nli-fa:
  language: fa
  train:
    url: https://raw.githubusercontent.com/dml-qom/FarsTail/5d6322c40368ea5fab50e406e083e537a7d97817/data/Train-word.csv
    sha256: 552cfe796652dc5ea02d53cd23e8b9d1d6d243bbf05fea2d9f959e9b851fbdd3
    stand_in: farstail/Train-word.csv
  dev:
    url: https://raw.githubusercontent.com/dml-qom/FarsTail/5d6322c40368ea5fab50e406e083e537a7d97817/data/Val-word.csv
    sha256: a1f2a8bec45a597f5971c58911fabf3d9f7574b819bf637ab94f08f7be1c963e
    stand_in: farstail/Val-word.csv
  test:
    url: https://raw.githubusercontent.com/dml-qom/FarsTail/5d6322c40368ea5fab50e406e083e537a7d97817/data/Test-word.csv
    sha256: d0dd25408036e5dd8587a8e0d98585b46b4a7d0057fece0992fb8d490ad44f4f
    stand_in: farstail/Test-word.csv

# XNLI: Conneau et al. 2018, CC BY-NC 4.0. Its training sets are MultiNLI (Williams et al. 2018), machine-translated.
nli-en:
  language: en
  train:
    <<: &xnli {hub: facebook/xnli, revision: b8dd5d7af51114dbda02c0e3f6133f332186418e}
    config: en
    split: train
    stand_in: xnli/train-en.tsv
  dev: {<<: *xnli, config: en, split: validation, stand_in: xnli/dev-en.tsv}
  test: {<<: *xnli, config: en, split: test, stand_in: xnli/test-en.tsv}
nli-es:
  language: es
  train: {<<: *xnli, config: es, split: train, stand_in: xnli/train-es.tsv}
  dev: {<<: *xnli, config: es, split: validation, stand_in: xnli/dev-es.tsv}
  test: {<<: *xnli, config: es, split: test, stand_in: xnli/test-es.tsv}
nli-de:
  language: de
  train: {<<: *xnli, config: de, split: train, stand_in: xnli/train-de.tsv}
  dev: {<<: *xnli, config: de, split: validation, stand_in: xnli/dev-de.tsv}
  test: {<<: *xnli, config: de, split: test, stand_in: xnli/test-de.tsv}
nli-fr:
  language: fr
  train: {<<: *xnli, config: fr, split: train, stand_in: xnli/train-fr.tsv}
  dev: {<<: *xnli, config: fr, split: validation, stand_in: xnli/dev-fr.tsv}
  test: {<<: *xnli, config: fr, split: test, stand_in: xnli/test-fr.tsv}
nli-ar:
  language: ar
  train: {<<: *xnli, config: ar, split: train, stand_in: xnli/train-ar.tsv}
  dev: {<<: *xnli, config: ar, split: validation, stand_in: xnli/dev-ar.tsv}
  test: {<<: *xnli, config: ar, split: test, stand_in: xnli/test-ar.tsv}
nli-tr:
  language: tr
  train: {<<: *xnli, config: tr, split: train, stand_in: xnli/train-tr.tsv}
  dev: {<<: *xnli, config: tr, split: validation, stand_in: xnli/dev-tr.tsv}
  test: {<<: *xnli, config: tr, split: test, stand_in: xnli/test-tr.tsv}
nli-ur:
  language: ur
  train: {<<: *xnli, config: ur, split: train, stand_in: xnli/train-ur.tsv}
  dev: {<<: *xnli, config: ur, split: validation, stand_in: xnli/dev-ur.tsv}
  test: {<<: *xnli, config: ur, split: test, stand_in: xnli/test-ur.tsv}
nli-zh:
  language: zh
  train: {<<: *xnli, config: zh, split: train, stand_in: xnli/train-zh.tsv}
  dev: {<<: *xnli, config: zh, split: validation, stand_in: xnli/dev-zh.tsv}
  test: {<<: *xnli, config: zh, split: test, stand_in: xnli/test-zh.tsv}

# PersianQA: Ayoubi and Davoodeh 2021, GPL-3.0. It has no dev set, so its test set is the one that models are chosen on.
qa-fa:
  kind: qa
  language: fa
  train:
    url: https://raw.githubusercontent.com/sajjjadayobi/PersianQA/ba4806eb7894b1e78e214e16e7e717840c129450/dataset/pqa_train.json
    stand_in: persianqa/pqa_train.json
  dev:
    url: https://raw.githubusercontent.com/sajjjadayobi/PersianQA/ba4806eb7894b1e78e214e16e7e717840c129450/dataset/pqa_test.json
    stand_in: persianqa/pqa_test.json

# DROP: Dua et al. 2019, CC BY-SA 4.0. Its test set is hidden, and no translation is public: the tests are 12 or more
# passages of your own choice and their translations, in DROP's layout, with the same ids in every language.
drop-en:
  kind: drop
  language: en
  train:
    <<: &drop
      url: https://s3-us-west-2.amazonaws.com/allennlp/datasets/drop/drop_dataset.zip
      sha256: 39d2278a29fd729de301b111a45f434c24834f40df8f4ff116d864589e3249d6
    member: drop_dataset/drop_dataset_train.json
    stand_in: drop/drop_dataset_train.json
  dev: {<<: *drop, member: drop_dataset/drop_dataset_dev.json, stand_in: drop/drop_dataset_dev.json}
  test: &en {stand_in: drop/parallel.en.json}
drop-de: {kind: drop, language: de, test: &de {stand_in: drop/parallel.de.json}}
drop-zh: {kind: drop, language: zh, test: &zh {stand_in: drop/parallel.zh.json}}
drop-fa: {kind: drop, language: fa, test: &fa {stand_in: drop/parallel.fa.json}}

# The same files, cut so that a model can be fine-tuned on a few of the passages.
drop-en-few:
  kind: drop
  language: en
  train: {<<: *en, passages: 1-4}
  dev: {<<: *en, passages: 5-6}
  test: {<<: *en, passages: 7-}
drop-de-few:
  kind: drop
  language: de
  train: {<<: *de, passages: 1-4}
  dev: {<<: *de, passages: 5-6}
  test: {<<: *de, passages: 7-}
drop-zh-few:
  kind: drop
  language: zh
  train: {<<: *zh, passages: 1-4}
  dev: {<<: *zh, passages: 5-6}
  test: {<<: *zh, passages: 7-}
drop-fa-few:
  kind: drop
  language: fa
  train: {<<: *fa, passages: 1-4}
  dev: {<<: *fa, passages: 5-6}
  test: {<<: *fa, passages: 7-}
