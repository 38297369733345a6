# The example of docs/searches.md on fewer pixels. It starts from the default optimizer.
data: {source: mnist, limit: 5000, validation: 0.6, test: false}
vars: {width: 64}
model:
  layers:
    - avg_pool: 2
    - dense: {units: 2 * $width, activation: relu}
    - dropout: 0.2
    - dense: {units: $width, activation: relu}
    - dense: classes
train: {epochs: 10, precision: fp32}
tune:
  space:
    train.optimizer.lr: {loguniform: [1e-4, 1e-1]}
    train.batch_size: {choice: [64, 128, 256]}
    vars.width: {integer: [16, 96]}
    model.layers.2.dropout: {uniform: [0, 0.5]}
