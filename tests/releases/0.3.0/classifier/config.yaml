seed: 0
output_dir: classifier-cut
cache_dir: cache
trainer:
  accelerator: cpu
  devices: null
  num_nodes: null
  precision: 32-true
  strategy: auto
  max_epochs: 2
  accumulate_grad_batches: 1
  gradient_clip_val: null
  limit_val_batches: 1.0
  enable_progress_bar: true
  cuda_graphs: true
  max_steps: -1
  max_time: null
  gradient_clip_algorithm: null
  deterministic: false
  benchmark: null
  sync_batchnorm: false
  check_val_every_n_epoch: 1
  limit_train_batches: 1.0
  num_sanity_val_steps: 0
  fast_dev_run: false
  log_every_n_steps: 20
  detect_anomaly: false
  profiler: null
logger:
  kind: csv
model:
  family: timm
  name: narrow_resnet
  pretrained: false
  hidden: []
spp:
  levels:
  - 1
  pool: max
  bins: adaptive
data:
  name: folder
  root: classifier
  batch_size: 8
  split: null
  group: null
  val_fraction: 0.4
  bit_depth: null
  max_skipped: 0.2
  store: auto
resume: true
save_every: 600.0
sampler:
  sizes:
  - 48
  - 64
  schedule: alternate
  keep_aspect: false
recipe:
  name: fast
  optimizer: adamw
  lr: 0.02
  head_lr: 0.0003
  weight_decay: 0.05
  momentum: 0.9
  schedule: linear
  warmup: 0.1
  patience: 5
  epochs: 20
  batch_size: 128
  batch_is_global: false
  norm: batch
  freeze_norm: false
  dropout: 0.5
  label_smoothing: 0.1
  balance_classes: true
augment:
  crop: random
  area:
  - 0.35
  - 1.0
  stretch: 1.33
  flip: true
  flip_vertical: false
  brightness: 0.2
  contrast: 0.2
  colour_noise: 0.0
views:
- center
- full
