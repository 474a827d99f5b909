"""Pyramid pooling in plain PyTorch: the reference, and the path for devices without the Triton kernels.

On every path, the gradient of a tied maximum goes to the first location in row-major order.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sppcls.ops.bins import compute_bin_edges


def pool_maps(x: Tensor, levels: Sequence[int], pool: str, rule: str) -> Tensor:
    """Pool (N, C, H, W) `x` to (N, C·B) at `levels`, with `pool` ("max" or "avg") over the bins of `rule`."""
    # PyTorch's adaptive pooling has the paper's bins and is fast on a CPU. But it is incorrect on
    # MPS, has no deterministic backward pass on CUDA, and fixes the image size in ONNX.
    if x.is_cpu and (rule, pool) == ("adaptive", "max") and not torch.compiler.is_exporting():
        x = x.contiguous(memory_format=torch.channels_last)
        grids = [x if x.shape[2:] == (level, level) else F.adaptive_max_pool2d(x, level) for level in levels]
    else:
        pooled_x = (_pool_last_axis(x, level, pool, rule).mT for level in levels)
        grids = [_pool_last_axis(r, level, pool, rule).mT for r, level in zip(pooled_x, levels, strict=True)]
    return torch.cat([grid.flatten(1) for grid in grids], dim=1).to(x.dtype)


def _pool_last_axis(x: Tensor, level: int, pool: str, rule: str) -> Tensor:
    size, device = x.shape[-1], x.device
    edges = compute_bin_edges(torch.full((1,), size, device=device), torch.arange(level, device=device), level, rule)
    max_bin_size = (size + level - 1) // level + 1
    indices = edges.start[:, None] + torch.arange(max_bin_size, device=device)  # (level, max_bin_size)
    last_index = edges.stop[:, None] - 1
    values = x.index_select(-1, torch.minimum(indices, last_index).flatten()).unflatten(-1, (level, max_bin_size))
    if pool == "max":
        return values.max(dim=-1).values
    return values.where(indices <= last_index, 0).sum(dim=-1, dtype=_get_accumulation_dtype(x.dtype)) / edges.divisor


def pool_bins(x: Tensor, image_indices: Tensor, bins: Tensor, pool: str) -> Tensor:
    """Pool the (R, B, 5) `bins` of (N, C, H, W) `x` to (R, B, C). `image_indices`, (R,), gives each RoI's image."""
    batch_size, channels, height, width = x.shape
    shape = (*bins.shape[:2], channels)
    image_indices, bins = image_indices.repeat_interleave(bins.shape[1]), bins.flatten(0, 1)
    feature_maps = x.permute(0, 2, 3, 1).contiguous()
    if pool == "avg":
        return _average_pool_bins(feature_maps, image_indices, bins).view(shape)
    if not (torch.is_grad_enabled() and x.requires_grad):
        return _max_pool_bins(feature_maps, image_indices, bins).view(shape)
    # Pooling each location's rank instead of its value gives the argmax.
    locations = feature_maps.view(batch_size, height * width, channels)
    order = locations.detach().argsort(dim=1, descending=True, stable=True)
    best_rank = -_max_pool_bins(-order.argsort(dim=1).int().view(feature_maps.shape), image_indices, bins)
    offsets = image_indices[:, None] * (height * width)
    argmax = order.flatten(0, 1).gather(0, offsets + best_rank)
    return locations.flatten(0, 1).gather(0, offsets + argmax).view(shape)


def _max_pool_bins(feature_maps: Tensor, image_indices: Tensor, bins: Tensor) -> Tensor:
    """Use a sparse table: a bin of any area is the union of four blocks whose sides are powers of two."""
    _, height, width, channels = feature_maps.shape
    x1, y1, x2, y2, _ = bins.unbind(1)
    powers = 2 ** torch.arange(max(height, width).bit_length(), device=feature_maps.device)
    log_width, log_height = (torch.bucketize(size, powers, right=True) - 1 for size in (x2 - x1, y2 - y1))
    rows = image_indices * height + torch.stack([y1, y2 - powers[log_height]])
    corners = (rows[:, None] * width + torch.stack([x1, x2 - powers[log_width]])).flatten(0, 1)
    block_shapes, order = (log_width * len(powers) + log_height).sort()
    counts = block_shapes.bincount(minlength=len(powers) ** 2).view(len(powers), -1).tolist()
    corners, group_end = corners[:, order], 0
    result = feature_maps.new_empty(len(bins), channels)
    # Locations are flattened, so the next row is `width` elements on. No bin reads a block that wraps around a row.
    for log_x, strips in _iterate_running_maxima(feature_maps.view(-1, channels), 1, list(map(sum, counts))):
        for log_y, blocks in _iterate_running_maxima(strips, width, counts[log_x]):
            group_start, group_end = group_end, group_end + counts[log_x][log_y]
            for start in range(group_start, group_end, 512):  # small chunks keep the four lookups in the CPU cache
                chunk = slice(start, min(start + 512, group_end))
                upper, lower = blocks.index_select(0, corners[:, chunk].flatten()).view(2, -1, channels)
                result.index_copy_(0, order[chunk], torch.maximum(*upper.maximum(lower).view(2, -1, channels)))
    return result


def _iterate_running_maxima(locations: Tensor, step: int, counts: list[int]) -> Iterator[tuple[int, Tensor]]:
    """Yield each i for which `counts[i]` is nonzero, and the maxima over 2**i `locations` that are `step` apart."""
    for i, count in enumerate(counts):
        if count:
            yield i, locations
        if any(counts[i + 1 :]):
            locations = locations[: -(step << i)].maximum(locations[step << i :])


def _average_pool_bins(feature_maps: Tensor, image_indices: Tensor, bins: Tensor) -> Tensor:
    """Treat each bin as a bag of locations, which `embedding_bag` sums without copying them."""
    x1, y1, x2, y2, divisor = bins.unbind(1)
    area = (x2 - x1) * (y2 - y1)
    starts = area.cumsum(0) - area
    bin_indices = torch.repeat_interleave(area)
    positions, width = torch.arange(len(bin_indices), device=bins.device) - starts[bin_indices], (x2 - x1)[bin_indices]
    rows = (image_indices * feature_maps.shape[1] + y1)[bin_indices] + positions // width
    indices = rows * feature_maps.shape[2] + x1[bin_indices] + positions % width
    values = feature_maps.flatten(0, 2).to(_get_accumulation_dtype(feature_maps.dtype))
    return (F.embedding_bag(indices, values, starts, mode="sum") / divisor[:, None]).to(feature_maps.dtype)


def _get_accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
