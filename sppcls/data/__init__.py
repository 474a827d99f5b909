"""From an image source to batches: annotation formats, decoding, splits, the image cache, sampling and augmentation."""
