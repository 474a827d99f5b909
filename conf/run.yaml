# The keys of the commands that train.
defaults:
  - output
  - store
  - data: folder
  - splitting
  - trainer: default
  - logger: wandb
  - _self_

data:
  batch_size: null  # images per batch and device; unset: the recipe's, or fewer for a small data set

init: null  # a checkpoint to initialize from. It determines the architecture, and classes are matched by name
early_stopping: null  # stop after this many validations without improvement
seed: 0  # random seed
resume: false  # resume the run in output_dir, or start it if there is none
save_every: 600  # seconds between checkpoints within a long epoch
