"""The Triton kernel of `crop_batch`: bilinear sampling and color jitter."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit(do_not_specialize=["H", "W"])
def sample_kernel(
    pixels: tl.tensor,
    layout: tl.tensor,  # (N, 3)
    ys: tl.tensor,  # (N, H)
    xs: tl.tensor,  # (N, W)
    colors: tl.tensor,  # (N, 4)
    out: tl.tensor,  # (N, H, W, 3)
    H: int,
    W: int,
    BLOCK: tl.constexpr,
) -> None:
    n = tl.program_id(0).to(tl.int64)
    element = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y, x = tl.load(ys + n * H + element // (3 * W) % H), tl.load(xs + n * W + element // 3 % W)
    channel, row, column = element % 3, y.to(tl.int32), x.to(tl.int32)
    u, v, width = x - column, y - row, tl.load(layout + n * 3 + 2)
    top = pixels + tl.load(layout + n * 3) + (row * width + column) * 3 + channel
    # A neighbor with zero weight may lie outside the image, so it is not read.
    bottom, right = top + tl.where(v > 0, width * 3, 0), tl.where(u > 0, 3, 0)
    top_value = tl.load(top).to(tl.float32) * (1 - u) + tl.load(top + right).to(tl.float32) * u
    bottom_value = tl.load(bottom).to(tl.float32) * (1 - u) + tl.load(bottom + right).to(tl.float32) * u
    gain, shift = tl.load(colors + n * 4) / 255, tl.load(colors + n * 4 + 1 + channel)
    value = (top_value * (1 - v) + bottom_value * v) * gain + shift
    tl.store(out + n * H * W * 3 + element, tl.minimum(tl.maximum(value, 0.0), 1.0), mask=element < H * W * 3)


def sample(colors: Tensor, pixels: Tensor, layout: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
    """Sample the images in `pixels` at rows `ys`, (N, H), and columns `xs`, (N, W). See `crop_batch` for the rest."""
    n, height, width = len(layout), ys.shape[1], xs.shape[1]
    out = colors.new_empty(n, height, width, 3)
    tables = [table.contiguous() for table in (layout, ys, xs, colors)]
    with torch.cuda.device_of(out):
        sample_kernel[n, triton.cdiv(height * width * 3, BLOCK)](pixels, *tables, out, height, width, BLOCK)
    return out.permute(0, 3, 1, 2)
