defaults:
  - store
  - _self_

clear: false  # remove all image, proposal and feature caches; runs rebuild what they need
