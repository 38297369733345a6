name: pbt
seed: 0
data:
  source: mnist
  path: null
  test_path: null
  size: null
  channels: null
  resize: stretch
  pixel_range: null
  bits: 16
  skip_unreadable: false
  label_column: null
  path_column: null
  group_column: null
  split_column: null
  picture_folder: null
  test_share: 0.1
  validation: 0.1
  split_seed: 0
  limit: 600
  test: true
  scaling: auto
  augment: []
  test_augment: []
model:
  layers:
    - conv: {batch_norm: false, activation: relu, bias: true, init: null, filters: 4, kernel: 3, stride: 2, padding: valid}
    - max_pool: {size: 2, stride: null, padding: valid}
    - dense: {batch_norm: false, activation: none, bias: true, init: null, units: classes}
  init: auto
train:
  epochs: 3
  batch_size: 32
  accumulate: 1
  optimizer:
    name: adamw
    lr: 0.01
    betas: [0.9, 0.999]
    eps: 1e-08
    weight_decay: 0.01
  schedule: {name: cosine, warmup: 0.05, final: 0.0}
  label_smoothing: 0.0
  clip_norm: null
  class_weights: null
  weight_averaging: null
  diagnose: true
  early_stopping: null
  metric: accuracy
  precision: auto
resources: {workers: auto, device: cpu}
tune:
  trials: 4
  time: null
  target: null
  searcher: tpe
  scheduler: {name: pbt, interval: 1, quantile: 0.25}
  space:
    train.optimizer.lr:
      loguniform: [0.0001, 0.05]
ensemble: 1
