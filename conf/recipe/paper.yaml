# @package _global_
# Section 3.1 of the paper. Batch size, momentum and weight decay are AlexNet's, which it follows.
defaults:
  - fast
  - _self_

recipe:
  name: paper
  optimizer: sgd
  lr: 0.01
  head_lr: ${.lr}
  norm_lr: null
  weight_decay: 5e-4
  schedule: plateau
  warmup: 0.0
  # For ZF-5. The paper trains the other networks for 90.
  epochs: 70
  batch_is_global: true
  norm: lrn
  dropout: 0.5
  label_smoothing: 0.0
  mix: 0.0
  average: 0.0
  balance_classes: false

augment:
  crop: corners
  brightness: 0.0
  contrast: 0.0
  saturation: 0.0
  colour_noise: 0.1
