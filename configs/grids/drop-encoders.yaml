# The number-aware model on other encoders than mBERT, trained on English alone with the budget of `drop-small`.
sources: small
target: drop-en
score: [drop-de, drop-zh, drop-fa]
train: {tasks: [drop-en], steps: 1250, batch_size: 6, lr: 6e-5, warmup: 0.06, frozen_layers: 6, eval_every: 1250}

rows:
  - {name: LaBSE, settings: {model: sentence-transformers/LaBSE}}
  - {name: XLM-R large, settings: {model: FacebookAI/xlm-roberta-large, train: {lr: 3e-5, frozen_layers: 12}}}
