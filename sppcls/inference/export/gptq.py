"""GPTQ (Frantar et al., 2023): weight rounding that minimizes the error of a layer's outputs."""

import torch
from torch import Tensor

DAMPING = 0.05  # relative to the inputs' mean square; regularizes directions absent from the calibration images
BLOCK_SIZE = 64  # columns whose errors are propagated in one matrix product


def round_weights(weights: Tensor, gram: Tensor, level_count: int) -> Tensor:
    """Round (outputs, D) `weights` to integer multiples of their row's maximum magnitude divided by `level_count`.

    `gram` is XᵀX of the layer's (N, D) inputs. Columns are rounded in order, and later columns compensate for
    each rounding error. The largest weight of a row is unchanged, so that a quantizer derives the same scale.
    """
    max_magnitudes, max_indices = weights.abs().max(dim=1)
    scales, max_weights = max_magnitudes.clamp(min=1e-20) / level_count, weights.gather(1, max_indices[:, None])[:, 0]
    damped = gram + (DAMPING * gram.diagonal().mean() + 1e-20) * torch.eye(len(gram))
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)
    columns = weights.T.contiguous().clone()
    for start in range(0, len(columns), BLOCK_SIZE):
        stop = min(start + BLOCK_SIZE, len(columns))
        errors = torch.empty_like(columns[start:stop])
        for j in range(start, stop):
            nearest = (columns[j] / scales).round().clamp(-level_count, level_count) * scales
            rounded = max_weights.where(max_indices == j, nearest)
            errors[j - start] = (columns[j] - rounded) / factor[j, j]
            columns[j:stop].addr_(factor[j, j:stop], errors[j - start], alpha=-1)
        columns[stop:].addmm_(factor[start:stop, stop:].T, errors, alpha=-1)
    return columns.T
