"""The forms in which an image can be passed to the decoder."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from sppcls.data.decoding.image_types import list_image_keys
from sppcls.data.sources import locate_file, open_source
from sppcls.data.sources.base import SourceFile

type ImageInput = str | os.PathLike | SourceFile | io.IOBase | bytes | Image.Image | np.ndarray | torch.Tensor

_CHANNELS = (1, 3, 4)


def get_input_path(image: ImageInput) -> str | None:
    """Return the path by which outputs name `image`, or None for one in memory."""
    if isinstance(image, SourceFile):
        return str(image)
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


def expand_inputs(inputs: ImageInput | Iterable[ImageInput]) -> Iterator[ImageInput]:
    """Yield the images of one or many `inputs`: each batch's, and `root / key` for those of each image source."""
    for item in [inputs] if isinstance(inputs, ImageInput.__value__) else inputs:  # type: ignore[union-attr]
        has_paths = isinstance(item, np.ndarray) and item.dtype.kind in "OU"  # as a table's column does
        if isinstance(item, np.ndarray | torch.Tensor) and (item.ndim == 4 or has_paths):
            yield from expand_inputs(list(item))
        elif isinstance(item, str | os.PathLike) and (source := open_source(Path(item))) is not None:
            yield from (source.root / key for key in list_image_keys(source))
        else:
            yield item


def open_input(image: ImageInput) -> AbstractContextManager[Any]:
    """Return a context that gives `image` as a seekable binary stream or a PIL image. The caller's own stays open.

    An array of more than 8 bits becomes a TIFF in memory, so that it is decoded exactly as a file with its values.
    """
    if isinstance(image, str | os.PathLike):
        image = locate_file(Path(image))
    if isinstance(image, SourceFile):
        return image.open()
    if isinstance(image, Image.Image | io.IOBase):
        return nullcontext(image)
    if isinstance(image, bytes):
        return io.BytesIO(image)
    if not isinstance(image, np.ndarray | torch.Tensor):
        raise TypeError(f"a {type(image).__name__} is not a path, a PIL image, an array, a tensor or bytes")
    if (pixels := _to_channels_last(image)).dtype == np.uint8:
        return nullcontext(Image.fromarray(pixels))
    import tifffile

    tifffile.imwrite(stream := io.BytesIO(), pixels, photometric="rgb" if pixels.ndim == 3 else None)
    return stream


def _to_channels_last(array: np.ndarray | torch.Tensor) -> np.ndarray:
    """Return `array` as (H, W) or (H, W, 3 or 4). If that is ambiguous, a tensor is CHW and an array HWC."""
    shape, is_tensor = tuple(array.shape), isinstance(array, torch.Tensor)
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    if array.ndim == 3 and shape[0] in _CHANNELS and (is_tensor or shape[2] not in _CHANNELS):
        array = array.transpose(1, 2, 0)
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
        raise ValueError(f"its shape is {shape}, where an image has a height, a width, and 1, 3 or 4 channels")
    if array.dtype == bool:
        array = array * np.uint8(255)
    elif array.dtype.kind == "i" and array.dtype.itemsize > 2 and array.min() >= 0 and array.max() <= 255:
        array = array.astype(np.uint8)  # the type that a list of Python integers gets
    return array[..., 0] if array.shape[2:] == (1,) else array
