# Two convolutions. Published: 99.10% after 5 epochs.
published: 0.991
data:
  source: mnist
  scaling: unit
model:
  layers:
    - conv: {filters: 64, activation: relu}
    - max_pool: 2
    - conv: {filters: 64, activation: relu}
    - max_pool: 2
    - flatten
    - dense: {units: 64, activation: relu}
    - dropout: 0.2
    - dense: {units: classes}
train:
  epochs: 5
  batch_size: 64
  optimizer: {name: adam, lr: 3e-3}
  schedule: linear
  label_smoothing: 0.1
