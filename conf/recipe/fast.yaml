# @package _global_
# For training from scratch.
recipe:
  name: fast  # the recipe's name; recipe=auto selects top for model=pretrained, finetune for other pretrained weights, else fast
  optimizer: muon  # muon (backbone weight matrices, with AdamW for the rest), adamw or sgd
  lr: 0.02  # peak learning rate of the backbone
  head_lr: 3e-4  # peak learning rate of the head and, under muon, of all parameters that AdamW trains
  norm_lr: 0.01  # peak learning rate of BatchNorm's affine parameters; unset: that of the adjacent layers
  weight_decay: 0.05  # weight decay coefficient
  momentum: 0.9  # momentum of muon and sgd
  schedule: linear  # linear: decay to zero; plateau: divide by 10, at most twice, when validation stops improving
  warmup: 0.1  # fraction of the run with learning rate warm-up
  patience: 5  # validations without improvement that count as a plateau
  epochs: 20  # epoch count, unless trainer.max_epochs is set
  batch_size: 128  # images per batch, unless data.batch_size is set
  batch_is_global: false  # divide batch_size among devices and accumulated batches
  norm: batch  # normalization in the paper's networks: batch, or lrn (local response normalization)
  freeze_norm: auto  # freeze BatchNorm statistics: true, false or running; auto: false, unless sampler.keep_aspect
  dropout: auto  # dropout probability after each hidden layer; auto: from 0.2 at 5 epochs to 0.5 at 20
  label_smoothing: 0.1  # label smoothing factor
  mix: auto  # fraction of batches with mixup or CutMix; auto: from 0 at 10 epochs to 1 at 80
  average: auto  # weight averaging over this final fraction of the run; auto: up to 0.3, growing as recipe.mix does
  balance_classes: true  # weight the loss by inverse class frequency
  fit_head: false  # linear probe: fit the head to the backbone's features before the first step
  blocks: null  # train only this many of the backbone's last blocks; unset: all layers
  stored_maps: false  # feature cache: run the frozen layers once per image and train on their output, without augmentation
  cells: 1.0  # patch dropout: the fraction of a cached feature map's patch tokens that a step keeps
  summary_alone: 0.0  # branch dropout: the fraction of images whose head sees only the global feature (model.summary)
  layer_decay: 1.0  # layer-wise learning rate decay per block; auto: 0.65 for a transformer, else 1
  validation_share: null  # validation time as a fraction of training time, which sets the validation period; unset: every epoch

views: [center, full]  # test-time views: any of center, full, ten_crop, multi_view

sampler:
  sizes: [180, 224]  # training sizes in pixels (multi-size training)
  enlarge: null  # maximum upscaling factor for the feature cache: small images get a lower size; unset: no limit
  keep_aspect: false  # aspect ratio bucketing at the area of the epoch's size, instead of square crops

unused_augment: error  # error or warn: the response to an augment key set under recipe.stored_maps, which applies none

augment:
  crop: random  # random (random resized crop), or corners: 7/8 of the short side, at the center or a corner
  area: auto  # range of a random crop's area fraction; auto: from [0.6, 1] at 5 epochs to [0.35, 1] at 20
  stretch: 1.33  # maximum factor of a crop's aspect ratio jitter
  flip: auto  # random horizontal flip: true, false, or auto: unless the training images show that it changes labels
  flip_vertical: false  # random vertical flip
  brightness: 0.2  # brightness jitter: 0.2 is a factor from 0.8 to 1.2
  contrast: 0.2  # contrast jitter, likewise
  saturation: auto  # saturation jitter; auto: up to 0.6, growing as recipe.mix does
  colour_noise: 0.0  # standard deviation of AlexNet's PCA color (lighting) noise
