# One convolution. Published: 98.7%.
published: 0.987
data:
  source: mnist
  augment: [translate: 0.04]
model:
  layers:
    - conv: {filters: 32, init: he_uniform, activation: relu}
    - max_pool: 2
    - flatten
    - dense: {units: 100, init: he_uniform, activation: relu}
    - dense: classes
train:
  epochs: 4
  optimizer: {name: muon, lr: 5e-3}
  schedule: linear
  label_smoothing: 0.1
