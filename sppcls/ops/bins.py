"""Pyramid geometry: the feature map locations that each bin covers, and the bin's position in the output."""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

PoolMode = Literal["max", "avg", "all"]
BinRule = Literal["adaptive", "caffe"]


class BinEdges(NamedTuple):
    """The extents of bins along one axis, in feature map locations."""

    start: Tensor
    stop: Tensor  # exclusive
    divisor: Tensor  # of average pooling; Caffe's rule includes the padding


def check_pyramid(levels: Sequence[int], pool: str, rule: str) -> None:
    """Raise ValueError unless `levels` are positive integers, `pool` is a `PoolMode` and `rule` is a `BinRule`."""
    if len(levels) == 0 or any(not isinstance(level, int) or level < 1 for level in levels):
        raise ValueError(f"levels must be one or more positive integers, such as [1, 2, 4]; got {levels}")
    if pool not in get_args(PoolMode):
        raise ValueError(f"pool must be 'max', 'avg' or 'all'; got {pool!r}")
    if rule not in get_args(BinRule):
        raise ValueError(f"bins must be 'adaptive' or 'caffe'; got {rule!r}")


def _compute_caffe_kernel_and_padding[Size: (int, Tensor)](size: Size, level: Size | int) -> tuple[Size, Size]:
    kernel_size = (size + level - 1) // level
    return kernel_size, (kernel_size * level - size + 1) // 2


def check_no_empty_bin(height: int, width: int, levels: Sequence[int], rule: str) -> None:
    """Raise ValueError if `rule` gives an empty bin at any of `levels` on a `height`×`width` feature map."""
    if height < 1 or width < 1:
        raise ValueError(f"cannot pool an empty {height}×{width} feature map")
    for level in levels if rule == "caffe" else ():
        axes = [_compute_caffe_kernel_and_padding(size, level) for size in (height, width)]
        if any(padding >= kernel_size for kernel_size, padding in axes):
            raise ValueError(
                f"bins='caffe' gives an empty bin at level {level} on a {height}×{width} map; "
                "use bins='adaptive' or other levels"
            )


def compute_bin_edges(size: Tensor, index: Tensor, level: int | Tensor, rule: str) -> BinEdges:
    """Return the edges of bin `index` when `rule` divides an axis of `size` locations into `level` bins.

    `size`, `index` and `level` broadcast.
    """
    if rule == "adaptive":  # the general rule of the paper's appendix
        start, stop = index * size // level, ((index + 1) * size + level - 1) // level
        return BinEdges(start, stop, stop - start)
    kernel_size, padding = _compute_caffe_kernel_and_padding(size, level)
    start = index * kernel_size - padding
    return BinEdges(start.clamp(min=0), torch.minimum(start + kernel_size, size), kernel_size.expand_as(start))


def get_roi_bins(rois: Tensor, levels: Sequence[int], rule: str) -> Tensor:
    """Return the bins of (R, 4) `rois`, given as x1, y1, x2, y2 in locations with x2 and y2 exclusive.

    The result is (R, B, 5): x1, y1, x2, y2 and the divisor of average pooling, ordered by level, row and column.
    """
    top_left, bottom_right = rois[:, None].split(2, dim=2)
    indices, bin_levels = _build_bin_grid(tuple(levels), rois.device)
    start, stop, divisor = compute_bin_edges(bottom_right - top_left, indices, bin_levels, rule)
    return torch.cat([top_left + start, top_left + stop, divisor[..., :1] * divisor[..., 1:]], dim=2)


@functools.cache
def _build_bin_grid(levels: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each bin's column and row, (B, 2), and its level, (B, 1)."""
    table = torch.tensor([(x, y, level) for level in levels for y in range(level) for x in range(level)], device=device)
    return table[:, :2], table[:, 2:]


def is_nested(levels: Sequence[int], rule: str) -> bool:
    """Return whether, under `rule`, every bin of `levels` is a union of bins of the finest level."""
    return rule == "adaptive" and all(max(levels) % level == 0 for level in levels)


def flatten_bins(pooled: Tensor, levels: Sequence[int]) -> Tensor:
    """Flatten (R, B, C) `pooled` to (R, C·B), ordered by level (as in `levels`), channel, row and column."""
    grids = pooled.split([level * level for level in levels], dim=1)
    return torch.cat([grid.transpose(1, 2).flatten(1) for grid in grids], dim=1)
