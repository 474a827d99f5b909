"""Confidence intervals, significance tests, calibration error and selective prediction."""

import math

import numpy as np

from sppcls.tasks.base import Metrics

Z_95 = 1.96
SIGNIFICANCE_LEVEL = 0.05
CALIBRATION_BINS = 15
COVERAGES = (1.0, 0.9, 0.8, 0.5)
DIGITS = 4  # further digits of a score depend on how the images are batched


def compute_wilson_interval(successes: int, count: int) -> list[float]:
    """Return the 95% Wilson interval of the proportion `successes` / `count`."""
    center = (successes + Z_95**2 / 2) / (count + Z_95**2)
    margin = Z_95 * math.sqrt(successes * (count - successes) / count + Z_95**2 / 4) / (count + Z_95**2)
    return [max(0.0, center - margin), min(1.0, center + margin)]


def compute_balanced_accuracy_interval(recalls: np.ndarray, image_counts: np.ndarray) -> list[float]:
    """Return a 95% interval for the mean of `recalls` (K,), measured on `image_counts` (K,) images per class.

    This is Wald's interval after sharing two successes and two failures among the classes, with Bessel's correction.
    """
    class_count = len(recalls)
    adjusted_counts = image_counts + 4 / class_count
    adjusted_recalls = (recalls * image_counts + 2 / class_count) / adjusted_counts
    variances = adjusted_recalls * (1 - adjusted_recalls) / np.maximum(adjusted_counts - 1, 1)
    margin = Z_95 * math.sqrt(variances.sum()) / class_count
    center = float(adjusted_recalls.mean())
    return [max(0.0, center - margin), min(1.0, center + margin)]


def compute_mcnemar_p_value(gained: int, lost: int) -> float:
    """Return the two-sided p-value of McNemar's exact test for the counts of discordant pairs, `gained` and `lost`."""
    from scipy.special import bdtr  # a slow import, which prediction does not need

    return 1.0 if gained == lost else min(1.0, 2 * float(bdtr(min(gained, lost), gained + lost, 0.5)))


def compute_calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """Return the expected calibration error (ECE) of `confidence` (N,) against `correct` (N,), in equal-width bins."""
    bins = (confidence * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)
    return round(float(np.abs(np.bincount(bins, confidence - correct)).sum() / max(1, len(correct))), DIGITS)


def compute_selective_accuracy(confidence: np.ndarray, correct: np.ndarray) -> list[Metrics]:
    """Return the coverage (`share`), threshold and accuracy at each of COVERAGES. `confidence`, `correct`: (N,)."""
    rows = []
    for coverage in COVERAGES:
        threshold = np.quantile(confidence, 1 - coverage, method="lower")
        selected = confidence >= threshold
        min_score, accuracy = math.floor(float(threshold) * 10**DIGITS) / 10**DIGITS, float(correct[selected].mean())
        rows.append({"share": float(selected.mean()), "min_score": min_score, "accuracy": accuracy})
    return rows
