# Three padded convolutions. Published: 99.19% after 15 epochs.
published: 0.9919
data:
  source: mnist
  augment: [translate: 0.04]
model:
  layers:
    - conv: {filters: 32, padding: same, activation: relu}
    - max_pool: 2
    - conv: {filters: 64, padding: same, activation: relu}
    - max_pool: 2
    - conv: {filters: 64, padding: same, activation: relu}
    - max_pool: 2
    - flatten
    - dense: {units: 512, activation: relu}
    - dense: classes
train:
  epochs: 4
  optimizer: {name: muon, lr: 5e-3}
  schedule: linear
  label_smoothing: 0.1
