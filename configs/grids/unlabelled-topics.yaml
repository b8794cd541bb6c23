# Persian topics with no labelled row at all: MiniLM labels SIB-200's training texts by the labels' names, and learns from that.
# Every setting of the two stages is at its default.
model: &minilm sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
tasks:
  topics:
    kind: classification
    language: pes_Arab
    unlabelled:
      url: https://raw.githubusercontent.com/dadelani/sib-200/593cea88519930f776c1a4a1980b6a35b39dca57/data/annotated/pes_Arab/train.tsv
      stand_in: sib200/pes_Arab/train.tsv
    test:
      url: https://raw.githubusercontent.com/dadelani/sib-200/593cea88519930f776c1a4a1980b6a35b39dca57/data/annotated/pes_Arab/test.tsv
      stand_in: sib200/pes_Arab/test.tsv
target: sib-pes_Arab
train: {method: distill, tasks: [topics], teacher: *minilm}
baseline: names

rows:
  - {name: names, settings: {train: null, evaluate: {shots: [0]}}}
  - {name: taught by the names}
  - {name: then self-trained, settings: {finetune: {method: distill, tasks: [topics]}}}
