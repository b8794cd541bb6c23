# The non-episodic baseline: ordinary training on four languages together, then on Persian.
target: nli-fa
train: {method: supervised, tasks: [nli-en, nli-es, nli-de, nli-fr]}
finetune: {method: supervised}
