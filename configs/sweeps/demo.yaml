# Two quick trials that share their `train` stage.
command: [metalearn, run, demo, "${args}"]
method: grid
metric: {name: dev_score, goal: maximize}
parameters:
  finetune.lr: {values: [1.0e-5, 1.0e-4]}
