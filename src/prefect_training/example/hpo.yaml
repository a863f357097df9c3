name: boxes
training:
  script: train.py
  resources: {cpus: 1}
  metrics:
    val_accuracy: 'val_accuracy=(\S+)'
    train_loss: 'train_loss=(\S+)'
space:
  lr: {type: float, low: 3e-4, high: 1e-1, log: true}
  width: {type: integer, low: 8, high: 24}
  optimizer: [adam, sgd]
objective: val_accuracy
direction: maximize
strategy: asha
max_trials: 10
max_parallel: 2
seed: 0
