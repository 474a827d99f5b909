"""Pyramid pooling in Triton. The backward pass gathers instead of scattering, so it is deterministic."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sppcls.ops.bins import flatten_bins, get_roi_bins

CHANNEL_BLOCK = 256
_SIZE_ARGUMENTS = ["bins_stride", "B", "H", "W"]  # not specialized, so that one compilation serves all shapes


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def forward_kernel(
    feature_maps: tl.tensor,  # (N, H, W, C)
    indices: tl.tensor,  # (R,): the image index of each RoI
    bins: tl.tensor,  # (R, B, 5)
    layout: tl.tensor,  # (2, B)
    out: tl.tensor,  # (R, C·B)
    argmax: tl.tensor,  # (R, B, C): the location of each maximum
    bins_stride: int,  # 0 if all RoIs share their bins
    B: int,
    H: int,
    W: int,
    C: int,
    MAX: tl.constexpr,
    SAVE_ARGMAX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    roi, b = program // B, program % B
    c = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    edges = bins + roi * bins_stride + b * 5
    x1, y1, x2, y2 = tl.load(edges), tl.load(edges + 1), tl.load(edges + 2), tl.load(edges + 3)
    image_offset = tl.load(indices + roi) * H * W
    value = tl.full((BLOCK,), float("-inf") if MAX else 0.0, tl.float32)
    max_location = tl.zeros((BLOCK,), tl.int32) + (y1 * W + x1)
    for y in range(y1, y2):
        for x in range(x1, x2):
            element = tl.load(feature_maps + (image_offset + y * W + x) * C + c, mask=c < C, other=0).to(tl.float32)
            if MAX:
                is_greater = (element > value) | (element != element)
                value = tl.where(is_greater, element, value)
                max_location = tl.where(is_greater, y * W + x, max_location)
            else:
                value += element
    if not MAX:
        value = value / tl.load(edges + 4)
    out_offset = roi * B * C + tl.load(layout + b) + c * tl.load(layout + B + b)
    tl.store(out + out_offset, value, mask=c < C)
    if SAVE_ARGMAX:
        tl.store(argmax + program * C + c, max_location, mask=c < C)


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def backward_kernel(
    grad_out: tl.tensor,  # (R, C·B)
    sorted_rois: tl.tensor,  # (R,): RoI indices, sorted by image
    bounds: tl.tensor,  # (N + 1,): the start of each image's RoIs in sorted_rois
    bins: tl.tensor,
    layout: tl.tensor,
    argmax: tl.tensor,
    grad_input: tl.tensor,  # (N, H, W, C)
    bins_stride: int,
    B: int,
    H: int,
    W: int,
    C: int,
    MAX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    image, location = program // (H * W), program % (H * W)
    y, x = location // W, location % W
    c = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for i in range(tl.load(bounds + image), tl.load(bounds + image + 1)):
        roi = tl.load(sorted_rois + i)
        for b in range(B):
            edges = bins + roi * bins_stride + b * 5
            in_columns = (tl.load(edges) <= x) & (x < tl.load(edges + 2))
            if in_columns & (tl.load(edges + 1) <= y) & (y < tl.load(edges + 3)):
                out_offset = roi * B * C + tl.load(layout + b) + c * tl.load(layout + B + b)
                if MAX:
                    is_argmax = tl.load(argmax + (roi * B + b) * C + c, mask=c < C, other=-1) == location
                    total += tl.load(grad_out + out_offset, mask=is_argmax, other=0).to(tl.float32)
                else:
                    total += tl.load(grad_out + out_offset, mask=c < C, other=0).to(tl.float32) / tl.load(edges + 4)
    tl.store(grad_input + program * C + c, total, mask=c < C)


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Tensor | None, bins: Tensor, layout: Tensor, is_max: bool) -> Tensor:
        """If `indices` is None, each feature map is one RoI."""
        _, channels, height, width = x.shape
        ctx.is_whole_map = indices is None
        indices = torch.arange(len(x), device=x.device) if indices is None else indices.contiguous()
        roi_count, bin_count = len(indices), bins.shape[1]
        save_argmax = is_max and ctx.needs_input_grad[0]
        out = x.new_empty(roi_count, channels * bin_count)
        argmax = x.new_empty(out.shape if save_argmax else (1,), dtype=torch.int32)
        ctx.sizes = (bin_count * 5 if len(bins) > 1 else 0, bin_count, height, width, channels)
        ctx.batch_size, ctx.is_max = len(x), is_max
        with torch.cuda.device_of(x):
            forward_kernel[roi_count * bin_count, triton.cdiv(channels, CHANNEL_BLOCK)](
                x.permute(0, 2, 3, 1).contiguous(), indices, bins, layout, out, argmax,
                *ctx.sizes, is_max, save_argmax, CHANNEL_BLOCK, num_warps=1,
            )  # fmt: skip
        ctx.save_for_backward(indices, bins, layout, argmax)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        indices, bins, layout, argmax = ctx.saved_tensors
        height, width, channels = ctx.sizes[2:]
        sorted_rois, bounds = indices, torch.arange(ctx.batch_size + 1, device=indices.device)
        if not ctx.is_whole_map:
            sorted_indices, sorted_rois = indices.sort(stable=True)
            bounds = torch.searchsorted(sorted_indices, bounds)
        grad_input = grad_out.new_empty(ctx.batch_size, height, width, channels)
        backward_kernel[ctx.batch_size * height * width, triton.cdiv(channels, CHANNEL_BLOCK)](
            grad_out.contiguous(), sorted_rois, bounds, bins, layout, argmax, grad_input,
            *ctx.sizes, ctx.is_max, CHANNEL_BLOCK, num_warps=1,
        )  # fmt: skip
        return grad_input.permute(0, 3, 1, 2), None, None, None, None


def pool_maps(x: Tensor, levels: tuple[int, ...], pool: str, rule: str) -> Tensor:
    """Pool (N, C, H, W) `x` to (N, C·B) at `levels`, with `pool` ("max" or "avg") over the bins of `rule`."""
    bins = _get_map_bins(x.shape[2], x.shape[3], levels, rule, x.device)
    return _Pooling.apply(x, None, bins, _get_output_layout(x.shape[1], levels, x.device), pool == "max")


def pool_bins(x: Tensor, indices: Tensor, bins: Tensor, pool: str) -> Tensor:
    """Pool the (R, B, 5) `bins` of (N, C, H, W) `x` to (R, B, C). `indices`, (R,), gives each RoI's image."""
    layout = _get_output_layout(x.shape[1], (1,) * bins.shape[1], x.device)  # as if each bin were a level
    return _Pooling.apply(x, indices, bins.int().contiguous(), layout, pool == "max").unflatten(1, (bins.shape[1], -1))


# These small tables are never evicted, because captured CUDA graphs keep reading their memory.
@functools.cache
@torch.inference_mode(False)
def _get_map_bins(height: int, width: int, levels: tuple[int, ...], rule: str, device: torch.device) -> Tensor:
    return get_roi_bins(torch.tensor([[0, 0, width, height]]), levels, rule).int().to(device, non_blocking=True)


@functools.cache
@torch.inference_mode(False)
def _get_output_layout(channels: int, levels: tuple[int, ...], device: torch.device) -> Tensor:
    """Return (2, B): the output offset of each bin's first channel, and the stride between its channels."""
    sources = torch.arange(sum(level * level for level in levels) * channels).view(1, -1, channels)
    targets = flatten_bins(sources, levels).argsort().view(-1, channels)
    strides = targets[:, min(1, channels - 1)] - targets[:, 0]
    return torch.stack([targets[:, 0], strides]).to(device, non_blocking=True)
