# Two sigmoid layers. Published: 98.08% after 10 epochs.
published: 0.9808
data:
  source: mnist
  augment: [translate: 0.04]
model:
  layers:
    - flatten
    - dense: {units: 392, activation: sigmoid}
    - dense: {units: 392, activation: sigmoid}
    - dense: classes
train:
  epochs: 8
  optimizer: {name: adamw, lr: 3e-3}
  schedule: linear
  label_smoothing: 0.1
