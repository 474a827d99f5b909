defaults:
  - output
  - store
  - trainer: device
  - logger: wandb
  - model: timm
  - spp: auto
  - data: folder
  - splitting
  - _self_

data:
  split: null  # val or test: the split to evaluate; unset: test if training uses trainval, else val

seed: 0  # random seed
checkpoint: null  # a checkpoint that provides the frozen network, instead of model
layer: pyramid  # features to probe: pyramid, or fc6, fc7 (a checkpoint's first or second hidden layer)
short_side: null  # input short side in pixels; unset: the checkpoint's, or the paper's 224
protocol: holdout  # holdout, or caltech101: random splits of 30 training and up to 50 test images per class
splits: 10  # number of random splits under protocol=caltech101
c: [0.1, 1, 10, 100]  # candidates for the SVMs' C, selected by cross-validation on the training images
keep_maps: false  # feature cache: keep the feature maps in cache_dir, so that probing another pyramid skips the backbone
