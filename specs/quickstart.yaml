# A small search on MNIST. ASHA stops the weak trials, and the best one is scored on the test set.
data:
  source: mnist
model:
  layers:
    - conv: {filters: 16, padding: same, bias: false}
    - max_pool: 2
    - batch_norm
    - relu
    - conv: {filters: 32, padding: same, bias: false}
    - max_pool: 2
    - batch_norm
    - relu
    - conv: {filters: 64, padding: same, bias: false}
    - max_pool: 2
    - batch_norm
    - relu
    - dropout: 0.1
    - dense: {units: classes}
train:
  epochs: 3
  batch_size: 128
  optimizer: adamw
  schedule: linear
  label_smoothing: 0.1
tune:
  trials: 8
  scheduler: asha
  space:
    train.optimizer.lr: {loguniform: [3e-4, 3e-2]}
    train.batch_size: {choice: [128, 256]}
    model.layers.12.dropout: {uniform: [0, 0.4]}
