"""The perceptual hash of an image: the lowest DCT frequencies of its luminance."""

import struct

import numpy as np
import xxhash
from PIL import Image

THUMBNAIL_SIZE = 32  # pixels of the thumbnail that is transformed
MARGIN = 0.06  # of each side, excluded because a rotated duplicate has filled corners
TONE_COUNT = 16  # equal bands between a thumbnail's darkest and lightest gray

# The cosine terms of a quarter disc, lowest first: unlike a square of them, it holds the same detail after a rotation.
_SQUARE = sorted(np.ndindex(THUMBNAIL_SIZE, THUMBNAIL_SIZE), key=lambda term: term[0] ** 2 + term[1] ** 2)
TERMS = np.array([term for term in _SQUARE if 0 < np.hypot(*term) <= 16.5])  # (T, 2): half-periods in y and x
FREQUENCY = np.hypot(*TERMS.T).astype(np.float32)

FIELDS = np.dtype(
    [
        ("digest", "<u8"),  # hash of the pixels
        ("step", "<f4"),  # gray levels in a unit of `spectrum`
        ("color", "u1", 3),  # the mean
        ("flat", "u1"),  # percentage of the thumbnail that has one of its two most frequent tones
        ("spectrum", "i1", len(TERMS)),  # amplitude times frequency, which is about constant in photographs
    ]
)
SIGNATURE_BYTES: int = FIELDS.itemsize


def compute_dct_basis(size: int) -> np.ndarray:
    """Return the (size, size) DCT basis. Row k has k half-periods and a mean square of 1."""
    basis = np.cos(np.outer(np.arange(size), np.arange(size) + 0.5) * np.pi / size)
    basis[1:] *= np.sqrt(2)
    return basis.astype(np.float32)


_DCT = compute_dct_basis(THUMBNAIL_SIZE) / THUMBNAIL_SIZE
_TERM_INDICES = TERMS @ (THUMBNAIL_SIZE, 1)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_MEAN = np.full(THUMBNAIL_SIZE**2, 1 / THUMBNAIL_SIZE**2, np.float32)


def compute_perceptual_hash(pixels: np.ndarray) -> np.ndarray:
    """Return the (SIGNATURE_BYTES,) uint8 hash of (H, W, 3) uint8 `pixels`.

    Resizing or stretching the image changes little but the field "digest".
    """
    height, width = pixels.shape[:2]
    data = pixels.tobytes()
    box = (MARGIN * width, MARGIN * height, (1 - MARGIN) * width, (1 - MARGIN) * height)
    image = Image.frombytes("RGB", (width, height), data)
    resized = image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR, box)
    thumbnail = np.frombuffer(resized.tobytes(), np.uint8).reshape(-1, 3).astype(np.float32)
    gray = thumbnail.dot(_LUMA)
    gray -= gray.min()
    spectrum = _DCT.dot(gray.reshape(THUMBNAIL_SIZE, THUMBNAIL_SIZE)).dot(_DCT.T).take(_TERM_INDICES) * FREQUENCY
    step = float(np.abs(spectrum).max()) / 127 or 1.0
    tones = np.bincount((gray * (TONE_COUNT / (float(gray.max()) + 1))).astype(np.intp))
    flat = 100 * sum(sorted(tones.tolist())[-2:]) // gray.size
    color = map(round, _MEAN.dot(thumbnail).tolist())
    header = struct.pack("<Qf4B", xxhash.xxh3_64_intdigest(data, seed=width), step, *color, flat)
    return np.frombuffer(header + np.rint(spectrum / step).astype(np.int8).tobytes(), np.uint8)
