# The options in this directory shadow those of the same name in its parent.
defaults:
  - run
  - model: timm
  - spp: auto
  - proposals: default
  - recipe: auto
  - _self_

data:
  split: null  # val or test: the split to evaluate; unset: test if training uses trainval, else val

checkpoint: null  # a classifier checkpoint that provides the frozen backbone, instead of model
