# Downloaded into cache_dir, unless data.root is given.
defaults:
  - folder
  - _self_

name: imagenette
