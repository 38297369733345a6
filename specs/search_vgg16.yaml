# Which rates and first weights let VGG16 learn? A trial that cannot is stopped by the diagnosis.
data:
  source: mnist
  scaling: unit
model:
  layers:
    - repeat: {times: 2, layers: [conv: &conv {filters: 64, padding: same, activation: relu}]}
    - max_pool: 2
    - repeat: {times: 2, layers: [conv: {<<: *conv, filters: 128}]}
    - max_pool: 2
    - repeat: {times: 3, layers: [conv: {<<: *conv, filters: 256}]}
    - max_pool: 2
    - repeat: {times: 3, layers: [conv: {<<: *conv, filters: 512}]}
    - max_pool: 2
    - repeat: {times: 3, layers: [conv: {<<: *conv, filters: 512}]}
    - max_pool: {size: 2, padding: same}
    - repeat: {times: 2, layers: [dense: {units: 4096, activation: relu}]}
    - dense: classes
train:
  epochs: 4
  batch_size: 64
  optimizer: {name: adam, lr: 2e-4}
  schedule: linear
tune:
  trials: 13
  space:
    model.init: {grid: [auto, glorot, lecun, pytorch]}
    train.optimizer.lr: {loguniform: [1e-5, 3e-3]}
