# Three convolutions. Published: 99.4%.
published: 0.994
data:
  source: mnist
  augment: [translate: 0.04, rotate: 8, scale: 0.08]
model:
  layers:
    - conv: {filters: 32, activation: relu}
    - max_pool: 2
    - conv: {filters: 64, activation: relu}
    - conv: {filters: 64, activation: relu}
    - max_pool: 2
    - flatten
    - dropout: 0.5
    - dense: classes
train:
  epochs: 12
  optimizer: {name: muon, lr: 5e-3}
  schedule: linear
  label_smoothing: 0.1
