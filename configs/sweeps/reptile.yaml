# An ordinary W&B sweep file. Trials with the same `train` settings share that stage, so its values are listed.
command: [metalearn, run, reptile, sources=small, train.epochs=1, "${args}"]
method: bayes
metric: {name: dev_score, goal: maximize}
run_cap: 24
parameters:
  train.lr: {values: [1.0e-5, 3.0e-5, 1.0e-4]}
  train.shot: {values: [4, 8]}
  finetune.lr: {distribution: log_uniform_values, min: 5.0e-6, max: 5.0e-5}
