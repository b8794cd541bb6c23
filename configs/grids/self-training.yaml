# The `no-labels` grid's question with MiniLM, for two cores: what does self-training on unlabelled Persian add, with and without swapped facts?
model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
sources: small
target: nli-fa
max_length: 256
train:
  - &mnli {tasks: [nli-mnli], epochs: 1, frozen_layers: 0}
  - &swapped {<<: *mnli, tasks: [nli-wiki-swapped], eval_every: 10000}
baseline: zero-shot

rows:
  - {name: zero-shot}
  - {name: self-trained, settings: {finetune: &self-training {<<: *swapped, method: distill, tasks: [nli-fa-unlabelled]}}}
  - {name: with swapped facts, settings: {finetune: {<<: *self-training, tasks: [nli-fa-unlabelled-swapped]}}}
