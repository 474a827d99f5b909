"""Cross-fitting: estimating a selected model's score without scoring any image that took part in its selection."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sppcls.data import splitting
from sppcls.data.split import Split


def assign_folds(split: Split, classes: Sequence[str], fold_count: int) -> np.ndarray:
    """Return the (N,) fold index of each image of `split`, stratified by `classes`. A group stays in one fold."""
    return splitting.assign_folds(split.group_ids, splitting.get_strata(split.samples, classes), fold_count)


def score_halves(split: Split, classes: Sequence[str], compute_score: Callable[[np.ndarray], float]) -> list[float]:
    """Return `compute_score(indices)` for two fixed halves of `split`, or [] if a half would have no positive label."""
    fold_indices = assign_folds(split, classes, 2)
    is_labeled = np.array([any(not (a.difficult or a.crowd) for a in sample.annotations) for sample in split.samples])
    halves = [np.flatnonzero(fold_indices == fold) for fold in range(2)]
    return list(map(compute_score, halves)) if all(is_labeled[indices].any() for indices in halves) else []


def estimate_best_epoch_score(epochs: Sequence[dict[str, Any]]) -> float | None:
    """Return the cross-fitted score of the best of `epochs`, or None if the last has no `cross_fitting` entry.

    Each half selects an epoch, and the other half scores it. A half's metric differs systematically from the whole
    split's (AP rises as images get fewer, and a rare class may be absent), so the estimate is the whole split's
    metric minus the selecting half's advantage. For a mean over two equal halves, that is the other half's metric.
    """
    if not epochs or "cross_fitting" not in epochs[-1]:
        return None
    entries = [record["cross_fitting"] for record in reversed(epochs) if "cross_fitting" in record]
    whole, halves = (np.array([entry[key] for entry in entries]) for key in ("whole", "halves"))
    sign = -1 if entries[0].get("minimize") else 1
    selected = (sign * halves).argmax(axis=0)  # the latest of equal epochs, as for best.ckpt
    advantages = (halves[selected, [0, 1]] - halves[selected, [1, 0]]) / 2
    return max(0.0, float(np.mean(whole[selected] - advantages)))
