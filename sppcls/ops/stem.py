"""A stem convolution that runs on tensor cores."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def convolve_space_to_depth(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """Return `F.conv2d(x, weight, bias, stride, padding)` for a square kernel, computed at stride 1.

    cuDNN is slow on three input channels. Folding each stride × stride block of `x` and `weight` into the
    channels turns a 7×7/2 convolution on 3 channels into a 4×4/1 convolution on 16.
    """
    kernel_size = weight.shape[-1]
    taps = -(-kernel_size // stride)
    bottom, right = (((n + 2 * padding - kernel_size) // stride + taps) * stride - n - padding for n in x.shape[2:])
    x = F.pad(x, (padding, right, padding, bottom))
    weight = F.pad(weight, (0, taps * stride - kernel_size) * 2)
    return F.conv2d(_fold_blocks(x, stride), _fold_blocks(weight, stride), bias)


def _fold_blocks(x: Tensor, block_size: int) -> Tensor:
    """Fold each block of (N, C, H, W) `x` into the channels, padded to a multiple of 8, in channels-last format."""
    blocks = x.unflatten(3, (-1, block_size)).unflatten(2, (-1, block_size)).permute(0, 2, 4, 3, 5, 1).flatten(3)
    return F.pad(blocks, (0, -blocks.shape[3] % 8)).permute(0, 3, 1, 2)


class Stem(nn.Conv2d):
    """A strided `nn.Conv2d` with a square kernel that uses `convolve_space_to_depth` on CUDA."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cuda or torch.compiler.is_exporting():
            return super().forward(x)
        if torch.is_autocast_enabled("cuda"):
            x = x.to(torch.get_autocast_dtype("cuda"))  # halves the bytes that folding moves
        return convolve_space_to_depth(x, self.weight, self.bias, self.stride[0], int(self.padding[0]))
