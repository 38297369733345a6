# Population-based training finds a schedule for the rate, the dropout and the augmentation.
data:
  source: mnist
  augment: [translate: 0.05]
model:
  layers:
    - conv: {filters: 16, kernel: 5, stride: 2, batch_norm: true, activation: relu}
    - conv: {filters: 32, padding: same, batch_norm: true, activation: relu}
    - max_pool: 2
    - dropout: 0.2
    - dense: classes
train:
  epochs: 8
  optimizer: {name: adamw, lr: 1e-3}
  schedule: constant
tune:
  trials: 8
  scheduler: {name: pbt, interval: 1}
  space:
    train.optimizer.lr: {loguniform: [1e-4, 3e-2]}
    model.layers.3.dropout: {uniform: [0, 0.5]}
    data.augment.0.translate: {uniform: [0, 0.15]}
