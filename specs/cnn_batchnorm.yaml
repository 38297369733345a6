# One convolution, with batch norm. Published: 98.6%.
published: 0.986
data:
  source: mnist
  augment: [translate: 0.04]
model:
  layers:
    - conv: {filters: 32, init: he_uniform, activation: relu}
    - batch_norm
    - max_pool: 2
    - flatten
    - dense: {units: 100, init: he_uniform, activation: relu}
    - dense: classes
train:
  epochs: 4
  optimizer: {name: muon, lr: 5e-3}
  schedule: linear
  label_smoothing: 0.1
