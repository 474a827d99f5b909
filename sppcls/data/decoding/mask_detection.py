"""Distinguishes segmentation masks from photographs by their pixels."""

import numpy as np
from PIL import Image, ImageFilter

_MAX_LABELS = 32  # most values in an exact label map
_MAX_LOSSY_LABELS = 8  # most values that can be told apart after compression or resampling
_MIN_EDGE_CONTRAST = 40  # 8-bit steps: a smaller difference may be JPEG's ringing


def is_label_map(values: np.ndarray) -> bool:
    """Return whether (H, W, C) `values` form constant regions of a few distinct values."""
    step = max(1, min(values.shape[:2]) // 256)
    values = values[::step, ::step]
    if values.dtype != np.uint8:
        return _is_flat(values) and len(np.unique(values)) <= _MAX_LABELS
    image = Image.fromarray(np.broadcast_to(values[..., :3], (*values.shape[:2], 3)))
    if image.getcolors(_MAX_LABELS) is not None and _is_flat(values):
        return True
    return _is_feathered_binary(gray := image.convert("L")) or _is_lossy_label_map(gray)


def _is_feathered_binary(image: Image.Image) -> bool:
    """Return whether the grayscale `image` is pure black and white, but for the soft edges of a brush."""
    black_count, *gray_counts, white_count = image.histogram()
    return sum(gray_counts) <= min(0.02 * image.width * image.height, 10 * min(black_count, white_count))


def _is_flat(values: np.ndarray) -> bool:
    """Return whether most pixels equal their neighbor. A dark photograph also has few values, but they vary."""
    is_equal = (values[1:, 1:] == values[:-1, :-1]).all(2)
    return bool(is_equal.sum() > 0.85 * is_equal.size)


def _is_lossy_label_map(image: Image.Image) -> bool:
    """Return whether `image` has a few gray levels away from edges, and most edge pixels are near one."""
    gray = np.asarray(image).astype(int)
    local_max, local_min = image.filter(ImageFilter.MaxFilter(5)), image.filter(ImageFilter.MinFilter(5))
    local_range = np.asarray(local_max) - np.asarray(local_min)
    interior, edges = gray[local_range <= _MIN_EDGE_CONTRAST], gray[local_range > _MIN_EDGE_CONTRAST]
    if edges.size == 0 or (local_range <= 1).mean() < 0.4:
        return False
    counts = np.bincount(interior, minlength=256)
    labels = [0, 255]  # thin structures have no interior
    for _ in range(_MAX_LOSSY_LABELS):
        label = int(counts.argmax())
        if counts[label] < 0.002 * interior.size:
            break
        nearby_counts = counts[max(0, label - _MIN_EDGE_CONTRAST // 2) : label + _MIN_EDGE_CONTRAST // 2 + 1]
        if counts[max(0, label - 2) : label + 3].sum() < 0.6 * nearby_counts.sum():
            return False  # shading, and not one value
        labels.append(label)
        nearby_counts[:] = 0
    distance = np.abs(np.arange(256)[:, None] - labels).min(1)
    return bool(counts.sum() <= 0.005 * interior.size and (distance[edges] <= _MIN_EDGE_CONTRAST // 2).mean() >= 0.7)
