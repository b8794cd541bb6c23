# The small setting: 40,040 auxiliary pairs in four languages, for one machine. It trains on XNLI's test sets,
# so these tasks have no test split, and its results are not the paper's setting.
extends: full

# The MultiNLI sample: Williams et al. 2018, mostly under the OANC's licence.
nli-en:
  train:
    - &mnli
      url: https://raw.githubusercontent.com/haoNTT/dsga1011hw2/e4d39102f217ae06d8b149ceb9bf8900f77ac6da/hw2_data/mnli_train.tsv
      stand_in: mnli/mnli_train.tsv
    - <<: &xnli {hub: facebook/xnli, revision: b8dd5d7af51114dbda02c0e3f6133f332186418e, split: test}
      config: en
      stand_in: xnli/test-en.tsv
  test: null
nli-mnli: {language: en, train: [*mnli]}  # without XNLI's rows
nli-es: {train: [{<<: *xnli, config: es, stand_in: xnli/test-es.tsv}], test: null}
nli-de: {train: [{<<: *xnli, config: de, stand_in: xnli/test-de.tsv}], test: null}
nli-fr: {train: [{<<: *xnli, config: fr, stand_in: xnli/test-fr.tsv}], test: null}
nli-ar: {train: [&arabic {<<: *xnli, config: ar, stand_in: xnli/test-ar.tsv}], test: null}
nli-tr: {train: [{<<: *xnli, config: tr, stand_in: xnli/test-tr.tsv}], test: null}
nli-ur: {train: [&urdu {<<: *xnli, config: ur, stand_in: xnli/test-ur.tsv}], test: null}
nli-zh: {train: [{<<: *xnli, config: zh, stand_in: xnli/test-zh.tsv}], test: null}
nli-ar-swapped: {language: ar, train: [*arabic], swap_facts: true}
nli-ur-swapped: {language: ur, train: [*urdu], swap_facts: true}

# 8,500 and 1,268 pairs on Wikipedia's sentences, from the base protocol of Bowman et al. 2020. The premises are CC BY-SA.
nli-wiki: &wiki {language: en, train: [{stand_in: wiki_nli/train.tsv}], dev: [{stand_in: wiki_nli/val.tsv}]}
nli-wiki-swapped: {<<: *wiki, swap_facts: true}

# PersianQA's test set, with ParsiNLU's reading comprehension: Khashabi et al. 2021, CC BY-NC-SA 4.0.
qa-fa:
  train:
    - url: https://raw.githubusercontent.com/sajjjadayobi/PersianQA/ba4806eb7894b1e78e214e16e7e717840c129450/dataset/pqa_test.json
      stand_in: persianqa/pqa_test.json
    - url: https://raw.githubusercontent.com/persiannlp/parsinlu/a3b08d0b93ca84e0017e2f490a2aa3ab36c79885/data/reading_comprehension/train.jsonl
      stand_in: parsinlu/reading_comprehension/train.jsonl
  dev:
    url: https://raw.githubusercontent.com/persiannlp/parsinlu/a3b08d0b93ca84e0017e2f490a2aa3ab36c79885/data/reading_comprehension/dev.jsonl
    stand_in: parsinlu/reading_comprehension/dev.jsonl

# 7,552 and 795 questions, cut by passage from DROP's official dev set. The cut is not published: any other will do.
drop-en: {train: [{stand_in: drop/train.json}], dev: [{stand_in: drop/dev.json}]}
