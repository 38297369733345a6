# A small search on MNIST, which starts from the default optimizer. Weak trials are stopped early,
# and the best one is scored on the test set.
data:
  source: mnist
model:
  layers:
    - conv: {filters: 16, kernel: 5, stride: 2, batch_norm: true, activation: relu}
    - conv: {filters: 32, padding: same, batch_norm: true, activation: relu}
    - max_pool: 2
    - conv: {filters: 64, batch_norm: true, activation: relu}
    - dropout: 0.1
    - dense: classes
train:
  epochs: 3
  batch_size: 128
  optimizer: {name: adamw, lr: 1e-3}
  schedule: linear
  label_smoothing: 0.1
tune:
  trials: 8
  searcher: gp
  scheduler: grouped_asha
  space:
    train.optimizer.name: {choice: [adamw, muon]}
    train.optimizer.lr: {loguniform: [3e-4, 3e-2]}
    train.batch_size: {choice: [128, 256]}
    model.layers.4.dropout: {uniform: [0, 0.4]}
