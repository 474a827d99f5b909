# In all files here, a key's trailing comment is its line in --help. Write it once per group.
# A note on a particular value goes on the line above it.
defaults:
  - run
  - model: zf
  - spp: auto
  - sampler: default
  - recipe: auto
  - _self_
