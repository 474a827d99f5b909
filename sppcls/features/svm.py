"""One-vs-rest linear SVMs, all classes at once.

Each minimizes liblinear's default objective, ½‖w‖² + C·Σ weight·max(0, 1 − y·w·x)², with a constant
feature as the bias. Solving them together makes the work a few large matrix products, which suits
thousands of dense features and a hundred classes far better than liblinear's coordinate descent.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from sppcls.features.linear_solver import PrincipalBasis, minimize

if TYPE_CHECKING:
    from sppcls.tasks.classification.task import ClassificationTask

FOLD_ITERATIONS, FINAL_ITERATIONS = 40, 200
CLASS_CHUNK_SIZE = 256  # L-BFGS keeps twenty copies of their weights
TUNING_SIZE = 1_000_000  # images × classes in the subproblem on which C is selected
MAX_TUNING_IMAGES = 10_000  # limited because each fold copies its features


class LinearModel(NamedTuple):
    weight: Tensor  # (classes, D)
    bias: Tensor  # (classes,)
    c: float
    temperature: float  # margins / temperature are calibrated logits
    thresholds: tuple[float, ...]  # per-class decision thresholds on the calibrated scores, if the task has any


def fit_svms(
    features: Tensor,
    targets: np.ndarray,
    task: "ClassificationTask",
    candidates: Sequence[float],
    folds: np.ndarray,
    directory: Path | None = None,
) -> LinearModel:
    """Select C among `candidates` by cross-validation over `folds` (N,), then fit all `features` (N, D) to `targets`.

    `task` defines the signs, weights and metric. Matrices that exceed the memory budget are memory-mapped in
    `directory`.
    """
    basis, class_count = PrincipalBasis(features, directory), len(task.classes)
    rows, tuning_task, tuning_targets = task.subsample_problem(targets, TUNING_SIZE)
    selected = np.sort(np.random.default_rng(0).permutation(len(rows))[:MAX_TUNING_IMAGES])
    rows, tuning_targets = rows[selected], tuning_targets[selected]
    tuning_basis = basis if len(rows) == len(targets) else PrincipalBasis(features[rows], directory)
    c, temperature, thresholds = _cross_validate(tuning_basis, tuning_targets, tuning_task, candidates, folds[rows])
    signs, weights = _get_signs_and_weights(task, targets, features.device)
    solutions = []
    for offset in tqdm(range(0, class_count, CLASS_CHUNK_SIZE), "SVMs", leave=False, disable=None):
        labels, costs = (matrix[:, offset : offset + CLASS_CHUNK_SIZE].float() for matrix in (signs, weights))
        initial = features.new_zeros(basis.coordinates.shape[1], labels.shape[1])
        solved = solve_svms(basis.coordinates, basis.variances, labels, costs, c, initial, FINAL_ITERATIONS)
        solutions.append(basis.weights(solved).T)
    solution = torch.cat(solutions)
    return LinearModel(solution[:, :-1], solution[:, -1], c, temperature, thresholds)


def _get_signs_and_weights(
    task: "ClassificationTask", targets: np.ndarray, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the one-vs-rest signs and the sample weights, both (N, classes)."""
    signs = torch.from_numpy(task.to_signed_multi_hot(targets)).to(device)
    return signs, torch.from_numpy(task.compute_sample_weights(targets)).to(device).expand_as(signs)


def _cross_validate(
    basis: PrincipalBasis,
    targets: np.ndarray,
    task: "ClassificationTask",
    candidates: Sequence[float],
    folds: np.ndarray,
) -> tuple[float, float, tuple[float, ...]]:
    """Return the cross-validated C, temperature and thresholds. The log-loss breaks ties in the monitored metric."""
    rows, candidates = basis.coordinates, sorted(candidates)
    signs, weights = (matrix.float() for matrix in _get_signs_and_weights(task, targets, rows.device))
    margins = rows.new_empty(len(candidates), *signs.shape)
    for fold in tqdm(np.unique(folds), "Choosing C", leave=False, disable=None):
        held_out = torch.from_numpy(folds == fold)
        train_signs, train_weights = signs[~held_out], weights[~held_out]
        solution, train_rows = rows.new_zeros(rows.shape[1], signs.shape[1]), rows[~held_out]
        for i, c in enumerate(candidates):  # warm-started from the previous C
            solution = solve_svms(train_rows, basis.variances, train_signs, train_weights, c, solution, FOLD_ITERATIONS)
            margins[i, held_out] = rows[held_out] @ solution
    results = []
    for c, logits in zip(candidates, margins, strict=True):
        predictions = task.rank_logits(logits)
        temperature, loss = task.fit_temperature(predictions, targets)
        score = task.compute_metrics(predictions, targets)[task.monitor]
        results.append(((score, -loss), c, temperature, predictions))
    _, c, temperature, predictions = max(results, key=lambda entry: entry[0])
    return c, temperature, task.tune_thresholds(task.apply_temperature(predictions, temperature), targets).thresholds


def solve_svms(
    rows: Tensor, variances: Tensor, signs: Tensor, weights: Tensor, c: float, initial: Tensor, iterations: int
) -> Tensor:
    """Return the (D, classes) SVM weights for `rows` (N, D) at cost `c`, in `iterations` from `initial`.

    `variances` (D,) are the columns' sums of squares. `signs` and the sample `weights` are (N, classes).
    """

    def compute_loss(margins: Tensor) -> tuple[Tensor, Tensor]:
        slack = (1 - signs * margins).clamp(min=0)
        return c * (weights * slack.square()).sum(dtype=torch.float64), -2 * c * weights * signs * slack

    curvature = 2 * c * 0.1 * variances  # assumes that a tenth of the images violate the margin
    return minimize(compute_loss, rows, curvature, initial, iterations)
