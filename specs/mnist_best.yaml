# Chases the MNIST record with one model. For an ensemble, add: --set ensemble=5
data:
  source: mnist
  augment: [translate: 0.08, rotate: 12, scale: 0.12]
model:
  layers:
    - conv: {filters: 32, kernel: 5, padding: same, bias: false}
    - max_pool: 2
    - batch_norm
    - relu
    - conv: &conv {filters: 64, padding: same, batch_norm: true, activation: relu}
    - conv: {filters: 64, padding: same, bias: false}
    - max_pool: 2
    - batch_norm
    - relu
    - repeat: {times: 2, layers: [conv: {<<: *conv, filters: 128}]}
    - global_pool
    - dense: classes
train:
  epochs: 20
  batch_size: 256
  optimizer: {name: muon, lr: 0.01, weight_decay: 0.1}
  schedule: linear
  label_smoothing: 0.1
  weight_averaging: 0.995
