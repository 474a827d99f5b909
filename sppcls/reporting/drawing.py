"""Drawing detections and heat maps on images."""

import colorsys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sppcls.data.decoding.resize import Shape

GOLDEN_ANGLE = 0.382  # as a fraction of the hue circle: its multiples stay well separated


def draw_heat_map(image: Image.Image, heat: np.ndarray) -> Image.Image:
    """Return `image` dimmed and overlaid with the (H, W) `heat`, from transparent at 0 through red to yellow at 1."""
    colors = np.stack([np.ones_like(heat), (2 * heat - 1).clip(0), np.zeros_like(heat)], axis=2)
    opacity = 0.7 * heat[..., None]
    return Image.fromarray((0.7 * np.asarray(image) * (1 - opacity) + 255 * colors * opacity).astype(np.uint8))


def draw_detections(
    pixels: np.ndarray,
    original: Shape,
    detections: Sequence[Mapping[str, Any]],
    classes: Sequence[str],
    true_boxes: Iterable[Sequence[float]] = (),
) -> Image.Image:
    """Return the (H, W, 3) `pixels` with `detections` in the colors of their `classes`, and `true_boxes` in white.

    Boxes are (x1, y1, x2, y2) in pixels of the `original` shape, of which `pixels` may be a resized copy.
    """
    image = Image.fromarray(pixels)
    canvas, scale = ImageDraw.Draw(image), np.tile(np.divide(image.size, original[::-1]), 2)
    line_width = max(2, min(image.size) // 200)
    font = ImageFont.load_default(6 * line_width)
    for box in true_boxes:
        canvas.rectangle(list(scale * box), outline="white")
    for detection in reversed(detections):  # the highest score is drawn last, on top
        hue = classes.index(detection["label"]) * GOLDEN_ANGLE % 1
        color = tuple(round(255 * channel) for channel in colorsys.hls_to_rgb(hue, 0.65, 1))
        box, caption = list(scale * detection["box"]), f"{detection['label']} {detection['score']:.0%}"
        canvas.rectangle(box, outline=color, width=line_width)
        _, _, width, height = canvas.textbbox((line_width, line_width), caption, font)
        left, top = max(0, min(box[0], image.width - width - line_width)), max(0, box[1] - height)
        canvas.rectangle((left, top, left + width + line_width, top + height), color)
        canvas.text((left + line_width, top), caption, "black", font)
    return image
