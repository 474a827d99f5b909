"""Spatial pyramid pooling of whole feature maps and of regions of interest (`windows`)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from sppcls.ops import portable
from sppcls.ops.bins import BinRule, PoolMode, check_no_empty_bin, check_pyramid, flatten_bins, get_roi_bins, is_nested
from sppcls.ops.kernels import Kernel, make_example_input

pool_maps = Kernel("pyramid.pool_maps", portable.pool_maps, lambda x, *pyramid: (make_example_input(x[:2]), *pyramid))
pool_bins = Kernel(
    "pyramid.pool_bins",
    portable.pool_bins,
    lambda x, indices, bins, pool: (make_example_input(x[:2]), indices[:8] % len(x[:2]), bins[:8].clone(), pool),
)


def spatial_pyramid_pool(
    x: Tensor, levels: Sequence[int], pool: PoolMode = "max", bins: BinRule = "adaptive"
) -> Tensor:
    """Pool feature maps of any size into fixed-length vectors.

    Args:
        x: (N, C, H, W), of any floating-point dtype and memory format.
        levels: the side n of each n×n grid. A grid may be finer than the feature map.
        pool: "max", "avg", or "all" for the concatenated pyramids of maxima, minima and averages.
            Minima are informative for signed features, such as a transformer's.
        bins: "adaptive", the paper's general rule, or "caffe", the padded rule of Caffe's SPP layer.

    Returns:
        (N, C·Σn²) with the dtype of `x`, ordered by level, channel, row and column. "all" triples the width.
    """
    _check_feature_maps(x)
    check_pyramid(levels, pool, bins)
    if pool == "all":
        return _pool_max_min_avg(x, lambda x, pool: spatial_pyramid_pool(x, levels, pool, bins))
    if not torch.compiler.is_exporting():
        check_no_empty_bin(x.shape[2], x.shape[3], levels, bins)
    return pool_maps(x, tuple(levels), pool, bins)


def pool_windows(
    x: Tensor, windows: Tensor, levels: Sequence[int], pool: PoolMode = "max", bins: BinRule = "adaptive"
) -> Tensor:
    """Apply `spatial_pyramid_pool`, with `levels`, `pool` and `bins`, to each region of interest.

    Args:
        x: (N, C, H, W) feature maps.
        windows: (R, 5) integer values: image index, x1, y1, x2, y2 in locations of `x`, with x2 and y2 exclusive.

    Returns:
        (R, C·Σn²).
    """
    if torch.compiler.is_compiling():  # the computation depends on the values of `windows`, so it has no static graph
        return torch.compiler.disable(pool_windows)(x, windows, levels, pool, bins)
    _check_feature_maps(x)
    check_pyramid(levels, pool, bins)
    if pool == "all":
        return _pool_max_min_avg(x, lambda x, pool: pool_windows(x, windows, levels, pool, bins))
    windows = _validate_windows(torch.as_tensor(windows).cpu(), x.shape)  # many small operations are slow on a GPU
    if bins == "caffe":
        for width, height in (windows[:, 3:] - windows[:, 1:3]).unique(dim=0).tolist():
            check_no_empty_bin(height, width, levels, bins)
    # Coarse maxima follow from the finest level, but ties would then route gradients to other locations.
    if pool == "max" and is_nested(levels, bins) and not (torch.is_grad_enabled() and x.requires_grad):
        finest = _pool_window_bins(x, windows, [max(levels)], pool, bins).unflatten(1, (max(levels), -1))
        return spatial_pyramid_pool(finest.permute(0, 3, 1, 2), levels)
    return flatten_bins(_pool_window_bins(x, windows, levels, pool, bins), levels)


def _pool_window_bins(x: Tensor, windows: Tensor, levels: Sequence[int], pool: PoolMode, bins: BinRule) -> Tensor:
    """Return the pooled bins as (R, B, C)."""
    windows = windows.to(x.device, non_blocking=x.is_cuda)
    bin_edges = get_roi_bins(windows[:, 1:], levels, bins)
    return (pool_bins if len(windows) else portable.pool_bins)(x, windows[:, 0], bin_edges, pool)


def _pool_max_min_avg(x: Tensor, pool_pyramid: Callable[[Tensor, PoolMode], Tensor]) -> Tensor:
    return torch.cat([pool_pyramid(x, "max"), -pool_pyramid(-x, "max"), pool_pyramid(x, "avg")], dim=1).to(x.dtype)


def _check_feature_maps(x: Tensor) -> None:
    if x.ndim != 4 or not x.is_floating_point():
        raise ValueError(f"x must be floating-point feature maps (N, C, H, W); got {x.dtype} {tuple(x.shape)}")


def _validate_windows(windows: Tensor, shape: torch.Size) -> Tensor:
    """Return `windows` as int64. Raises ValueError if one does not fit feature maps of `shape`."""
    if windows.ndim != 2 or windows.shape[1] != 5:
        raise ValueError(f"windows must have shape (R, 5): image, x1, y1, x2, y2; got {tuple(windows.shape)}")
    batch_size, _, height, width = shape
    integers = windows.long()
    image, x1, y1, x2, y2 = integers.unbind(1)
    is_valid = ((integers == windows) & (integers >= 0)).all(dim=1) & (image < batch_size)
    is_valid &= (x1 < x2) & (x2 <= width) & (y1 < y2) & (y2 <= height)
    if not is_valid.all():
        raise ValueError(
            f"window {windows[~is_valid][0].tolist()} (image, x1, y1, x2, y2) must be a non-empty "
            f"region with integer coordinates inside {batch_size} map(s) of {height}×{width}"
        )
    return integers


class SpatialPyramidPool(nn.Module):
    """`spatial_pyramid_pool` as a module, or `pool_windows` if it is called with `windows`."""

    def __init__(self, levels: Sequence[int], pool: PoolMode = "max", bins: BinRule = "adaptive") -> None:
        super().__init__()
        check_pyramid(levels, pool, bins)
        self.levels, self.pool, self.bins = tuple(levels), pool, bins
        self.pyramid_count = 3 if pool == "all" else 1  # the number of concatenated pyramids

    def out_features(self, channels: int) -> int:
        """Return the output width for feature maps with `channels` channels."""
        return channels * sum(level * level for level in self.levels) * self.pyramid_count

    def forward(self, x: Tensor, windows: Tensor | None = None) -> Tensor:
        if windows is None:
            return spatial_pyramid_pool(x, self.levels, self.pool, self.bins)
        return pool_windows(x, windows, self.levels, self.pool, self.bins)

    def extra_repr(self) -> str:
        return f"levels={list(self.levels)}, pool={self.pool!r}, bins={self.bins!r}"
