# @package _global_
scales: null  # input short sides in pixels; unset: 224, 448 or 672, depending on the size of the training boxes

spp:
  pool: avg

recipe:
  name: fast  # the recipe's name, recorded in the checkpoint; set by recipe=NAME
  optimizer: adamw  # adamw, or sgd with momentum 0.9
  lr: 1e-3  # peak learning rate; auto: the paper's 1e-4 for a classifier's trained layers, and 1e-3 for new ones
  weight_decay: 0.05  # weight decay coefficient
  schedule: linear  # linear: 5% warm-up, then decay to zero; step: divide by 10 after five sixths of the run
  epochs: 6  # epoch count, unless trainer.max_epochs is set. The demo uses 2
  min_steps: 500  # minimum optimizer steps: a small data set gets more epochs to reach it
  images: 8  # images per batch, unless data.batch_size is set
  windows: auto  # RoIs per image; auto: 64, or 128 with selective search
  positives: 0.25  # fraction of RoIs that are jittered ground-truth boxes; with selective search, the maximum foreground fraction
  hard_negatives: 0.5  # selective search: fraction of background RoIs sampled at an IoU of 0.1 or more, if there are enough
  jitter: 8  # selective search: jittered copies of each ground-truth box added to the proposals
  graded: true  # IoU-aware soft targets: the target score grows with the regressed box's IoU; false: 1 from an IoU of 0.5
  dropout: 0.0  # dropout probability after each hidden layer
  layer_norm: true  # use LayerNorm in each hidden layer
  levels: [1, 2, 4]  # pyramid levels of RoI pooling, unless spp.levels is set
  context: auto  # levels of a second pyramid over the RoI's surroundings; auto: [4] with selective search
  scoring: softmax  # softmax, or svm: per-class SVMs on the last hidden layer, with hard-negative mining
  regressor: head  # box regressor; head: trained with the hidden layers; ridge: per-class ridge regression on pooled features
  blocks: 0  # learned proposals: also fine-tune this many of the backbone's last blocks
  nms: 0.4  # IoU threshold of per-class non-maximum suppression
