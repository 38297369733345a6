# 99% on MNIST in one short epoch.
data:
  source: mnist
  validation: 0.05
model:
  layers:
    - conv: {filters: 16, kernel: 5, stride: 2, batch_norm: true, activation: relu}
    - conv: {filters: 32, padding: same, bias: false}
    - max_pool: 2
    - batch_norm
    - relu
    - conv: {filters: 64, batch_norm: true, activation: relu}
    - dense: classes
train:
  epochs: 1
  optimizer: {name: muon, lr: 0.015, weight_decay: 0.01}
  schedule: linear
  label_smoothing: 0.1
