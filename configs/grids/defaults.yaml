# Each method with nothing set but its tasks and steps, for at most 15,000 English pairs. docs/results.md has the scores.
sources: small
train: {tasks: [nli-en], eval_every: 10000}  # the last model is scored, so dev chooses nothing
target: nli-en
keep_models: none

axes:
  encoder:
    MiniLM: {model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2}
    XLM-R base: {model: FacebookAI/xlm-roberta-base}
  method:
    supervised: {train: {method: supervised, steps: 468}}
    reptile: {train: {method: reptile, steps: 52}}
    protonet: {train: {method: protonet, steps: 416}}
    maml: {train: {method: maml, steps: 208}}
    protomaml: {train: {method: protomaml, steps: 208}}
