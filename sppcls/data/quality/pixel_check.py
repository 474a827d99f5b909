"""Pixel-level verification that one image is an edited duplicate of another.

A perceptual hash sees a 16×16 blur without the borders. Here two images are registered at up to `MAX_SHORT_SIDE`
pixels, and must then agree at every position of their overlap. Tensors are float32 (C, H, W) in 8-bit gray levels.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sppcls.data.decoding.resize import Shape, resize

MAX_SHORT_SIDE = 512
MIN_SHORT_SIDE = 16  # pixels; smaller images cannot be registered
REGISTRATION_LEVELS = ((24, 6), (48, 4), (96, 3), (192, 3))  # size in pixels, and Gauss-Newton iterations
CONVERGED_STEP = 0.04  # half pixels
MIN_OVERLAP = 0.7  # fraction of the target image
TONE_SAMPLE_SIZE = 10_000  # pixels on which the tone mapping is fitted

# The residual allowed at a pixel: compression noise in gray levels, and the effect of a misalignment in pixels.
PEAK_NOISE, PEAK_SHIFT, WARPED_PEAK_SHIFT = 9.0, 0.7, 1.75  # a nearest-neighbor rotation makes edges jagged
# The same for the mean residual, which reveals different textures of low contrast.
MEAN_NOISE, MEAN_SHIFT = 1.0, 0.2

_LUMA = torch.tensor([0.299, 0.587, 0.114])[:, None, None]


def is_edited_duplicate(source: np.ndarray, target: np.ndarray) -> bool:
    """Return whether `target` is `source` up to resampling, compression, a small affine warp and a tone mapping.

    Both are (H, W, 3) uint8 in the same orientation, and may differ in size.
    """
    shape = (min(source.shape[0], target.shape[0]), min(source.shape[1], target.shape[1]))
    if min(shape) < MIN_SHORT_SIDE:
        return False
    warp = _register(source, target, shape)
    warped, overlap = _apply_warp(_to_tensor(source, shape), warp)
    if overlap.mean() < MIN_OVERLAP:
        return False
    images = (warped, _to_tensor(target, shape))
    # Clipped highlights and lost color can be predicted from the original, but not the reverse.
    return any(max(_measure_residual(first, second, overlap)) < 1 for first, second in (images, images[::-1]))


def _to_tensor(pixels: np.ndarray, shape: Shape) -> Tensor:
    return torch.from_numpy(resize(pixels, shape).transpose(2, 0, 1).astype(np.float32, order="C"))


def _blur(image: Tensor) -> Tensor:
    """Apply a binomial filter with a standard deviation of one pixel."""
    image = F.pad(image, (2, 2, 2, 2), "replicate")
    for _ in range(4):
        image = image[:, 1:] + image[:, :-1]
        image = image[:, :, 1:] + image[:, :, :-1]
    return image / 256


def _make_grid(shape: Shape) -> Tensor:
    """Return the (H, W, 3) homogeneous coordinates x, y, 1 of the pixel centers, from −1 to 1."""
    y, x = torch.meshgrid(*((torch.arange(size) + 0.5) * 2 / size - 1 for size in shape), indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)], -1)


def _apply_warp(image: Tensor, warp: Tensor) -> tuple[Tensor, Tensor]:
    """Return `image` sampled through the (2, 3) `warp`, and a (1, H, W) mask of the pixels inside its frame."""
    height, width = image.shape[1:]
    grid = _make_grid((height, width))
    positions = grid @ warp.T
    # After a warp, the two pixels next to either frame blend with the fill, so they are not compared.
    pixel = torch.tensor([2 / width, 2 / height])
    has_moved = bool(((warp - torch.eye(2, 3)).abs().sum(1) > pixel / 2).any())
    inside = (torch.maximum(positions.abs(), grid[..., :2].abs()) <= 1 - 2 * pixel * has_moved).all(-1)
    return F.grid_sample(image[None], positions[None], "bilinear", "border", False)[0], inside[None].float()


def _register(source: np.ndarray, target: np.ndarray, shape: Shape) -> Tensor:
    """Return the (2, 3) affine warp from `target` to `source` coordinates, by coarse-to-fine Lucas–Kanade."""
    warp = torch.eye(2, 3)
    for size, iteration_count in REGISTRATION_LEVELS:
        level = (min(size, shape[0]), min(size, shape[1]))
        moving, fixed = ((_to_tensor(pixels, level) * _LUMA).sum(0, keepdim=True) for pixels in (source, target))
        grid = _make_grid(level)
        # The weights fall toward the borders, where the blur spreads any fill.
        window = ((1 - grid[..., :2].abs().amax(-1)) * size / 4 - 0.5).clamp(0, 1).flatten()
        moving, fixed, grid = _blur(moving), _blur(fixed).flatten(), grid.flatten(0, 1).T
        for _ in range(iteration_count):
            warped, overlap = _apply_warp(moving, warp)
            dy, dx = (part.flatten() for part in torch.gradient(warped[0], spacing=(2 / level[0], 2 / level[1])))
            tone = warped.flatten()
            columns = torch.cat([dx * grid, dy * grid, torch.stack([tone, tone**2 / 255, 255 * grid[2]])])
            fit = _fit_robustly(columns, (fixed - tone)[None], window * overlap.flatten(), fixed[None] > 250)
            step = fit[0, :6].view(2, 3)
            warp = warp + warp[:, :2] @ step.clamp(-0.1, 0.1)
            if step.abs().max() * size < CONVERGED_STEP:
                break
    return warp


def _fit_robustly(columns: Tensor, values: Tensor, weights: Tensor, is_clipped: Tensor) -> Tensor:
    """Return (C, K) coefficients from (K, N) `columns` to (C, N) `values`, which a local difference does not bias.

    `weights` is (N,). Where the (C, N) mask `is_clipped` is set, a value is only a lower bound.
    """
    residual, total = values - values.median(1, keepdim=True).values, weights.sum() + 1
    is_ignored, ridge = is_clipped, 0.1 * total * torch.eye(len(columns))
    for _ in range(3):
        error = (residual.abs() * ~is_ignored).mean(0)
        scale = 3 * (error * weights).sum() / total + 0.5
        weighted = columns * (~is_ignored * weights / (1 + (error / scale) ** 2) ** 2)[:, None]
        system = (weighted @ columns.T + ridge).double(), (weighted @ values[..., None]).double()
        coefficients = torch.linalg.solve(*system)[..., 0].float()
        residual = values - coefficients @ columns
        is_ignored = is_clipped & (residual < 0)
    return coefficients


def _compute_slope(image: Tensor) -> Tensor:
    """Return the (H, W) local mean of the gradient's magnitude, in the steepest channel."""
    return _blur(torch.hypot(*torch.gradient(image, dim=(1, 2))).amax(0, keepdim=True))[0]


def _measure_residual(source: Tensor, target: Tensor, overlap: Tensor) -> tuple[float, float]:
    """Return the peak and the mean error of predicting `target` from `source`, as fractions of their limits.

    The prediction is a color matrix, a quadratic tone curve and a change of sharpness, clipped to 8 bits.
    """
    columns = torch.cat([source, source**2 / 255, source - _blur(source), torch.full_like(overlap, 255)]).flatten(1)
    sample = slice(None, None, 1 + 2 * (overlap.numel() // (2 * TONE_SAMPLE_SIZE)))
    values, weights = target.flatten(1)[:, sample], overlap.flatten()[sample]
    coefficients = _fit_robustly(columns[:, sample], values - columns[:3, sample], weights, values > 250)
    predicted = (source + (coefficients @ columns).view_as(source)).clamp(0, 255)
    residual = _blur((predicted - target) * overlap)
    luma = residual.mean(0)
    error = torch.maximum(luma.abs(), (residual - luma).abs().amax(0) / 3)  # JPEG keeps less of the chroma
    slope = torch.minimum(_compute_slope(predicted), _compute_slope(target))  # only of the edges that both have
    peak = (error / (PEAK_NOISE + (PEAK_SHIFT if overlap.all() else WARPED_PEAK_SHIFT) * slope)).max()
    mean = (luma.abs() / (MEAN_NOISE + MEAN_SHIFT * slope) * overlap).sum() / overlap.sum()
    return float(peak), float(mean)
