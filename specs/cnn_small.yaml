# A small network with heavy dropout. Published: 98.5% after 50 epochs.
published: 0.985
data:
  source: mnist
model:
  layers:
    - conv: {filters: 10, kernel: 5, activation: relu}
    - max_pool: 2
    - conv: {filters: 20, kernel: 5, activation: relu}
    - channel_dropout: 0.5
    - max_pool: 2
    - flatten
    - dense: {units: 50, activation: relu}
    - dropout: 0.5
    - dense: classes
train:
  epochs: 15
  optimizer: {name: muon, lr: 5e-3}
  schedule: linear
  label_smoothing: 0.1
