"""Selective search (Uijlings et al., 2013), through OpenCV."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sppcls.data.decoding.resize import Shape
from sppcls.errors import UserError

MIN_SEGMENT_AREA, MIN_SIDE = 30, 8  # pixels of the working image
MAX_SEGMENTS = 8_000  # OpenCV's time and memory grow with their square
MAX_PROPOSALS = 6_000  # per image; only fine texture and noise give more


class SearchMode(NamedTuple):
    short_side: int  # of the working image, which bounds the time whatever the file's size
    thresholds: tuple[int, ...]  # the k of each initial segmentation: a lower one gives smaller segments


# By density. Checkpoints store the index, so only append entries. Entry 1 is the paper's "fast" mode.
SEARCHES = (SearchMode(224, (100,)), *(SearchMode(short_side, (50, 100)) for short_side in (224, 448, 672)))


def propose(pixels: np.ndarray, original_shape: Shape, search: SearchMode) -> Tensor:
    """Run `search` on (H, W, 3) RGB `pixels`, and return (R, 4) proposals in pixels of `original_shape`."""
    cv2 = _import_opencv()
    segmentation = cv2.ximgproc.segmentation
    searcher = segmentation.createSelectiveSearchSegmentation()
    searcher.setBaseImage(pixels)
    for space in (cv2.COLOR_RGB2HSV, cv2.COLOR_RGB2Lab):
        searcher.addImage(cv2.cvtColor(pixels, space))
    min_size = max(MIN_SEGMENT_AREA, pixels.shape[0] * pixels.shape[1] // MAX_SEGMENTS)
    for threshold in search.thresholds:
        searcher.addGraphSegmentation(segmentation.createGraphSegmentation(0.8, threshold, min_size))
    for similarities in (("Color", "Fill", "Texture", "Size"), ("Fill", "Texture", "Size")):
        parts = [getattr(segmentation, f"createSelectiveSearchSegmentationStrategy{name}")() for name in similarities]
        searcher.addStrategy(segmentation.createSelectiveSearchSegmentationStrategyMultiple(*parts))
    boxes = searcher.process()
    # OpenCV orders the boxes by the C library's random numbers. Their set is repeatable, so it is sorted.
    boxes = np.unique(boxes[boxes[:, 2:].min(axis=1) >= MIN_SIDE], axis=0)
    boxes = boxes[np.linspace(0, len(boxes) - 1, min(len(boxes), MAX_PROPOSALS), dtype=int)]
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    return torch.from_numpy(corners * np.tile(original_shape[::-1], 2) / np.tile(pixels.shape[1::-1], 2)).float()


def _import_opencv() -> Any:
    try:
        import cv2
    except ImportError as error:
        raise UserError("Selective search needs OpenCV. Run: pip install opencv-contrib-python-headless") from error
    if not hasattr(cv2, "ximgproc"):
        raise UserError(
            "This OpenCV has no selective search: another OpenCV wheel has overwritten the contrib one. Run: "
            "pip uninstall -y opencv-python opencv-python-headless && "
            "pip install --force-reinstall --no-deps opencv-contrib-python-headless"
        )
    return cv2
