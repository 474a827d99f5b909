# @package _global_
# The recipe that suits the model. sppcls/config/composition.py registers the interpolations that look up its values.
defaults:
  - /recipe_interpolations
