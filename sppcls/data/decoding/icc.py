"""ICC color profiles."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

_SRGB_TOLERANCE = 2.0  # mean 8-bit steps within which vendors' sRGB profiles agree


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return the RGB or CMYK `image` converted from its ICC `profile` to sRGB."""
    if profile and (transform := _build_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(maxsize=32)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `profile` is equivalent to sRGB, or is invalid, in which case viewers ignore it too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        target = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, target, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
        # The name proves nothing ("Display P3 Gamut with sRGB Transfer"). It only permits small differences.
        tolerance = _SRGB_TOLERANCE if "sRGB" in ImageCms.getProfileDescription(source) else 0
    except (OSError, ImageCms.PyCMSError):
        return None
    return None if mode == "RGB" and _measure_mean_change(transform) <= tolerance else transform


def _measure_mean_change(transform: ImageCms.ImageCmsTransform) -> float:
    colors = np.mgrid[0:256:15, 0:256:15, 0:256:15].reshape(3, 1, -1).T
    return float(np.abs(np.asarray(transform.apply(Image.fromarray(colors.astype(np.uint8)))) - colors).mean())
