# A synthetic sample, made from templates by ../sample/generate.py. Its scores say nothing about real text.
nli-en: {language: en, train: ../sample/en.train.tsv, dev: ../sample/en.dev.tsv}
nli-es: {language: es, train: ../sample/es.train.tsv, dev: ../sample/es.dev.tsv}
nli-de: {language: de, train: ../sample/de.train.tsv, dev: ../sample/de.dev.tsv}
nli-fr: {language: fr, train: ../sample/fr.train.tsv, dev: ../sample/fr.dev.tsv}
nli-fa: {language: fa, train: ../sample/fa.train.tsv, dev: ../sample/fa.dev.tsv, test: ../sample/fa.test.tsv}
qa-fa: {kind: qa, language: fa, train: ../sample/fa.qa-train.jsonl, dev: ../sample/fa.qa-dev.jsonl}
