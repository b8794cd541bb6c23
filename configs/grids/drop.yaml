# "Zero-Shot Cross-Lingual Discrete Reasoning" (Fan and Tian), beside the number-aware model.
# Each system and encoder is trained once, on English. docs/drop.md says which files it needs.
extends: drop

axes:
  system: &systems
    span-only: {kinds: {drop: drop-span}}
    number-aware: {}
  encoder: &encoders
    mBERT: {model: google-bert/bert-base-multilingual-cased}
    XLM-R: {model: FacebookAI/xlm-roberta-base}
  target: [drop-en, drop-de, drop-zh, drop-fa]

rows:
  - name: few passages
    settings: {score: [drop-en-few]}  # what fine-tuning in another language costs in English
    axes:
      system: *systems
      encoder: *encoders
      target: [drop-en-few, drop-de-few, drop-zh-few, drop-fa-few]
      finetune:
        none: {finetune: null}
        supervised: {finetune: {method: supervised, epochs: 3, batch_size: 6, lr: 1e-5, warmup: 0}}

note: >-
  The published figures are for 335 questions on 12 passages that are not public, which the authors took from the
  training set. They are not like for like with any other test set.
quoted_by_type:
  - name: published span-only mBERT (Tables 2 and 3)
    figures:
      drop-en: {all: [27.16, 30.99], number: [3.38, 4.03], span: [78.85, 82.81], spans: [0, 33.36], date: [100, 100]}
      drop-de: {all: [11.94, 17.34], number: [2.42, 3.71], span: [32.69, 42.15], spans: [0, 25.36], date: [50, 50]}
      drop-zh: {all: [6.87, 7.56], number: [0, 0], span: [22.12, 22.12], spans: [0, 10.59], date: [0, 0]}
  - name: published, fine-tuned on Chinese (Table 4)
    figures:
      drop-en-few: {all: [27.16, 30.89]}
      drop-zh-few: {all: [6.57, 7.26]}
