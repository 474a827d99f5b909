"""Average-pooled pyramids over RoIs with continuous coordinates.

This is `roi_align` in the limit of infinitely many samples. As a matrix product it supports bfloat16 and
channels-last feature maps, has a deterministic backward pass, and is several times as fast on a CPU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

MIN_ROI_SIZE = 0.01  # in feature map locations


def roi_align_pyramid(feature_maps: Tensor, rois: Tensor, levels: Sequence[int]) -> Tensor:
    """Pool (N, R, 4) `rois` of zero-padded (N, H, W, C) `feature_maps` to (N, R, Σn²·C), for each n in `levels`.

    An RoI is x1, y1, x2, y2, where location j spans j to j + 1. The order is level, row, column, channel.
    """
    x1, y1, x2, y2 = rois.unbind(2)
    (_, height, width, channels), device_type = feature_maps.shape, feature_maps.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else feature_maps.dtype
    locations, grids = feature_maps.flatten(1, 2).to(dtype), []
    for level in levels:
        y_weights = _compute_bin_weights(y1, y2, level, height).to(dtype)[:, :, :, None, :, None]
        x_weights = _compute_bin_weights(x1, x2, level, width).to(dtype)[:, :, None, :, None, :]
        weights = (y_weights * x_weights).flatten(4).flatten(1, 3)  # (N, R·level², H·W)
        grids.append((weights @ locations).view(*rois.shape[:2], level**2 * channels))
    return torch.cat(grids, dim=2)


def _compute_bin_weights(start: Tensor, stop: Tensor, level: int, size: int) -> Tensor:
    """Return (N, R, level, size): each location's weight in each bin's average, under linear interpolation."""
    bin_size = (stop - start).clamp(min=MIN_ROI_SIZE)[..., None] / level
    edges = start[..., None] + bin_size * torch.arange(level + 1, device=start.device)
    distances = (edges[..., None] - 0.5 - torch.arange(size, device=start.device)).clamp(-1, 1)
    integrals = distances - distances * distances.abs() / 2
    return (integrals[..., 1:, :] - integrals[..., :-1, :]) / bin_size[..., None]
