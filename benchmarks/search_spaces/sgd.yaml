# A convolutional network that starts from a common recipe for SGD.
data: {source: fashion_mnist, limit: 5000, validation: 0.6, test: false}
model:
  layers:
    - conv: {filters: 16, kernel: 4, stride: 4, batch_norm: true, activation: relu}
    - dropout: 0.1
    - dense: classes
train:
  epochs: 12
  optimizer: {name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 5e-4}
  precision: fp32
tune:
  space:
    train.optimizer.lr: {loguniform: [1e-3, 1]}
    train.optimizer.momentum: {uniform: [0.5, 0.98]}
    train.optimizer.weight_decay: {loguniform: [1e-5, 1e-1]}
    train.label_smoothing: {uniform: [0, 0.3]}
    model.layers.1.dropout: {uniform: [0, 0.5]}
