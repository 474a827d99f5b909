# The keys of the commands that make training and validation sets.
data:
  group: null  # a column or a regular expression on paths: equal values stay in one split; unset: an identifier column or subdirectories; false: none
  val_fraction: 0.2  # fraction held out if there is no validation split
  folds: null  # number of cross-validation folds
  fold: null  # run only the fold with this 0-based index
  bit_depth: null  # of 16-bit files: 2^bit_depth - 1 maps to white; unset: inferred from the training images
  bands: null  # one or three 0-based band indices of a multi-band file; required unless the file declares RGB
