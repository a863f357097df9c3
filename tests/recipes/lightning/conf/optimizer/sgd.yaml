_target_: torch.optim.SGD
lr: 0.01
momentum: 0.9
