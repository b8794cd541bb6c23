# The paper's training sets: XTREME's translations of MultiNLI (Hu et al. 2020), which differ from the hub's.
extends: full

nli-es:
  train:
    - url: https://storage.googleapis.com/xtreme_translations/XNLI/translate-train/en-es-translated.tsv
      stand_in: xtreme/en-es-translated.tsv
      columns: {premise: 3, hypothesis: 4, label: 5}
      quoting: none

nli-de:
  train:
    - url: https://storage.googleapis.com/xtreme_translations/XNLI/translate-train/en-de-translated.tsv
      stand_in: xtreme/en-de-translated.tsv
      columns: {premise: 3, hypothesis: 4, label: 5}
      quoting: none

nli-fr:
  train:
    - url: https://storage.googleapis.com/xtreme_translations/XNLI/translate-train/en-fr-translated.tsv
      stand_in: xtreme/en-fr-translated.tsv
      columns: {premise: 3, hypothesis: 4, label: 5}
      quoting: none
