# ResNet-20's accuracy on CIFAR-10 in a quarter of its time.
# The network is a narrower relative of Keller Jordan's airbench (arXiv 2404.00498).
data:
  source: cifar10
  augment: [translate: 0.06, flip: {alternate: true}]
  test_augment: [flip]
model:
  layers:
    - conv: {filters: 24, kernel: 2}
    - gelu
    - conv: &conv {filters: 48, padding: same, bias: false, init: identity}
    - max_pool: 2
    - batch_norm: 0.4
    - gelu
    - &second
      repeat: {times: 1, layers: [conv: {<<: *conv, filters: same}, batch_norm: 0.4, gelu]}
    - conv: {<<: *conv, filters: 128}
    - max_pool: 2
    - batch_norm: 0.4
    - gelu
    - *second
    - conv: {<<: *conv, filters: 160}
    - max_pool: 2
    - batch_norm: 0.4
    - gelu
    - *second
    - global_pool: max
    - dense: classes
train:
  epochs: 7
  batch_size: 256
  optimizer: {name: muon, lr: 0.02, weight_decay: 0.2}
  schedule: linear
  label_smoothing: 0.2
