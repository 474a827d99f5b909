defaults:
  - auto
  - _self_

levels: [1, 2, 3, 6]
