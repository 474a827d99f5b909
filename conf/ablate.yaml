defaults:
  - train
  - _self_

seeds: [0, 1, 2]  # each variant is trained once per seed
