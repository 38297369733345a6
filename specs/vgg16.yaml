# VGG16: 33,637,066 parameters on MNIST. The default initialisation and a warm-up let it learn.
published: 0.994
data:
  source: mnist
  scaling: unit
  augment: [translate: 0.07, rotate: 10, scale: 0.1]
model:
  layers:
    - repeat: {times: 2, layers: [conv: {filters: 64, padding: same, activation: relu}]}
    - max_pool: 2
    - repeat: {times: 2, layers: [conv: {filters: 128, padding: same, activation: relu}]}
    - max_pool: 2
    - repeat: {times: 3, layers: [conv: {filters: 256, padding: same, activation: relu}]}
    - max_pool: 2
    - repeat: {times: 3, layers: [conv: {filters: 512, padding: same, activation: relu}]}
    - max_pool: 2
    - repeat: {times: 3, layers: [conv: {filters: 512, padding: same, activation: relu}]}
    - max_pool: {size: 2, padding: same}
    - flatten
    - repeat: {times: 2, layers: [dense: {units: 4096, activation: relu}]}
    - dense: {units: classes}
train:
  epochs: 5
  batch_size: 64
  optimizer: {name: adam, lr: 2e-4}
  schedule: linear
  label_smoothing: 0.1
