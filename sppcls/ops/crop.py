"""Crop, resize, flip and color-jitter a batch of differently sized images in one operation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sppcls.ops.kernels import Kernel

EDGE_MARGIN = 4e-5  # in pixels; keeps rounding from blending in the bytes that follow an image


def crop_batch(pixels: Tensor, layout: Tensor, boxes: Tensor, colors: Tensor, shape: tuple[int, int]) -> Tensor:
    """Resample one box of each image bilinearly.

    Args:
        pixels: uint8 images, each (height, width, 3), concatenated in one vector.
        layout: (N, 3) int64: each image's offset in `pixels`, its height and its width.
        boxes: (N, 4) float32: x1, y1, x2, y2 in pixel edges. x1 > x2 flips the crop.
        colors: (N, 4) float32: a gain, then red, green and blue shifts, on a scale of 0 to 1.
        shape: the output's (H, W).

    Returns:
        (N, 3, H, W) float32 in [0, 1], channels last.
    """
    _, height, width = layout[:, :, None].unbind(1)
    x1, y1, x2, y2 = boxes[:, :, None].unbind(1)
    ys, xs = _compute_sample_positions(y1, y2, height, shape[0]), _compute_sample_positions(x1, x2, width, shape[1])
    return sample(colors, pixels, layout, ys, xs)


def adjust_saturation(images: Tensor, factors: Tensor) -> Tensor:
    """Scale the saturation of (N, 3, H, W) `images` in place by (N,) `factors`. A factor of 0 gives grayscale."""
    return images.lerp_(images.mean(dim=1, keepdim=True), 1 - factors[:, None, None, None]).clamp_(0, 1)


def _sample_in_chunks(colors: Tensor, pixels: Tensor, layout: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
    chunk_size = 8 if pixels.is_cpu else len(layout)  # small chunks stay in the CPU cache
    out = colors.new_empty(len(layout), ys.shape[1], xs.shape[1], 3)
    for chunk in zip(*(tensor.split(chunk_size) for tensor in (layout, ys, xs, colors, out)), strict=True):
        _sample_chunk(pixels, *chunk)
    return out.permute(0, 3, 1, 2)


sample = Kernel(
    "crop.sample",
    _sample_in_chunks,
    make_example=lambda colors, pixels, *tables: (colors[:2], pixels, *(table[:2] for table in tables)),
)


def _compute_sample_positions(start: Tensor, stop: Tensor, size: Tensor, sample_count: int) -> Tensor:
    """Return (N, sample_count) sampling coordinates along one axis, where pixel i is centered on coordinate i."""
    centers = (torch.arange(sample_count, device=start.device) + 0.5) / sample_count
    return (start + (stop - start) * centers - 0.5).minimum(size - 1 - EDGE_MARGIN).clamp(min=0)


def _sample_chunk(pixels: Tensor, layout: Tensor, ys: Tensor, xs: Tensor, colors: Tensor, out: Tensor) -> None:
    """Copy the regions around the crops into one dense batch, and resample that into `out`."""
    offset, _, width = layout[:, :, None].unbind(1)
    top, left = (positions.amin(dim=1, keepdim=True).long() for positions in (ys, xs))
    ys, xs = ys - top, xs - left
    rows, columns = int(ys.max()) + 2, int(xs.max()) + 2
    starts = offset + 3 * ((top + torch.arange(rows, device=ys.device)) * width + left)
    regions = _gather_rows(pixels, starts.flatten(), 3 * columns).view(-1, rows, columns, 3)
    grid = torch.broadcast_tensors((2 * xs / (columns - 1) - 1)[:, None], (2 * ys / (rows - 1) - 1)[..., None])
    crops = F.grid_sample(regions.permute(0, 3, 1, 2).float(), torch.stack(grid, dim=3), align_corners=True)
    crops.mul_(colors[:, :1, None, None] / 255).add_(colors[:, 1:, None, None]).clamp_(0, 1)
    out.permute(0, 3, 1, 2).copy_(crops)


def _gather_rows(pixels: Tensor, starts: Tensor, length: int) -> Tensor:
    """Return (len(starts), length): the bytes from each of `starts`, padded past the end of `pixels`."""

    def gather_bytes(starts: Tensor) -> Tensor:
        return pixels[(starts[:, None] + torch.arange(length, device=starts.device)).clamp(max=len(pixels) - 1)]

    last_start = len(pixels) - length
    if not pixels.is_cpu or last_start < 0:
        return gather_bytes(starts)
    rows = pixels.unfold(0, length, 1).index_select(0, starts.clamp(max=last_start))  # one memcpy per row
    rows[starts > last_start] = gather_bytes(starts[starts > last_start])
    return rows
