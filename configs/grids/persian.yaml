# Persian NLI on one machine: XLM-R base, with one pass over the 40,040 auxiliary pairs for each method.
model: FacebookAI/xlm-roberta-base
sources: small
target: nli-fa
max_rows: {dev: 1537}  # all of FarsTail's, and as many of each auxiliary task's
train: {tasks: [nli-en, nli-es, nli-de, nli-fr], epochs: 1, lr: 5e-5, warmup: 0.08, frozen_layers: 6, eval_every: 10000}

rows:
  - name: transfer
    axes:
      finetune: &fine-tuned
        none: {finetune: null}
        supervised:
          finetune: &fine-tuning {method: supervised, epochs: 2, lr: 5e-5, warmup: 0.08, frozen_layers: 6, eval_every: 228}
  - {name: Reptile, settings: {train: {method: reptile, shot: 5}}, axes: {finetune: *fine-tuned}}
  - name: ProtoNet
    settings: {train: &protonet {method: protonet, episodes: single, shot: 4, queries: 8, schedule: linear, clip: 1}}
    axes:
      finetune: &episodic-too
        <<: *fine-tuned
        protonet: {finetune: {<<: [*protonet, *fine-tuning]}}
  - name: ProtoNet with DReCa
    settings: {train: {<<: *protonet, dreca: {model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2}}}
    axes: {finetune: *episodic-too}
