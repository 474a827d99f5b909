# The keys of the commands that run trained models.
checkpoint: ???  # a checkpoint file, or [a,b] for an ensemble
short_side: null  # classifier: input short side in pixels, with which crops scale; unset: the checkpoint's
scales: null  # detector: input short sides in pixels; unset: the checkpoint's
scoring: null  # detector: softmax or svm; unset: the checkpoint's
regression: true  # detector: apply bounding-box regression; false: return the proposals unchanged
