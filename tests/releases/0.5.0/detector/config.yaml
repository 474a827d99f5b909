output_dir: null
cache_dir: cache
data:
  name: folder
  root: data
  max_skipped: 0.2
  store: auto
  batch_size: 2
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
  name: narrow_resnet
  pretrained: false
  hidden:
  - 8
  weights: null
  summary: false
  textures: []
  recipe: null
spp:
  levels:
  - 1
  - 2
  - 4
  pool: avg
  bins: adaptive
resume: false
save_every: 600.0
init: null
early_stopping: null
checkpoint: null
scales:
- 128
proposals:
  density: auto
  method: learned
  count: 300
recipe:
  name: fast
  optimizer: adamw
  lr: 0.001
  weight_decay: 0.05
  schedule: linear
  epochs: 6
  min_steps: 500
  images: 2
  windows: 64
  positives: 0.25
  hard_negatives: 0.5
  jitter: 8
  graded: true
  dropout: 0.0
  layer_norm: true
  levels:
  - 1
  - 2
  - 4
  context: []
  scoring: softmax
  regressor: head
  nms: 0.4
  blocks: 0
