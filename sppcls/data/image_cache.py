"""Decoded images at their original aspect ratios, concatenated in one memory-mapped file."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from sppcls.data.decoding.decoder import decode
from sppcls.data.decoding.pixel_range import LEVEL_COUNT, PixelRange
from sppcls.data.decoding.resize import get_full_shape, resize
from sppcls.data.quality.perceptual_hash import SIGNATURE_BYTES
from sppcls.data.sources.base import ImageSource, SourceFile

log = logging.getLogger(__name__)

# raw: uint8 pixels. jpeg: the same, compressed. files: no pixels; the originals are decoded when needed.
StorageFormat = Literal["raw", "jpeg", "files"]

RECORD = np.dtype(
    [
        ("key", "<u8"),  # see SourceFile.hash_fingerprint
        ("digest", "<u8"),  # hash of its content
        ("offset", "<i8"),
        ("length", "<i8"),
        ("shape", "<i4", 2),  # as stored
        ("original", "<i4", 2),
        ("band_count", "<i4"),  # see DecodedImage.band_count
        ("levels", "<f4", LEVEL_COUNT),  # see DecodedImage.levels
        ("mapping", "<u8"),  # hash of the pixel range that it was decoded under
        ("signature", "u1", SIGNATURE_BYTES),
    ]
)
JPEG_QUALITY = 95


def encode_pixels(pixels: np.ndarray, storage_format: StorageFormat) -> bytes:
    """Return the bytes that a cache of `storage_format` keeps for (H, W, 3) uint8 `pixels`."""
    if storage_format == "jpeg":
        import imagecodecs

        return bytes(imagecodecs.jpeg8_encode(pixels, level=JPEG_QUALITY))
    return pixels.tobytes() if storage_format == "raw" else b""


@dataclass(frozen=True)
class ImageCache:
    """The readable images of one source. A row is an index into both `files` and `records`."""

    source: ImageSource
    files: list[str]
    records: np.ndarray
    blob: np.ndarray
    form: StorageFormat
    short_side: int
    pixel_range: PixelRange
    skipped: dict[str, str]  # file: reason
    _changed_rows: set[int] = field(default_factory=set)  # see `has_changed`

    @property
    def directory(self) -> Path:
        """The root of `source`, which need not be a directory."""
        return self.source.root

    def get_file(self, row: int) -> SourceFile:
        """Return the encoded image of `row`."""
        return SourceFile(self.source, self.files[row])

    def read_cached(self, row: int) -> np.ndarray:
        """Return the (H, W, 3) uint8 training pixels of `row`, which are no larger than its full shape."""
        record = self.records[row]
        data = self.blob[record["offset"] : record["offset"] + record["length"]]
        if self.form == "raw":
            return data.reshape(*record["shape"], 3)
        if self.form == "jpeg":
            import imagecodecs  # it holds the GIL for less of each image than Pillow does

            return imagecodecs.jpeg8_decode(data.tobytes())
        pixels = decode(self.get_file(row), self.short_side, self.pixel_range).pixels
        return resize(pixels, tuple(record["shape"].tolist()))  # a changed file may have another shape

    def read_full(self, row: int, short_side: int) -> np.ndarray:
        """Return the whole image of `row` at `short_side`, as (H, W, 3) uint8: the pixels that prediction decodes."""
        if self.form == "raw" and short_side == self.short_side:
            pixels = self.read_cached(row)
        else:
            pixels = self._decode_and_verify(row, short_side)
        return resize(pixels, get_full_shape(tuple(self.records["original"][row].tolist()), short_side))

    def has_changed(self, row: int) -> bool:
        """Return whether `read_full` has read other bytes for `row` than those of its digest.

        Call it after `read_full`, and if it is true, cache nothing from those pixels under that digest.
        """
        return row in self._changed_rows

    def _decode_and_verify(self, row: int, short_side: int) -> np.ndarray:
        file = self.get_file(row)
        image, identity = file.read_with_identity(lambda file: decode(file, short_side, self.pixel_range))
        if identity is None or identity.digest != int(self.records["digest"][row]):
            if not self._changed_rows:
                log.warning(
                    f"{file} changed during the run. Changed files are used with their new content and "
                    "their old labels, and nothing is cached from them. Run again for consistent results."
                )
            self._changed_rows.add(int(row))
        return image.pixels
