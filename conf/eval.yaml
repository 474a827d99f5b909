defaults:
  - output
  - store
  - trainer: device
  - logger: wandb
  - checkpoints
  - data: folder
  - _self_

data:
  split: null  # the split to evaluate; unset: val, else test, else all images

views: [center, full]  # classifier: test-time views, any of center, full, ten_crop, multi_view
include_trained: false  # also evaluate images from the checkpoint's training set
