"""Detection of label errors and outliers from a data set's features."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from sppcls.features.linear_solver import ROW_CHUNK_SIZE, PrincipalBasis, fit_logistic
from sppcls.tasks.classification.task import ClassificationTask

MAX_TRAIN_IMAGES = 20_000  # per fold
PENALTY = 0.1  # about three times a head's, so that a fit does not memorize label errors
MIN_SCORE_RATIO = 0.15  # of the given label to the suggested one; below it, the second round excludes the image
NEIGHBOR_COUNT, MAX_REFERENCE_IMAGES = 5, 5_000  # of the k-nearest-neighbor distance


def compute_out_of_fold_scores(
    features: Tensor, targets: np.ndarray, task: ClassificationTask, folds: np.ndarray, directory: Path | None = None
) -> np.ndarray:
    """Return scores (N, classes) from logistic regressions of `task` on the `targets` of the other `folds` (N,).

    `features` (N, D) have unit length. Large matrices are memory-mapped in `directory`.
    """
    basis, is_clean = PrincipalBasis(features, directory), np.ones(len(targets), bool)
    coordinates, scores = basis.coordinates, np.zeros((len(targets), len(task.classes)), np.float32)
    for _ in range(2):
        for fold in tqdm(np.unique(folds), "Checking labels", leave=False, disable=None):
            rows = np.random.default_rng(0).permutation(np.flatnonzero((folds != fold) & is_clean))
            if len(rows := rows[:MAX_TRAIN_IMAGES]):
                weights = fit_logistic(coordinates[rows], basis.variances, targets[rows], task, penalty=PENALTY)
                scores[folds == fold] = task.to_probabilities(coordinates @ weights).cpu().numpy()[folds == fold]
        error_scores, suggested = task.score_label_errors(scores, targets)
        is_clean = 1 - error_scores >= MIN_SCORE_RATIO * (1 - task.score_label_errors(scores, suggested)[0])
    return scores


def find_outliers(features: Tensor, group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and k-NN cosine distances of `features` (N, D) beyond Tukey's fence, farthest first.

    Neighbors with equal `group_ids` (N,) are excluded, so that duplicates of an outlier do not hide it.
    """
    reference_rows = np.random.default_rng(0).permutation(len(features))[:MAX_REFERENCE_IMAGES]
    reference, parts = features[reference_rows], []
    for start in range(0, len(features), ROW_CHUNK_SIZE):
        same_group = torch.from_numpy(group_ids[start : start + ROW_CHUNK_SIZE, None] == group_ids[reference_rows])
        cosines = (features[start : start + ROW_CHUNK_SIZE] @ reference.T).cpu().masked_fill_(same_group, -1)
        parts.append(1 - cosines.topk(min(NEIGHBOR_COUNT, len(reference_rows))).values.mean(dim=1))
    distances = torch.cat(parts).numpy()
    low, high = np.quantile(distances, [0.25, 0.75])
    outliers = np.flatnonzero(distances > high + 1.5 * (high - low))
    outliers = outliers[np.argsort(-distances[outliers], kind="stable")]
    return outliers, distances[outliers]
