defaults:
  - output
  - store
  - trainer: device
  - model: pretrained
  - spp: auto
  - data: folder
  - _self_

data:
  group: null  # a column, or a regular expression on paths: images with equal values stay in one fold
  bit_depth: null  # of 16-bit files: 2^bit_depth - 1 maps to white; unset: inferred from the images
  bands: null  # one or three 0-based band indices of a multi-band file; required unless the file declares RGB

seed: 0  # random seed of the folds and of any new weights
short_side: 126  # input short side in pixels; increase it if classes differ in small details
folds: 5  # cross-validation folds: each image is scored by a linear probe fitted on the other folds
