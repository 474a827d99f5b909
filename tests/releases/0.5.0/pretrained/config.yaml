output_dir: null
cache_dir: cache
data:
  name: folder
  root: data
  max_skipped: 0.2
  store: auto
  batch_size: 8
  split: null
  group: null
  val_fraction: 0.2
  bit_depth: null
  labels: null
  image_column: null
  label_columns: null
  label_separator: null
  splits: null
  folds: null
  fold: null
  empty_images: auto
  screen: true
trainer:
  accelerator: cpu
  devices: null
  num_nodes: null
  precision: 32-true
  strategy: auto
  max_epochs: 2
  accumulate_grad_batches: 1
  gradient_clip_val: null
  check_val_every_n_epoch: null
  limit_train_batches: 1.0
  limit_val_batches: 1.0
  sync_batchnorm: false
  benchmark: null
  deterministic: false
  enable_progress_bar: true
  cuda_graphs: true
  callbacks: []
  max_steps: -1
  max_time: null
  gradient_clip_algorithm: null
  num_sanity_val_steps: 0
  fast_dev_run: false
  log_every_n_steps: 20
  detect_anomaly: false
  profiler: null
logger:
  kind: csv
seed: 0
model:
  family: timm
  name: narrow_vit
  pretrained: false
  hidden: []
  weights: null
  summary: false
  textures:
  - 0.33
  - 0.67
  recipe: top
spp:
  levels:
  - 1
  - 2
  pool: all
  bins: adaptive
resume: false
save_every: 600.0
init: null
early_stopping: null
sampler:
  sizes:
  - 32
  schedule: alternate
  keep_aspect: true
  enlarge: 2.5
recipe:
  name: top
  optimizer: adamw
  lr: 0.0002
  head_lr: 0.001
  weight_decay: 0.05
  momentum: 0.9
  schedule: linear
  warmup: 0.1
  patience: 5
  epochs: 5
  batch_size: 16
  batch_is_global: false
  norm: batch
  freeze_norm: true
  dropout: 0.5
  label_smoothing: 0.1
  balance_classes: true
  fit_head: true
  blocks: 2
  stored_maps: true
  cells: 0.3
  summary_alone: 0.5
  layer_decay: 1.0
  validation_share: 0.15
  norm_lr: null
  mix: 0.0
  average: 0.0
augment:
  crop: random
  area:
  - 0.9
  - 1.0
  stretch: 1.0
  flip: true
  flip_vertical: false
  brightness: 0.1
  contrast: 0.1
  colour_noise: 0.0
  saturation: 0.0
views:
- full
