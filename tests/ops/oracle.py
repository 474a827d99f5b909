"""A reference implementation of pyramid pooling in plain loops, from the formulas of the paper and of Caffe."""

import math

import torch
from hypothesis import strategies as st

levels = st.lists(st.integers(1, 7), min_size=1, max_size=3) | st.sampled_from([[1, 2, 3, 6], [4, 1, 2]])
sizes = st.integers(1, 15)
pools = st.sampled_from(["max", "avg", "all"])


def compute_spans(size, level, rule):
    """Return the start, stop and averaging divisor of each of `level` bins along an axis of `size` locations."""
    if rule == "adaptive":
        edges = [(math.floor(i * size / level), math.ceil((i + 1) * size / level)) for i in range(level)]
        return [(start, stop, stop - start) for start, stop in edges]
    kernel_size = math.ceil(size / level)
    padding = (kernel_size * level - size + 1) // 2
    starts = [i * kernel_size - padding for i in range(level)]
    edges = [(start, start + kernel_size) for start in starts]
    return [(max(start, 0), min(stop, size), min(stop, size + padding) - start) for start, stop in edges]


def has_empty_bin(shape, levels, rule):
    spans = [span for size in shape for level in levels for span in compute_spans(size, level, rule)]
    return any(start >= stop for start, stop, _ in spans)


def pool_pyramid(x, levels, pool, rule="adaptive"):
    if pool == "all":
        return torch.cat([pool_pyramid(x, levels, mode, rule) for mode in ("max", "min", "avg")], dim=1)
    out = []
    for level in levels:
        grid = []
        for top, bottom, height in compute_spans(x.shape[2], level, rule):
            for left, right, width in compute_spans(x.shape[3], level, rule):
                values = x[:, :, top:bottom, left:right].flatten(2)
                extrema = {"max": values.max(dim=2).values, "min": values.min(dim=2).values}
                grid.append(values.sum(dim=2) / (height * width) if pool == "avg" else extrema[pool])
        out.append(torch.stack(grid, dim=2).flatten(1))
    return torch.cat(out, dim=1)


def make_tied_maps(*shape, dtype=torch.float64):
    """Return feature maps with few distinct values, some negative, so that most bins have a tied maximum."""
    return torch.randint(-3, 3, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def make_random_windows(count, image_count, height, width):
    generator = torch.Generator().manual_seed(count)

    def sample_interval(size):
        return sorted(torch.randperm(size + 1, generator=generator)[:2].tolist())

    boxes = [(sample_interval(width), sample_interval(height)) for _ in range(count)]
    return torch.tensor([[(7 * i + 1) % image_count, x[0], y[0], x[1], y[1]] for i, (x, y) in enumerate(boxes)])


def assert_same_function(first, second, x, **tolerance):
    """Assert that the functions `first` and `second` have equal outputs and gradients at `x`."""
    x = x.detach().requires_grad_()
    results = [function(x) for function in (first, second)]
    torch.testing.assert_close(*results, **tolerance)
    upstream = torch.randn(results[0].shape, generator=torch.Generator().manual_seed(1)).to(results[0])
    torch.testing.assert_close(*(torch.autograd.grad(result, x, upstream) for result in results), **tolerance)
