"""The pooling operations against their stock PyTorch equivalents."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torchvision.ops import roi_pool

from benchmarks.harness import DEVICE, ON_GPU, BenchmarkContext, print_comparison, time_interleaved
from benchmarks.stock import pool_adaptive_pyramid
from sppcls import pool_windows, spatial_pyramid_pool
from sppcls.runtime.hardware import keep_freed_memory

LEVELS = (1, 2, 3, 6)


def run(context: BenchmarkContext) -> None:
    keep_freed_memory()  # otherwise page faults dominate the timings
    torch.manual_seed(0)
    for shape in [(256, 256, 13, 13), (256, 2048, 7, 7), (8, 384, 19, 25)]:
        feature_maps = torch.randn(shape).to(DEVICE, torch.bfloat16, memory_format=torch.channels_last).requires_grad_()
        upstream = torch.randn_like(pool_adaptive_pyramid(feature_maps))
        pools = (partial(spatial_pyramid_pool, levels=LEVELS), pool_adaptive_pyramid)
        functions = [partial(compute_gradient, pool, feature_maps, upstream) for pool in pools]
        durations = time_interleaved(*functions, repeat_count=50)
        print_comparison(f"{shape}, forward and backward", *(1e3 * seconds for seconds in durations), unit="ms")
    feature_maps = torch.randn(1, 256, 43, 57, device=DEVICE)
    for roi_count in (2000, 18):
        x, y = (torch.randint(side, (roi_count, 2), device=DEVICE).sort().values for side in (57, 43))
        inclusive = torch.column_stack([0 * x[:, 0], x[:, 0], y[:, 0], x[:, 1], y[:, 1]])
        windows = inclusive + torch.tensor([0, 0, 0, 1, 1], device=DEVICE)
        functions = [
            partial(pool_windows, feature_maps, windows, LEVELS),
            partial(pool_roi_pyramid, feature_maps, inclusive.float()),
        ]
        durations = time_interleaved(*functions, repeat_count=50 if ON_GPU else 5)
        title = f"{roi_count:,} RoIs of a (256, 43, 57) feature map"
        print_comparison(title, *(1e3 * seconds for seconds in durations), unit="ms")


def compute_gradient(pool: Callable[..., Tensor], feature_maps: Tensor, upstream: Tensor) -> Tensor:
    return torch.autograd.grad(pool(feature_maps), feature_maps, upstream)[0]


def pool_roi_pyramid(feature_maps: Tensor, boxes: Tensor) -> Tensor:
    return torch.cat([roi_pool(feature_maps, boxes, level).flatten(1) for level in LEVELS], dim=1)
