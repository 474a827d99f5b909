"""Random crops, flips and color jitter, sampled per batch as the arguments of `crop_batch`."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

# The principal components of ImageNet's RGB values, one per column, for AlexNet's PCA color noise.
_EIGENVALUES = np.array([0.2175, 0.0188, 0.0045])
_EIGENVECTORS = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])
_CENTER_AND_CORNERS = np.array([[0.5, 0.5], [0, 0], [1, 0], [0, 1], [1, 1]])


@dataclass(frozen=True)
class Augmentation:
    """Augmentation options, documented in conf/recipe/fast.yaml. The defaults are the identity.

    Every "auto" must be resolved before sampling.
    """

    crop: Literal["random", "corners"] = "random"
    area: tuple[float, float] | Literal["auto"] = (1.0, 1.0)
    stretch: float = 1.0
    flip: bool | Literal["auto"] = False
    flip_vertical: bool = False
    brightness: float = 0.0
    contrast: float = 0.0
    colour_noise: float = 0.0
    saturation: float | Literal["auto"] = 0.0

    def __post_init__(self) -> None:
        if self.area != "auto" and not 0 < self.area[0] <= self.area[1] <= 1:
            raise ValueError(f"area must be [low,high] with 0 < low ≤ high ≤ 1; got {list(self.area)}")
        if self.stretch < 1:
            raise ValueError(f"stretch must be at least 1; got {self.stretch}")
        for name in ("brightness", "contrast", "colour_noise", "saturation"):
            if (value := getattr(self, name)) != "auto" and not 0 <= value <= 1:
                raise ValueError(f"{name} must be between 0 and 1; got {value}")

    def sample_boxes(self, shapes: np.ndarray, keep_aspect: bool, generator: np.random.Generator) -> np.ndarray:
        """Sample (N, 4) crop boxes for images of (N, 2) `shapes` (height, width), in the format of `crop_batch`.

        The base aspect ratio is the image's if `keep_aspect`, and otherwise square. The boxes do not depend on
        the output size, so the 180-pixel input is the resized 224-pixel input.
        """
        count = len(shapes)
        image_size = shapes[:, ::-1].astype(np.float64)  # width, height
        aspect = image_size if keep_aspect else np.ones((count, 2))
        if self.crop == "corners":
            crop_size = aspect * (image_size / aspect).min(axis=1, keepdims=True) * 224 / 256
            position = generator.choice(_CENTER_AND_CORNERS, count)
        else:
            aspect = aspect * self.stretch ** (generator.uniform(-0.5, 0.5, (count, 1)) * [1, -1])
            assert self.area != "auto"
            area = generator.uniform(*self.area, count) * image_size.prod(axis=1)
            crop_size = aspect * np.sqrt(area / aspect.prod(axis=1))[:, None]
            # Shrinking an oversized crop, instead of resampling it, lets crops reach both ends of an elongated image.
            crop_size *= (image_size / crop_size).min(axis=1, keepdims=True).clip(max=1)
            position = generator.random((count, 2))
        top_left = (image_size - crop_size) * position
        is_flipped = (generator.random((count, 2)) < 0.5) & [self.flip is True, self.flip_vertical]
        return np.hstack([top_left + crop_size * is_flipped, top_left + crop_size * ~is_flipped]).astype(np.float32)

    def sample_colors(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """Sample (count, 4) color transforms: a gain and three channel shifts. Contrast scales around mid-gray."""
        brightness = 1 + generator.uniform(-self.brightness, self.brightness, (count, 1))
        contrast = 1 + generator.uniform(-self.contrast, self.contrast, (count, 1))
        noise = (generator.normal(0, self.colour_noise, (count, 3)) * _EIGENVALUES) @ _EIGENVECTORS.T
        return np.hstack([brightness * contrast, (1 - contrast) / 2 + noise]).astype(np.float32)

    def sample_saturations(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """Sample (count,) saturation factors."""
        return (1 + float(self.saturation) * generator.uniform(-1, 1, count)).astype(np.float32)
