defaults:
  - output
  - store
  - data: folder
  - splitting
  - _self_

checkpoint: ???  # the checkpoint file to export
precision: float32  # float32, or int8: quantization calibrated on data.root, or else on the data of the checkpoint's run
scales: null  # detector: input short side in pixels; unset: the checkpoint's
max_drop: 0.01  # maximum loss from int8 in the metric that selects best.ckpt (balanced accuracy, mAP or COCO AP)
