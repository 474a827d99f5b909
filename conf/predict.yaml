defaults:
  - output
  - trainer: device
  - checkpoints
  - _self_

input: ???  # an image, or a directory to search recursively; for a detector, also a COCO JSON file
format: jsonl  # output format: jsonl or csv
top_k: 5  # classifier: labels per image
view: null  # classifier: full, center, ten_crop or multi_view; unset: the checkpoint's
explain: false  # classifier: write a heat map of the predicted class for each image
min_score: null  # detector: minimum score of written detections; unset: 0.05, or the checkpoint's threshold if lower
draw: false  # detector: write images with the detections drawn on them
