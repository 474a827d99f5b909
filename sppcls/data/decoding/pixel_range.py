"""How 16-bit, floating-point, multi-band and transparent images become 8-bit RGB: one mapping for a whole set."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import index

import numpy as np
from PIL import ImageColor

from sppcls.errors import UserError

Window = tuple[float, float]  # the values that are shown as black and as white

BIT_DEPTHS = (8, 10, 12, 14, 16)
BACKGROUNDS = ("white", "black", "gray", "magenta")  # CSS names, in order of preference

# A file's levels: its kind of values; their bounds without outliers, and with them; whether it has
# transparency; and for each background, the fraction of its content that would be invisible.
_KIND, _LOW, _HIGH, _MIN, _MAX, _HAS_ALPHA, _HIDDEN = range(7)
LEVEL_COUNT = _HIDDEN + len(BACKGROUNDS)
_INTEGER, _FLOAT = 1, 2  # kinds; 8-bit files have 0

_OUTLIER_QUANTILES = (0.02, 0.98)  # quantiles beyond which a pixel or a file may be an outlier
_OVERSHOOT = 0.25  # how far resampling and calibration carry floats past their scale, as a fraction of it
_UNIT_LIMIT = 2  # floats that end below this count fractions of white, and not 8-bit steps
_MIN_CONTRAST = 48  # 8-bit steps by which content must differ from a background to show on it


@dataclass(frozen=True)
class PixelRange:
    """The mapping of a set. Where a window is None, each file of that kind is mapped individually."""

    integers: Window | None = None
    floats: Window | None = None
    background: str = "white"
    bit_depth: int | None = None  # of files that are mapped individually; None: the smallest that holds each
    bands: Sequence[int] | None = None  # data.bands, stored as a tuple
    # For checkpoints before format version 4, which used the first bands of the first page of any TIFF.
    # It is not compared, so that they can form an ensemble with later ones.
    truncate_bands: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("integers", "floats"):  # JSON turns tuples into lists
            if window := getattr(self, name):
                object.__setattr__(self, name, tuple(map(float, window)))
        if self.bands is not None:
            if len(self.bands) not in (1, 3) or min(self.bands) < 0:
                raise UserError(f"bands must be one or three indices, counted from 0; got {list(self.bands)}.")
            object.__setattr__(self, "bands", tuple(map(index, self.bands)))

    def matches_bands(self, bands: Sequence[int] | None) -> bool:
        """Return whether `bands`, the value of data.bands, is unset or equal to this mapping's selection."""
        return bands is None or tuple(bands) == self.bands

    def inherit_mapping(self, bands: Sequence[int] | None) -> "PixelRange | None":
        """Return the mapping for a new run that starts from this model, or None if it selects other `bands`."""
        return replace(self, truncate_bands=False) if self.matches_bands(bands) else None

    def describe(self) -> str | None:
        """Return a sentence for the log, or None for the default mapping."""
        integers = self.integers or (self.bit_depth and (0, 2**self.bit_depth - 1))
        parts = [
            f"in {kind} files, {window[0]:,g} is black and {window[1]:,g} is white"
            for kind, window in (("16-bit", integers), ("floating-point", self.floats))
            if window
        ]
        if self.bands:
            parts.append(f"bands {list(self.bands)} are used")
        if self.background != "white":
            parts.append(f"transparency goes on {self.background}")
        return f"Pixel range: {'; '.join(parts)}." if parts else None

    def to_uint8(self, values: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return the (H, W, C) `values` of a file with `levels` as uint8. NaN is black."""
        if levels[_KIND] == 0:
            return values
        if window := (self.floats if levels[_KIND] == _FLOAT else self.integers):
            return _scale(values, window)
        low, high, _, largest = levels[_LOW:_HAS_ALPHA].tolist()
        steps = values
        if levels[_KIND] == _FLOAT:
            steps = np.nan_to_num(values)
            if low >= -_OVERSHOOT and (high if low < high else largest) <= _UNIT_LIMIT:
                steps = steps.clip(0, 1) * 255
            elif largest < 16 and not self.bit_depth:  # too few integer steps for an image
                return _scale(values, _choose_window(levels[None]))
        top = float(steps.max())
        if steps.min() < 0 or top >= 2**16:
            return _scale(values, (0, 2**self.bit_depth - 1) if self.bit_depth else _choose_window(levels[None]))
        bits = self.bit_depth or next(bits for bits in BIT_DEPTHS if top < 2**bits)
        return _scale(steps.astype(np.uint16, copy=False), (0, 2**bits - 1))


def measure_levels(
    values: np.ndarray | None, alpha: np.ndarray | None = None, no_data: float | None = None
) -> np.ndarray:
    """Return the (LEVEL_COUNT,) levels of (H, W, C) `values` with (H, W) uint8 `alpha`.

    Values equal to `no_data` are ignored. `values` is None for an opaque 8-bit image.
    """
    levels = np.zeros(LEVEL_COUNT, np.float32)
    if values is None:
        return levels
    if values.dtype != np.uint8:
        levels[_KIND] = _FLOAT if values.dtype.kind == "f" else _INTEGER
        valid = np.isfinite(values)
        if no_data is not None:
            valid &= values != no_data
        if alpha is not None:
            valid &= alpha[..., None] > 0
        if valid.any():
            limit = np.finfo(np.float32).max
            levels[_LOW:_HAS_ALPHA] = np.clip(_compute_bounds(values, valid), -limit, limit)
    if alpha is not None and alpha.min() < 255:
        step = max(1, min(alpha.shape) // 128)
        colors = PixelRange().to_uint8(values[::step, ::step], levels)
        levels[_HAS_ALPHA] = 1
        levels[_HIDDEN:] = _compute_hidden_fractions(colors, alpha[::step, ::step])
    return levels


def is_mapped(levels: np.ndarray) -> np.ndarray:
    """Return an (N,) mask of the files, given their (N, LEVEL_COUNT) `levels`, whose pixels depend on the mapping."""
    return (levels[:, _KIND] > 0) | (levels[:, _HAS_ALPHA] > 0)


def choose_pixel_range(levels: np.ndarray, bit_depth: int | None, bands: Sequence[int] | None = None) -> PixelRange:
    """Return the mapping for training images whose selected `bands` have (N, LEVEL_COUNT) `levels`.

    A `bit_depth` makes 2**bit_depth − 1 white.
    """
    if not is_mapped(levels).any():
        return PixelRange(bands=bands)
    blank = (levels[:, _MIN] == levels[:, _MAX]) & _may_be_fill(levels[:, _MIN])
    integer_levels, float_levels = (levels[(levels[:, _KIND] == kind) & ~blank] for kind in (_INTEGER, _FLOAT))
    integers = _choose_window(integer_levels) if len(integer_levels) else None
    floats = _choose_window(float_levels) if len(float_levels) and not _has_two_scales(float_levels[:, _HIGH]) else None
    if bit_depth:
        integers = (0, 2**bit_depth - 1)
    if floats and integers and floats[1] > _UNIT_LIMIT:
        if bit_depth:
            floats = integers
        elif floats[0] < integers[1] < 4 * floats[1] and integers[0] < floats[1] < 4 * integers[1]:
            # One quantity, saved in two types.
            floats = integers = _choose_window(np.concatenate([integer_levels, float_levels]))
    return PixelRange(integers, floats, _choose_background(levels[levels[:, _HAS_ALPHA] > 0, _HIDDEN:]), bands=bands)


def _scale(values: np.ndarray, window: Window) -> np.ndarray:
    if values.dtype == np.uint16:
        return _scale(np.arange(2**16), window)[values]
    black, white = window
    scaled = values.astype(np.float64)
    scaled.clip(black, white, out=scaled)
    scaled -= black
    scaled *= 255 / (white - black)
    return np.nan_to_num(scaled, copy=False).round(out=scaled).astype(np.uint8)


def _may_be_fill(value: np.ndarray) -> np.ndarray:
    """Return whether `value` may mark missing data: zero, a negative number, or the maximum of a type."""
    return (value <= 0) | (value == 2**15 - 1) | (value == 2**16 - 1) | (value > 1e9)


def _compute_bounds(values: np.ndarray, valid: np.ndarray) -> tuple[float, float, float, float]:
    """Return the range of the `valid` `values` without fill values and hot or dead pixels, then with them."""
    kept = values[valid]
    smallest, largest = kept.min(), kept.max()
    inner = kept[(kept > smallest) & (kept < largest)]
    if inner.size:
        low, high = _compute_quantiles(inner)
        for end, gap in ((smallest, low - float(smallest)), (largest, float(largest) - high)):
            if gap > high - low > 0 and _may_be_fill(np.array(end, np.float64)):
                valid = valid & (values != end)
        kept = values[valid]
    low, high = _compute_quantiles(kept)
    # A small object is content however rare its values are, and unlike a defective pixel it fills a 3×3 patch.
    low = min(low, float(_filter_3x3(np.maximum, np.where(valid, values, largest)).min()))
    high = max(high, float(_filter_3x3(np.minimum, np.where(valid, values, smallest)).max()))
    return *_extend_range(kept, low, high), float(smallest), float(largest)


def _compute_quantiles(values: np.ndarray) -> list[float]:
    return np.quantile(values[:: values.size // 2**18 | 1], _OUTLIER_QUANTILES, method="nearest").tolist()


def _extend_range(values: np.ndarray, low: float, high: float) -> Window:
    """Extend `low` and `high` to the `values` within half their span, so that only outliers are clipped."""
    margin = (high - low) / 2
    inliers = values[(values >= np.float64(low - margin)) & (values <= np.float64(high + margin))]
    return float(inliers.min()), float(inliers.max())


def _filter_3x3(reduction: np.ufunc, image: np.ndarray) -> np.ndarray:
    """Return the minimum or maximum (`reduction`) of each 3×3 neighborhood of `image`."""
    image = np.pad(image, [(1, 1), (1, 1)] + [(0, 0)] * (image.ndim - 2), "reflect")
    image = reduction(reduction(image[:-2], image[1:-1]), image[2:])
    return reduction(reduction(image[:, :-2], image[:, 1:-1]), image[:, 2:])


def _choose_window(levels: np.ndarray) -> Window:
    """Return the standard scale of the files with `levels` if they fill half of it, and else their range."""
    low, high = _compute_quantiles(levels[:, _LOW])[0], _compute_quantiles(levels[:, _HIGH])[1]
    low, high = _extend_range(levels[:, [_LOW, _HIGH]], low, high)
    if low == high:  # all the content is as fine as defective pixels are
        low, high = float(levels[:, _MIN].min()), float(levels[:, _MAX].max())
    tolerance = _OVERSHOOT if (levels[:, _KIND] == _FLOAT).all() else 0
    for white in (1, *(2**bits - 1 for bits in BIT_DEPTHS)):
        if -tolerance * white <= low and high <= (1 + tolerance) * white and (high - low >= white / 2 or low == high):
            return 0, white
    return (low, high) if low < high else (low, low + max(1, abs(low)))


def _has_two_scales(highs: np.ndarray) -> bool:
    """Return whether some `highs` of float files are near 1 and the others near 255, with none between."""
    unit, byte = highs <= _UNIT_LIMIT, (highs >= 32) & (highs <= 255 * (1 + _OVERSHOOT))
    return bool(unit.any() and byte.any() and (unit | byte).all())


def _compute_hidden_fractions(colors: np.ndarray, alpha: np.ndarray) -> list[float]:
    """Return the fraction of the content that has each background's color, in its outline or its area."""
    outline = alpha * (_filter_3x3(np.minimum, alpha) < 255)
    fractions = []
    for name in BACKGROUNDS:
        distances = np.abs(colors.transpose(2, 0, 1) - np.array(ImageColor.getrgb(name), np.int16)[:, None, None])
        hidden = np.maximum(np.maximum(distances[0], distances[1]), distances[2]) < _MIN_CONTRAST
        fractions.append(min(weights[hidden].sum() / max(1, weights.sum()) for weights in (alpha, outline)))
    return fractions


def _choose_background(hidden: np.ndarray) -> str:
    """Return the first background that hides about the least, given (N, len(BACKGROUNDS)) fractions."""
    loss = (hidden**3).sum(0) / max(1, len(hidden))  # cubed: one blank image is worse than many lost highlights
    return BACKGROUNDS[np.argmax(loss <= loss.min() + 0.01)]


class BandSelectionError(ValueError):
    """An intact image does not match `data.bands`, so the setting is at fault and the image must not be skipped."""


def select_bands(band_count: int, alpha_bands: Sequence[int], declares_rgb: bool, pixel_range: PixelRange) -> list[int]:
    """Return the indices of the one or three bands to decode, of an image with `band_count` bands.

    An image with a single band besides its `alpha_bands` is grayscale under every `pixel_range`. Raises
    BandSelectionError if one of `pixel_range.bands` is missing, or if they are unset and `declares_rgb` is false.
    """
    color_bands = [band for band in range(band_count) if band not in alpha_bands]
    if len(color_bands) == 1:
        return color_bands
    if pixel_range.bands:
        if max(pixel_range.bands) >= band_count:
            raise BandSelectionError(
                f"it has {band_count} bands (0 to {band_count - 1}), but data.bands={list(pixel_range.bands)} "
                f"selects band {max(pixel_range.bands)}. Use images with that band, or train with other data.bands"
            )
        return list(pixel_range.bands)
    if declares_rgb or pixel_range.truncate_bands:
        return color_bands[: 3 if len(color_bands) >= 3 else 1]
    example = ",".join(map(str, color_bands[:3] if len(color_bands) >= 3 else color_bands[:1]))
    raise BandSelectionError(
        f"it has {band_count} bands and does not declare RGB. Select one or three of bands 0 to {band_count - 1} "
        f"for training, for example with data.bands=[{example}] (in read_image: bands=[{example}])"
    )
