"""The resize rule that the image cache, evaluation and prediction share."""

import math

import numpy as np
from PIL import Image

Shape = tuple[int, int]  # height, width

MAX_AREA = 4  # in squares of the short side: a longer image shrinks, so memory stays bounded
MAX_ASPECT = 16  # a still longer image is squeezed, so its short side keeps half its length
MIN_SIDE = 64  # pixels: no image shrinks to less than a backbone needs


def get_short_side(size: int) -> int:
    """Return the short side that goes with crops of `size` pixels: the paper's 256 for 224."""
    return round(size * 256 / 224)


def get_full_shape(original: Shape, short_side: int) -> Shape:
    """Return the shape at which the network sees a whole image of the `original` shape, for `short_side`."""
    aspect = min(max(original) / min(original), MAX_ASPECT)
    short = min(short_side, max(MIN_SIDE, round(short_side * math.sqrt(MAX_AREA / aspect))))
    long = round(short * aspect)
    return (short, long) if original[0] <= original[1] else (long, short)


def resize(pixels: np.ndarray | Image.Image, shape: Shape) -> np.ndarray:
    """Return `pixels` resampled to `shape` as (H, W, 3) uint8, bilinearly with antialiasing."""
    if isinstance(pixels, np.ndarray):
        if pixels.shape[:2] == shape:
            return pixels
        pixels = Image.fromarray(pixels)
    return np.asarray(pixels.resize(shape[::-1], Image.Resampling.BILINEAR))
