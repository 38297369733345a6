# Chases the Fashion-MNIST record with one model.
data:
  source: fashion_mnist
  validation: 0.05
  augment: [translate: 0.06, flip, erase: 0.4]
  test_augment: [flip]
model:
  layers:
    - conv: &conv {filters: 32, padding: same, batch_norm: true, activation: relu}
    - conv: {filters: 64, padding: same, bias: false}
    - max_pool: 2
    - batch_norm
    - relu
    - conv: {<<: *conv, filters: 64}
    - conv: {filters: 128, padding: same, bias: false}
    - max_pool: 2
    - batch_norm
    - relu
    - conv: {<<: *conv, filters: 128}
    - conv: {filters: 128, padding: same, bias: false}
    - max_pool: 2
    - batch_norm
    - relu
    - dense: classes
train:
  epochs: 36
  batch_size: 256
  optimizer: {name: muon, lr: 0.01, weight_decay: 0.1}
  schedule: linear
  label_smoothing: 0.1
  weight_averaging: 0.995
