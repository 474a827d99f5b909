# The best accuracy for its training time on your own images: DINOv2-small with registers.
defaults:
  - timm
  - _self_

name: vit_small_patch14_reg4_dinov2.lvd142m
textures: [0.33, 0.67]
recipe: top  # the recipe that recipe=auto selects for this model
