# A detector always starts from a trained backbone, so this is `fast`.
defaults:
  - fast
