# Accepts the arguments of the run that it prepares, but needs a different output_dir.
defaults:
  - output
  - store
  - data: folder
  - splitting
  - proposals: default
  - model: zf
  - sampler: default
  # The recipe and the model determine the resolution of the image cache.
  - recipe: auto
  - _self_

data:
  split: null  # val or test: the split to evaluate; unset: test if training uses trainval, else val

task: auto  # classification or detection; auto: detection if data.root has boxes
