defaults:
  - optimizer: adam
  - _self_

seed: 1
batch_size: 16
output_dir: ${hydra:runtime.output_dir}
model:
  width: 32
trainer:
  accelerator: auto
  devices: 2
  max_epochs: 10
  log_every_n_steps: 4
