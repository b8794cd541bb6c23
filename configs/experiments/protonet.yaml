# A prototypical network on four languages, then episodic fine-tuning on Persian.
target: nli-fa
train: {method: protonet, tasks: [nli-en, nli-es, nli-de, nli-fr], shot: 8}
finetune: {method: protonet, shot: 8}
