# @package _global_
# For a pretrained transformer: the frozen blocks run once per image, and the last blocks train on the cached features.
defaults:
  - finetune
  - _self_

recipe:
  name: top
  lr: 2e-4
  epochs: 5
  batch_size: 16
  blocks: 2
  stored_maps: true
  cells: 0.3
  summary_alone: 0.5
  layer_decay: 1.0

views: [full]

sampler:
  # The short side, which is 13 patches.
  sizes: [182]
  enlarge: 2.5
