# A synthetic sample, made from templates by the scripts in ../sample. Its scores say nothing about real text.
nli-en: {language: en, train: ../sample/en.train.tsv, dev: ../sample/en.dev.tsv}
nli-es: {language: es, train: ../sample/es.train.tsv, dev: ../sample/es.dev.tsv}
nli-de: {language: de, train: ../sample/de.train.tsv, dev: ../sample/de.dev.tsv}
nli-fr: {language: fr, train: ../sample/fr.train.tsv, dev: ../sample/fr.dev.tsv}
nli-fa: {language: fa, train: ../sample/fa.train.tsv, dev: ../sample/fa.dev.tsv, test: ../sample/fa.test.tsv}
qa-fa: {kind: qa, language: fa, train: ../sample/fa.qa-train.jsonl, dev: ../sample/fa.qa-dev.jsonl}
drop-en:
  kind: drop
  language: en
  train: ../sample/en.drop-train.json
  dev: ../sample/en.drop-dev.json
  test: ../sample/en.drop-test.json
drop-de: {kind: drop, language: de, test: ../sample/de.drop-test.json}
drop-zh: {kind: drop, language: zh, test: ../sample/zh.drop-test.json}
drop-fa: {kind: drop, language: fa, test: ../sample/fa.drop-test.json}
drop-en-few:
  kind: drop
  language: en
  train: {path: ../sample/en.drop-test.json, passages: 1-4}
  dev: {path: ../sample/en.drop-test.json, passages: 5-6}
  test: {path: ../sample/en.drop-test.json, passages: 7-}
drop-de-few:
  kind: drop
  language: de
  train: {path: ../sample/de.drop-test.json, passages: 1-4}
  dev: {path: ../sample/de.drop-test.json, passages: 5-6}
  test: {path: ../sample/de.drop-test.json, passages: 7-}
drop-zh-few:
  kind: drop
  language: zh
  train: {path: ../sample/zh.drop-test.json, passages: 1-4}
  dev: {path: ../sample/zh.drop-test.json, passages: 5-6}
  test: {path: ../sample/zh.drop-test.json, passages: 7-}
drop-fa-few:
  kind: drop
  language: fa
  train: {path: ../sample/fa.drop-test.json, passages: 1-4}
  dev: {path: ../sample/fa.drop-test.json, passages: 5-6}
  test: {path: ../sample/fa.drop-test.json, passages: 7-}
topics-en:
  kind: classification
  language: en
  train: ../sample/en.topics-train.tsv
  test: ../sample/en.topics-test.tsv
topics-es:
  kind: classification
  language: es
  train: ../sample/es.topics-train.tsv
  test: ../sample/es.topics-test.tsv
topics-de:
  kind: classification
  language: de
  train: ../sample/de.topics-train.tsv
  test: ../sample/de.topics-test.tsv
topics-fa:
  kind: classification
  language: fa
  train: ../sample/fa.topics-train.tsv
  test: ../sample/fa.topics-test.tsv
topics-sw:
  kind: classification
  language: sw
  train: ../sample/sw.topics-train.tsv
  test: ../sample/sw.topics-test.tsv
