# @package _global_
# Full fine-tuning of pretrained weights: a linear probe first, low learning rates, and nearly uncropped images.
defaults:
  - fast
  - _self_

recipe:
  name: finetune
  optimizer: adamw
  lr: 1e-4
  head_lr: 1e-3
  norm_lr: null
  epochs: 4
  batch_size: 32
  # Aspect ratio often correlates with class, so the BatchNorm statistics of a bucketed batch would leak its labels.
  freeze_norm: true
  dropout: 0.5
  mix: 0.0
  average: 0.0
  fit_head: true
  layer_decay: auto
  validation_share: 0.15

sampler:
  keep_aspect: true

augment:
  area: [0.9, 1.0]
  stretch: 1.0
  brightness: 0.1
  contrast: 0.1
  saturation: 0.0
