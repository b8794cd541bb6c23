# DROP on one machine: mBERT, span-only and number-aware, for the same number of steps. docs/results.md has its scores.
model: google-bert/bert-base-multilingual-cased
sources: small
train:
  tasks: [drop-en]
  steps: 1250
  batch_size: 6
  lr: 6e-5
  warmup: 0.06
  frozen_layers: 6
  eval_every: 1250
  score: [drop-en, drop-de, drop-zh, drop-fa, drop-en-few, drop-zh-few]

axes:
  system: &systems
    span-only: {kinds: {drop: drop-span}}
    number-aware: {}
  target: [drop-en, drop-de, drop-zh, drop-fa]

rows:
  - name: few passages
    settings: {target: drop-zh-few, score: [drop-en-few]}
    axes:
      system: *systems
      finetune:
        none: {finetune: null}
        supervised: {finetune: {method: supervised, epochs: 3, batch_size: 6, lr: 2e-5, warmup: 0, frozen_layers: 6}}
