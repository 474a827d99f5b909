# Lightning's Trainer arguments. Add others with a plus: +trainer.min_epochs=2.
defaults:
  - device
  - _self_

strategy: auto  # auto or ddp: either uses DDP if there are several processes
max_epochs: null  # epoch count; unset: recipe.epochs, or 6 on the demo
max_steps: -1  # stop after this many optimizer steps; -1: no limit
max_time: null  # stop after this duration (DD:HH:MM:SS), counted from each start or resume
accumulate_grad_batches: 1  # batches per optimizer step (gradient accumulation)
gradient_clip_val: null  # gradient clipping threshold; unset: no clipping
gradient_clip_algorithm: null  # norm or value; unset: norm
deterministic: false  # use only deterministic algorithms: true, false or warn
benchmark: null  # let cuDNN autotune its convolution algorithms
sync_batchnorm: false  # synchronize BatchNorm statistics across ranks
check_val_every_n_epoch: null  # epochs between validations; unset: as often as recipe.validation_share allows
limit_train_batches: 1.0  # fraction (float) or number (int) of training batches per epoch
limit_val_batches: 1.0  # likewise for validation during training; the final evaluation covers every image
num_sanity_val_steps: 0  # validation batches to run before training
fast_dev_run: false  # run one batch, as a smoke test
log_every_n_steps: 20  # optimizer steps between logged training metrics
enable_progress_bar: true  # show the progress bar
detect_anomaly: false  # enable autograd's anomaly detection
profiler: null  # a Lightning profiler: simple, advanced or pytorch
callbacks: []  # Lightning callbacks, each with Hydra's _target_
cuda_graphs: true  # replay the training step as a CUDA graph where possible (not a Lightning argument)
