name: finished
seed: 0
data:
  source: mnist
  path: null
  validation: 0.1
  split_seed: 0
  limit: 1000
  test: true
  scaling: standardize
  augment:
    - {translate: 0.1}
  test_augment: []
model:
  layers:
    - conv: {batch_norm: true, activation: relu, bias: true, init: null, filters: 4, kernel: 3, stride: 2, padding: valid}
    - max_pool: {size: 2, stride: null, padding: valid}
    - residual:
        layers:
          - conv: {batch_norm: true, activation: none, bias: true, init: null, filters: 6, kernel: 3, stride: 1, padding: same}
        activation: none
    - {dropout: 0.1}
    - dense: {batch_norm: false, activation: none, bias: true, init: null, units: classes}
  init: auto
train:
  epochs: 2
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
  precision: fp32
resources: {workers: auto, device: cpu}
tune: null
ensemble: 1
