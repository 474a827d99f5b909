# @package _global_
# Section 4.1 of the paper. Batch size, momentum and weight decay are R-CNN's, which it follows.
defaults:
  - fast
  - _self_

# The paper's single scale is [688].
scales: [480, 576, 688, 864, 1200]

model:
  hidden: [4096, 4096]

spp:
  pool: max

proposals:
  method: search
  density: 1

recipe:
  name: paper
  optimizer: sgd
  lr: auto
  weight_decay: 5e-4
  schedule: step
  epochs: 1
  min_steps: 300000
  images: 2
  windows: 64
  hard_negatives: 1.0
  jitter: 0
  graded: false
  dropout: 0.5
  layer_norm: false
  levels: [1, 2, 3, 6]
  context: []
  scoring: svm
  regressor: ridge
  nms: 0.3
