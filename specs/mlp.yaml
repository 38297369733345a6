# One hidden layer. Published: 98.10% after 10 epochs.
published: 0.981
data:
  source: mnist
  augment: [translate: 0.04]
model:
  layers:
    - flatten
    - dense: {units: 784, activation: relu}
    - dense: classes
train:
  epochs: 5
  optimizer: {name: adamw, lr: 1e-3}
  schedule: linear
  label_smoothing: 0.1
