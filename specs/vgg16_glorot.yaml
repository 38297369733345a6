# VGG16 as it was published, with Keras's initialisation. It never learns, and is told why.
data:
  source: mnist
  scaling: unit
model:
  init: glorot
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
  optimizer: {name: adam, lr: 1e-3}
  schedule: constant
