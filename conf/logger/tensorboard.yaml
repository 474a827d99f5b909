_target_: pytorch_lightning.loggers.TensorBoardLogger
name: tensorboard
version: 0  # TensorBoard log version; fixed, so that a resumed run extends the same curves
default_hp_metric: false  # log TensorBoard's placeholder hp_metric
