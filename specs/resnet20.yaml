# ResNet-20 on CIFAR-10, which is downloaded on first use.
data:
  source: cifar10
  augment:
    - translate: 0.125
    - flip
model:
  layers:
    - conv: &conv {filters: 16, padding: same, batch_norm: true, activation: relu}
    - &block
      residual:
        layers:
          - conv: {<<: *conv, filters: same}
          - &last {conv: {<<: *conv, filters: same, activation: none}}
        activation: relu
    - repeat: {times: 2, layers: [*block]}
    - residual: {layers: [conv: {<<: *conv, filters: 32, stride: 2}, *last], activation: relu}
    - repeat: {times: 2, layers: [*block]}
    - residual: {layers: [conv: {<<: *conv, filters: 64, stride: 2}, *last], activation: relu}
    - repeat: {times: 2, layers: [*block]}
    - global_pool
    - dense: {units: classes}
train:
  epochs: 30
  optimizer: {name: sgd, lr: 0.2, nesterov: true, weight_decay: 5e-4}
  schedule: one_cycle
  label_smoothing: 0.1
