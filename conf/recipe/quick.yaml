# @package _global_
# A fast baseline: a linear probe on small images.
defaults:
  - top
  - _self_

recipe:
  name: quick
  epochs: 1
  batch_size: 64
  blocks: 0
  cells: 1.0
  summary_alone: 0.0

sampler:
  sizes: [98]
