# Width, depth, activation and optimizer, starting from a small network and the default optimizer.
data: {source: fashion_mnist, limit: 5000, validation: 0.6, test: false}
vars: {width: 32, depth: 1, activation: relu}
model:
  layers:
    - avg_pool: 2
    - repeat: {times: $depth, layers: [dense: {units: $width, activation: $activation}]}
    - dense: classes
train: {epochs: 8, precision: fp32}
tune:
  space:
    vars.width: {choice: [16, 32, 64, 128]}
    vars.depth: {integer: [1, 3]}
    vars.activation: {choice: [relu, silu, tanh]}
    train.optimizer.name: {choice: [adamw, muon]}
    train.optimizer.lr: {loguniform: [1e-4, 1e-1]}
