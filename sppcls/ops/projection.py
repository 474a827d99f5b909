"""Projection of boxes between image pixels and feature map locations."""

from typing import NamedTuple

import torch
from torch import Tensor


class FeatureAxis(NamedTuple):
    """The geometry of a feature map along one image axis: location j is centered on pixel stride·j + offset."""

    cells: int
    stride: float
    offset: float


def project_boxes(boxes: Tensor, y_axis: FeatureAxis, x_axis: FeatureAxis) -> Tensor:
    """Return the RoIs of the locations whose receptive fields are centered inside `boxes` (the paper's appendix).

    A box that contains no center gets the location nearest to its own center. Both the (R, 4) `boxes`, in pixel
    edges, and the result, in locations along `y_axis` and `x_axis`, are x1, y1, x2, y2 with x2 and y2 exclusive.
    """
    x1, x2 = _project_interval(boxes[:, 0], boxes[:, 2], x_axis)
    y1, y2 = _project_interval(boxes[:, 1], boxes[:, 3], y_axis)
    return torch.stack([x1, y1, x2, y2], dim=1).long()


def unproject_rois(rois: Tensor, y_axis: FeatureAxis, x_axis: FeatureAxis) -> Tensor:
    """Return the pixel boxes of (R, 4) `rois`. A location extends half a stride to either side of its center."""
    stride, offset = torch.tensor([[axis.stride, axis.offset] for axis in (x_axis, y_axis) * 2]).T
    return (rois - 0.5) * stride + offset + 0.5


def _project_interval(low: Tensor, high: Tensor, axis: FeatureAxis) -> tuple[Tensor, Tensor]:
    low, high = ((edge - 0.5 - axis.offset) / axis.stride for edge in (low, high))
    start, stop = low.ceil().clamp(0, axis.cells), high.ceil().clamp(0, axis.cells)
    nearest = ((low + high) / 2).round().clamp(0, axis.cells - 1)
    return start.where(start < stop, nearest), stop.where(start < stop, nearest + 1)
