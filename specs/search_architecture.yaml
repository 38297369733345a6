# Searches a network's width, depth and activation, with its optimizer, for five minutes.
data:
  source: mnist
vars: {width: 16, depth: 1, activation: relu}
model:
  layers:
    - conv: &conv {filters: $width, padding: same, batch_norm: true, activation: $activation}
    - max_pool: 2
    - repeat: {times: $depth, layers: [conv: {<<: *conv, filters: 2 * $width}]}
    - max_pool: 2
    - repeat: {times: $depth, layers: [conv: {<<: *conv, filters: 4 * $width}]}
    - global_pool
    - dense: classes
train:
  epochs: 4
  optimizer: {name: adamw, lr: 3e-3}
  label_smoothing: 0.1
tune:
  time: 5m
  space:
    vars.width: {choice: [8, 16, 24]}
    vars.depth: {integer: [1, 3]}
    vars.activation: {choice: [relu, silu]}
    train.optimizer.name: {choice: [adamw, muon]}
    train.optimizer.lr: {loguniform: [1e-3, 3e-2]}
