"""Linear models on fixed features, solved by L-BFGS: logistic regression for a classifier's initial head, and SVMs."""

import math
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sppcls.data.packed import explain_cache_errors
from sppcls.errors import UserError
from sppcls.runtime import resources

if TYPE_CHECKING:
    from sppcls.tasks.classification.task import ClassificationTask

MAX_EXACT_ROWS = 3_500  # a larger matrix gets a truncated decomposition, from a subsample of this size
TRUNCATED_RANK = 256
ROW_CHUNK_SIZE = 2_048
MAX_MEMORY_FRACTION = 0.1  # of the memory limit; a larger matrix is memory-mapped
PENALTY, ITERATIONS = 0.03, 60  # of the logistic regression, for features of unit length


def allocate_matrix(rows: int, columns: int, directory: Path | None) -> Tensor:
    """Return an uninitialized float32 matrix (`rows`, `columns`). A large one maps a temporary file in `directory`."""
    byte_count, directory = 4 * rows * columns, directory or Path(gettempdir())
    if byte_count <= MAX_MEMORY_FRACTION * resources.get_memory_limit():
        return torch.empty(rows, columns)
    if byte_count > shutil.disk_usage(directory).free:
        raise UserError(f"The features need {byte_count / 1e9:.1f} GB in {directory}. Set cache_dir to a larger disk.")
    with explain_cache_errors(Path(directory)), TemporaryFile(dir=directory) as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=(rows, columns)))


class PrincipalBasis:
    """`features` (N, D) plus a constant bias feature, in principal-axis `coordinates`, for a diagonal preconditioner.

    `variances` are the columns' sums of squares. Large coordinates are memory-mapped in `directory`.
    """

    def __init__(self, features: Tensor, directory: Path | None = None) -> None:
        self.weights: Callable[[Tensor], Tensor]  # maps a solution in `coordinates` to (D + 1, classes) weights
        sample = _append_bias_feature(features[:: math.ceil(len(features) / MAX_EXACT_ROWS)])
        if len(sample) == len(features):
            self._find_all_axes(sample)
            return
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            axes = torch.svd_lowrank(sample.cpu(), min(TRUNCATED_RANK, *sample.shape))[2].to(sample.device)
        rank, shape = axes.shape[1], (len(features), sum(axes.shape))
        # The projections on the leading axes, followed by each feature's residual.
        self.coordinates = allocate_matrix(*shape, directory) if features.is_cpu else features.new_empty(shape)
        for rows, out in zip(features.split(ROW_CHUNK_SIZE), self.coordinates.split(ROW_CHUNK_SIZE), strict=True):
            x = _append_bias_feature(rows)
            out[:, :rank] = leading = x @ axes
            out[:, rank:] = x.addmm_(leading, axes.T, alpha=-1)
        self.variances = torch.linalg.vector_norm(self.coordinates, dim=0).square()
        self.weights = lambda solution: solution[rank:] + axes @ (solution[:rank] - axes.T @ solution[rank:])

    def _find_all_axes(self, x: Tensor) -> None:
        is_wide = x.shape[1] > len(x)
        values, vectors = torch.linalg.eigh((x @ x.T if is_wide else x.T @ x).double())
        is_nonzero = values > 1e-8 * values[-1]
        self.variances, vectors = values[is_nonzero].float(), vectors[:, is_nonzero].float()
        self.coordinates = vectors * self.variances.sqrt() if is_wide else x @ vectors
        self.weights = lambda w: x.T @ (vectors / self.variances.sqrt() @ w) if is_wide else vectors @ w


def _append_bias_feature(features: Tensor) -> Tensor:
    return F.pad(features, (0, 1), value=1.0)


def minimize(
    loss: Callable[[Tensor], tuple[Tensor, Tensor]],
    features: Tensor,
    curvature: Tensor,
    initial_weights: Tensor,
    max_iterations: int,
) -> Tensor:
    """Return the weights w (D, classes) that minimize ½‖w‖² + loss(`features` @ w), for `features` (N, D).

    `loss` returns its value and gradient. `curvature` (D,) approximates the diagonal of its Hessian in w. L-BFGS runs
    for up to `max_iterations` from `initial_weights`.
    """
    scale = (1 + curvature).rsqrt()[:, None]
    variable = initial_weights / scale
    optimizer = torch.optim.LBFGS([variable], max_iter=max_iterations, history_size=10, line_search_fn="strong_wolfe")

    def compute_objective() -> Tensor:
        weights = variable * scale
        value, gradient = loss(features @ weights)
        variable.grad = scale * (weights + features.T @ gradient)
        return weights.square().sum(dtype=torch.float64) / 2 + value

    optimizer.step(compute_objective)
    return variable * scale


def fit_logistic(
    features: Tensor,
    variances: Tensor,
    targets: np.ndarray,
    task: "ClassificationTask",
    offsets: Tensor | float = 0.0,
    penalty: float = PENALTY,
) -> Tensor:
    """Return the (D, classes) weights of a class-balanced logistic regression of `task` on `targets`.

    `features` and `variances` are those of a `PrincipalBasis`. `offsets` is added to the logits, and `penalty` is
    the L2 weight.
    """
    labels = torch.from_numpy(targets).to(features.device)
    class_weights = torch.from_numpy(task.compute_class_weights(targets)).to(features.device)

    @torch.enable_grad()
    def compute_loss(logits: Tensor) -> tuple[Tensor, Tensor]:
        value = task.compute_loss(logits.requires_grad_() + offsets, labels, class_weights, 0.0) / penalty
        return value.detach(), torch.autograd.grad(value, logits)[0]

    curvature = 0.2 * variances / len(task.classes) / penalty
    initial_weights = features.new_zeros(features.shape[1], len(task.classes))
    return minimize(compute_loss, features, curvature, initial_weights, ITERATIONS)
