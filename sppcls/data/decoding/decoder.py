"""The decoder: any supported input becomes the upright sRGB image that a viewer shows."""

import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError

from sppcls.data.decoding.high_bit_depth import (
    RawPixels,
    Tiff,
    may_hide_bands,
    needs_tifffile,
    read_high_bit_depth,
    scale_transparent_gray,
)
from sppcls.data.decoding.icc import to_srgb
from sppcls.data.decoding.image_input import ImageInput, get_input_path, open_input
from sppcls.data.decoding.image_types import MAX_PIXELS, UNSUPPORTED, is_dicom, is_tiff, open_with_pillow, read_header
from sppcls.data.decoding.mask_detection import is_label_map
from sppcls.data.decoding.pixel_range import BandSelectionError, PixelRange, measure_levels, select_bands
from sppcls.data.decoding.resize import Shape, get_full_shape, resize
from sppcls.errors import UserError

_LARGE_IMAGE_PIXELS = 50_000_000  # pixels; such images are decoded one at a time, however many threads there are
_decode_lock = threading.Lock()
_FIRST_BANDS = PixelRange(truncate_bands=True)  # for inspecting a file without a band selection
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(UserError):
    def __init__(self, name: object, reason: str) -> None:
        super().__init__(f"{name}: {reason}")
        self.reason = reason


class MismatchedBands(UnreadableImage):
    """A BandSelectionError with the name of its file."""


class DecodedImage(NamedTuple):
    pixels: np.ndarray  # (H, W, 3) uint8
    original: Shape  # of the upright image in the file
    levels: np.ndarray  # (LEVEL_COUNT,) float32 for `choose_pixel_range`, equal under any mapping of the same bands
    band_count: int  # of the file without alpha, if tifffile read it, and otherwise 0


def read_image(
    path: ImageInput,
    bit_depth: int | None = None,
    *,
    bands: Sequence[int] | None = None,
    pixel_range: PixelRange | None = None,
) -> torch.Tensor:
    """Return the image at `path` as upright RGB, uint8, (3, H, W), with transparency on white.

    In a 16-bit file, 2**bit_depth − 1 is white. By default the depth is the smallest of 8, 10, 12,
    14 and 16 that holds the file's values. `bands` are the indices of the one or three bands to use, which
    a multi-band file needs unless it declares RGB. A model's `pixel_range` gives the pixels that it sees instead.
    Raises a ValueError that names the file and the cause.
    """
    if pixel_range is not None and (bit_depth is not None or bands is not None):
        raise UserError("Give read_image a bit_depth and bands, or a pixel_range, not both.")
    pixel_range = pixel_range or PixelRange(bit_depth=bit_depth, bands=bands)
    return torch.tensor(decode(path, None, pixel_range).pixels).permute(2, 0, 1)


def decode(image_input: ImageInput, short_side: int | None, pixel_range: PixelRange) -> DecodedImage:
    """Return `image_input` as 8-bit RGB under `pixel_range`. Raises UnreadableImage.

    With `short_side`, an image that is larger than its `get_full_shape` is downscaled to that shape.
    """
    with _open(image_input, pixel_range) as (file, stream):
        original = (file.height, file.width)
        band_count = file.band_count - len(file.alpha_bands) if isinstance(file, Tiff) else 0
        # A profile describes red, green and blue, and no other selection of bands.
        has_colors = pixel_range.bands in (None, (0, 1, 2))
        # JPEG can decode at 1/2, 1/4 or 1/8 scale. Twice the target leaves room for antialiasing.
        # A HEIC's draft would be its thumbnail, which may be stale or coarse.
        if short_side and stream and isinstance(file, Image.Image) and file.format != "HEIF":
            file.draft(None, get_full_shape(original, 2 * short_side)[::-1])
        with _limit_concurrency(file, stream):
            content = _load_bands(file, stream, pixel_range)
            image, levels = _render(content, file.info.get("icc_profile") if has_colors else None, pixel_range)
            del content  # a large image's samples would stay in memory during the resize
            orientation = _get_orientation(file)  # Pillow drops the tag of a TIFF that it has rotated itself
            if orientation in _TRANSPOSE_BY_ORIENTATION:
                image = image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
                original = original[::-1] if orientation >= 5 else original
            if short_side:
                shape = get_full_shape(original, short_side)
                if shape[0] * shape[1] < image.height * image.width:
                    return DecodedImage(resize(image, shape), original, levels, band_count)
            return DecodedImage(np.asarray(image), original, levels, band_count)


def read_exif_orientation(image: ImageInput) -> int:
    """Return the EXIF orientation that `decode` applies to `image`, from 1 (none) to 8."""
    with _open(image, _FIRST_BANDS) as (file, _):
        return orientation if (orientation := _get_orientation(file)) in _TRANSPOSE_BY_ORIENTATION else 1


def read_dimensions(image: ImageInput) -> list[int]:
    """Return the sorted height and width in the header of `image`, since EXIF may swap them. Empty if unreadable."""
    with suppress(UnreadableImage), _open(image, _FIRST_BANDS) as (file, _):
        return sorted((file.height, file.width))
    return []


def is_mask(image: ImageInput) -> bool:
    """Return whether `image` looks like a segmentation mask or label map, and not a photograph. False if unreadable."""
    with suppress(UnreadableImage), _open(image, _FIRST_BANDS) as (file, stream), _limit_concurrency(file, stream):
        content = _load_bands(file, stream, _FIRST_BANDS)
        return is_label_map(content.values if isinstance(content, RawPixels) else np.asarray(content))
    return False


def _limit_concurrency(file: Image.Image | Tiff, stream: BinaryIO | None) -> AbstractContextManager[object]:
    """Return a lock for a very large `file`, and for one without a `stream`: the caller may share it among threads."""
    return _decode_lock if stream is None or file.height * file.width > _LARGE_IMAGE_PIXELS else nullcontext()


@contextmanager
def _open(image: ImageInput, pixel_range: PixelRange) -> Iterator[tuple[Image.Image | Tiff, BinaryIO | None]]:
    """Yield `image` with its header read, and its stream. Any error while it is open becomes an UnreadableImage."""
    path = get_input_path(image)
    try:
        with open_input(image) as opened:
            if path and (kind := UNSUPPORTED.get(Path(path).suffix.lower())):
                raise ValueError(f"{kind} files are not supported; convert it to PNG or TIFF")
            stream = None if isinstance(opened, Image.Image) else opened
            file = opened if stream is None else _open_stream(stream, pixel_range)
            if file.height * file.width > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield file, stream
    except MemoryError:
        raise
    except Exception as error:  # a damaged file makes the codecs raise almost any type
        error_type = MismatchedBands if isinstance(error, BandSelectionError) else UnreadableImage
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if isinstance(error, Image.DecompressionBombError):
            reason = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels"
        raise error_type(path or "The image", reason) from error


def _open_stream(stream: BinaryIO, pixel_range: PixelRange) -> Image.Image | Tiff:
    """Read the header in `stream` with Pillow or, where that would lose data, with tifffile."""
    with suppress(UnidentifiedImageError):
        image = open_with_pillow(stream)
        if not (needs_tifffile(image) or may_hide_bands(image, pixel_range)):
            return image
    if is_tiff(stream):
        with suppress(UnidentifiedImageError):
            return Tiff(stream, stack_pages=not pixel_range.truncate_bands)
    if is_dicom(stream):
        raise ValueError("DICOM files are not supported; convert it to PNG or TIFF")
    raise ValueError("not an image in a supported format" if read_header(stream, 1) else "the file is empty")


def _get_orientation(file: Image.Image | Tiff) -> int:
    if isinstance(file, Tiff):
        return file.orientation
    try:
        return int(file.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, TypeError, ValueError, struct.error):  # viewers ignore broken EXIF too
        return 1


def _load_bands(file: Image.Image | Tiff, stream: BinaryIO | None, pixel_range: PixelRange) -> Image.Image | RawPixels:
    """Load the bands of `file` that `pixel_range` selects, in the form that `_load` returns."""
    if isinstance(file, Tiff):
        return file.read_samples(pixel_range)
    content = _load(file, stream)
    if not pixel_range.bands or Image.getmodebase(file.mode) == "L":
        return content
    samples = content if isinstance(content, RawPixels) else RawPixels(np.asarray(content.convert("RGB")))
    selected = select_bands(samples.values.shape[2], (), True, pixel_range)
    return samples._replace(values=samples.values.take(selected, axis=2))


def _load(file: Image.Image, stream: BinaryIO | None) -> Image.Image | RawPixels:
    """Return an opaque 8-bit image in its own color space, or else the raw values that a pixel range maps."""
    if samples := read_high_bit_depth(file, stream):
        return samples
    scale_transparent_gray(file)
    file.load()
    if not file.has_transparency_data:
        return file if file.mode in ("RGB", "CMYK") else file.convert("RGB")
    image = file.convert("RGBA")
    alpha = np.asarray(image.getchannel("A"))
    return image.convert("RGB") if alpha.min() == 255 else RawPixels(np.asarray(image.convert("RGB")), alpha)


def _render(
    content: Image.Image | RawPixels, profile: bytes | None, pixel_range: PixelRange
) -> tuple[Image.Image, np.ndarray]:
    """Return `content` as an opaque sRGB image, and its levels."""
    if isinstance(content, Image.Image):
        return to_srgb(content, profile), measure_levels(None)
    levels = measure_levels(*content)
    colors = pixel_range.to_uint8(content.values, levels)
    image = Image.fromarray(colors[..., 0]).convert("RGB") if colors.shape[2] == 1 else Image.fromarray(colors)
    image = to_srgb(image, profile)
    if content.alpha is None:
        return image, levels
    background = Image.new("RGB", image.size, pixel_range.background)
    background.paste(image, mask=Image.fromarray(content.alpha))
    return background, levels
