"""Raw values of images that Pillow's 8-bit modes cannot hold: 16-bit, signed, floating-point or multi-band."""

import logging
import math
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from sppcls.data.decoding.image_types import MAX_PIXELS, read_header
from sppcls.data.decoding.pixel_range import PixelRange, select_bands

_PREMULTIPLIED, _STRAIGHT = 1, 2  # the values of TIFF's ExtraSamples that declare alpha
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2  # of its PhotometricInterpretation


class RawPixels(NamedTuple):
    values: np.ndarray  # (H, W, 1 or 3), of any type
    alpha: np.ndarray | None = None  # (H, W) uint8
    no_data: float | None = None


class Tiff:
    """The first image of the TIFF in `stream`, read by tifffile. Its size and samples are as stored, not yet upright.

    With `stack_pages`, pages that the file's metadata declares as channels of one array are the image's bands.
    """

    def __init__(self, stream: BinaryIO, stack_pages: bool) -> None:
        import tifffile

        stream.seek(0)
        try:
            self._file = tifffile.TiffFile(stream)
        except tifffile.TiffFileError as error:
            raise UnidentifiedImageError from error
        if not self._file.pages:
            raise UnidentifiedImageError
        self._page = page = self._file.pages.first
        self.height, self.width, self.band_count = page.imagelength, page.imagewidth, page.samplesperpixel
        self._band_axis = self._find_band_axis() if stack_pages else None
        if self._band_axis is not None:
            shape = list(self._file.series[0].shape)
            self.band_count = shape.pop(self._band_axis)
            self.height, self.width = shape[-2:]
        self._extras = dict(enumerate(page.extrasamples, self.band_count - len(page.extrasamples)))
        self.alpha_bands = [band for band, kind in self._extras.items() if kind in (_PREMULTIPLIED, _STRAIGHT)]
        self.orientation = int(page.tags.valueof("Orientation", 1))
        self.info = {"icc_profile": page.iccprofile}

    def _find_band_axis(self) -> int | None:
        """Return the channel axis of an array that spans several single-band pages, or None if there is none."""
        file = self._file
        if self.band_count > 1 or not file.pages.is_multipage or not (file.is_imagej or file.is_ome or file.is_shaped):
            return None
        series = file.series[0]
        if series.is_multifile:  # an image's digest covers one file
            return None
        if series.axes == "QYX":  # an array saved without axis names: (C, H, W) or (H, W, C)
            return 0 if series.shape[0] <= series.shape[2] else 2
        return series.axes.index("C") if "C" in series.axes else None

    def _read_bands(self) -> np.ndarray:
        """Return all bands, as (H, W, band_count)."""
        source = self._page if self._band_axis is None else self._file.series[0]
        if math.prod(source.shape) > 4 * MAX_PIXELS:
            raise ValueError("it has too many bands for its size; keep three")
        if self._band_axis is None:
            # tifffile's axes are: separate bands, depth, height, width, interleaved bands.
            planes = self._page.asarray(squeeze=False, maxworkers=1)[:, 0]
            return np.moveaxis(planes, 0, 2).reshape(self.height, self.width, -1)
        stack = np.moveaxis(source.asarray(maxworkers=1), self._band_axis, -1)
        return stack[(0,) * (stack.ndim - 3)]  # the first time point and slice

    def read_samples(self, pixel_range: PixelRange) -> RawPixels:
        """Return the bands that `pixel_range` selects. Another band is alpha only if the file declares it so."""
        page = self._page
        photometric = page.tags.valueof("PhotometricInterpretation", _BLACK_IS_ZERO)
        if photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) or page.sampleformat > 3:
            raise ValueError("its kind of TIFF samples is not supported; convert it to gray or RGB")
        selected = select_bands(self.band_count, self.alpha_bands, photometric == _RGB, pixel_range)
        # A selected band is data whatever its declaration: GDAL declares any fourth 8-bit band as alpha.
        alphas = [band for band in self.alpha_bands if band not in selected]
        bands = self._read_bands()
        values = bands.take(selected, axis=2)
        no_data = page.nodata if "GDAL_NODATA" in page.tags else None
        max_value = {"f": 1, "i": 2 ** (page.bitspersample - 1) - 1}.get(bands.dtype.kind, 2**page.bitspersample - 1)
        alpha = None
        if alphas:
            opacity = np.nan_to_num(bands[..., alphas[0]] / max_value).clip(0, 1)
            alpha = (opacity * 256).clip(max=255).astype(np.uint8)
            if self._extras[alphas[0]] == _PREMULTIPLIED:
                straight = values / np.where(opacity > 0, opacity, 1)[..., None]
                values = (straight if max_value == 1 else straight.round().clip(max=max_value)).astype(values.dtype)
        if photometric == _WHITE_IS_ZERO:
            pivot = -1 if bands.dtype.kind == "i" else max_value
            values, no_data = pivot - values, None if no_data is None else pivot - no_data
        if page.bitspersample < 8:
            values = (values * (255 / max_value)).round().astype(np.uint8)
        return RawPixels(values, alpha, no_data)


def needs_tifffile(image: Image.Image) -> bool:
    """Return whether Pillow would lose or misread samples of `image`, although it has opened it."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return False
    tags = image.tag_v2
    if tags.get(ExifTags.Base.PhotometricInterpretation, _BLACK_IS_ZERO) > _RGB:
        return False
    return (
        max(tags.get(ExifTags.Base.BitsPerSample, (1,))) > 8
        or max(tags.get(ExifTags.Base.SampleFormat, (1,))) > 1
        or (image.mode == "L" and tags.get(ExifTags.Base.SamplesPerPixel, 1) > 2)
        or (image.mode == "RGBA" and tags.get(ExifTags.Base.ExtraSamples, (0,))[0] not in (_PREMULTIPLIED, _STRAIGHT))
    )


def may_hide_bands(image: Image.Image, pixel_range: PixelRange) -> bool:
    """Return whether `image` is a TIFF that may have bands for `pixel_range` that Pillow drops or treats as alpha."""
    if pixel_range.truncate_bands or not isinstance(image, TiffImagePlugin.TiffImageFile):
        return False
    tags = image.tag_v2
    visible_count = len([band for band in image.getbands() if band != "A" or not pixel_range.bands])
    return tags.get(ExifTags.Base.PhotometricInterpretation, _BLACK_IS_ZERO) <= _RGB and (
        tags.get(ExifTags.Base.SamplesPerPixel, 1) > visible_count or (image.mode == "L" and image.is_animated)
    )


def read_high_bit_depth(image: Image.Image, stream: BinaryIO | None) -> RawPixels | None:
    """Return the raw values of the unloaded `image` in `stream` if they have over 8 bits, and else None."""
    if image.mode.startswith("I") or image.mode == "F":
        values, transparent_value = np.asarray(image), image.info.get("transparency")
        alpha = (values != transparent_value) * np.uint8(255) if isinstance(transparent_value, int) else None
        return RawPixels(values[..., None], alpha)
    if stream and ";16" in _get_png_raw_mode(image):
        import imagecodecs  # Pillow keeps only the high byte of 16-bit color, which is 4 bits of 12-bit data

        logging.getLogger("imagecodecs").addFilter(_is_not_png_warning)
        image.load()  # to report damage, and to read the metadata that follows the pixels
        bands = imagecodecs.png_decode(read_header(stream, -1))
        if bands.shape[2] == 3:
            return RawPixels(bands)
        return RawPixels(bands[..., :-1], (bands[..., -1] >> 8).astype(np.uint8))
    return None


def scale_transparent_gray(image: Image.Image) -> None:
    """Scale the transparent value of a 2- or 4-bit gray `image` to 8 bits, as Pillow does its pixels."""
    step = {"L;2": 85, "L;4": 17}.get(_get_png_raw_mode(image))
    if step and image.info.get("transparency", 255) * step <= 255:
        image.info["transparency"] *= step


def _is_not_png_warning(record: logging.LogRecord) -> bool:
    """libpng warns of valid files, such as every interlaced one, and names none."""
    return not record.getMessage().startswith("PNG warning")


def _get_png_raw_mode(image: Image.Image) -> str:
    """Return the sample layout of an unloaded PNG `image`, such as "RGB;16B", or an empty string."""
    tiles = getattr(image, "tile", None)
    return str(tiles[0].args) if tiles and image.format == "PNG" else ""
