"""Channels-last max pooling in Triton, with int8 argmax indices and a gather-based backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

PIXEL_BLOCK, CHANNEL_BLOCK = 32, 32
_SIZE_ARGUMENTS = ["count", "H", "W", "OH", "OW"]  # not specialized, so that one compilation serves all image shapes


@triton.jit
def _locate_tile(pixel_count: int, H: int, W: int, C: int, PIXELS: tl.constexpr, CHANNELS: tl.constexpr) -> tuple:
    """Return n, y, x, c, offset and mask of this program's tile of an (N, H, W, C) tensor of `pixel_count` pixels."""
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    c = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    n = (pixel // (H * W)).to(tl.int64)
    return n, pixel // W % H, pixel % W, c, pixel.to(tl.int64) * C + c, (pixel < pixel_count) & (c < C)


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def forward_kernel(
    source: tl.tensor,  # (N, H, W, C)
    out: tl.tensor,  # (N, OH, OW, C)
    argmax: tl.tensor,  # (N, OH, OW, C): the index of the maximum among the K·K taps
    pixel_count: int,
    H: int,
    W: int,
    OH: int,
    OW: int,
    C: int,
    K: tl.constexpr,
    S: tl.constexpr,
    P: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    n, oy, ox, c, offset, mask = _locate_tile(pixel_count, OH, OW, C, PIXELS, CHANNELS)
    maximum = tl.full((PIXELS, CHANNELS), float("-inf"), tl.float32)
    max_tap = tl.full((PIXELS, CHANNELS), -1, tl.int32)
    for tap in tl.static_range(K * K):
        y, x = oy * S - P + tap // K, ox * S - P + tap % K
        inside = mask & (y >= 0) & (y < H) & (x >= 0) & (x < W)
        value = tl.load(source + ((n * H + y) * W + x) * C + c, mask=inside, other=0).to(tl.float32)
        is_greater = inside & ((value > maximum) | (value != value) | (max_tap < 0))
        maximum = tl.where(is_greater, value, maximum)
        max_tap = tl.where(is_greater, tap, max_tap)
    tl.store(out + offset, maximum, mask=mask)
    tl.store(argmax + offset, max_tap.to(tl.int8), mask=mask)


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def backward_kernel(
    grad_out: tl.tensor,
    grad_source: tl.tensor,
    argmax: tl.tensor,
    pixel_count: int,
    H: int,
    W: int,
    OH: int,
    OW: int,
    C: int,
    K: tl.constexpr,
    S: tl.constexpr,
    P: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    n, y, x, c, offset, mask = _locate_tile(pixel_count, H, W, C, PIXELS, CHANNELS)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for dy in tl.static_range((K + S - 1) // S):  # every window that can contain this pixel
        for dx in tl.static_range((K + S - 1) // S):
            oy, ox = (y + P) // S - dy, (x + P) // S - dx
            row, column = y + P - oy * S, x + P - ox * S
            in_window = mask & (oy >= 0) & (oy < OH) & (ox >= 0) & (ox < OW) & (row < K) & (column < K)
            window = ((n * OH + oy) * OW + ox) * C + c
            is_argmax = tl.load(argmax + window, mask=in_window, other=-1) == row * K + column
            total += tl.where(is_argmax, tl.load(grad_out + window, mask=in_window, other=0).to(tl.float32), 0.0)
    tl.store(grad_source + offset, total, mask=mask)


def _launch_kernel(kernel: Any, source: Tensor, target: Tensor, argmax: Tensor, sizes: tuple[int, ...]) -> Tensor:
    pixel_count, channels = target.numel() // target.shape[1], target.shape[1]
    with torch.cuda.device_of(source):
        kernel[triton.cdiv(pixel_count, PIXEL_BLOCK), triton.cdiv(channels, CHANNEL_BLOCK)](
            source.permute(0, 2, 3, 1).contiguous(), target, argmax, pixel_count, *sizes, PIXEL_BLOCK, CHANNEL_BLOCK
        )
    return target


def _allocate_channels_last(like: Tensor, spatial_shape: tuple[int, ...]) -> Tensor:
    shape = (*like.shape[:2], *spatial_shape)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


class _MaxPoolFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: tuple[int, int, int], ceil_mode: bool) -> Tensor:
        _, channels, height, width = x.shape
        pooled = F.max_pool2d(torch.empty(0, 1, height, width), *window, ceil_mode=ceil_mode)  # only its shape is used
        out = _allocate_channels_last(x, pooled.shape[2:])
        argmax = torch.empty_like(out, dtype=torch.int8)
        ctx.sizes = (height, width, *out.shape[2:], channels, *window)
        ctx.save_for_backward(argmax)
        return _launch_kernel(forward_kernel, x, out, argmax, ctx.sizes)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        (argmax,) = ctx.saved_tensors
        grad_source = _allocate_channels_last(grad_out, ctx.sizes[:2])
        return _launch_kernel(backward_kernel, grad_out, grad_source, argmax, ctx.sizes), None, None


def max_pool(x: Tensor, kernel_size: int, stride: int, padding: int, ceil_mode: bool) -> Tensor:
    """Return `F.max_pool2d` of (N, C, H, W) `x` with a square `kernel_size`, in channels-last format."""
    return _MaxPoolFunction.apply(x, (kernel_size, stride, padding), ceil_mode)
