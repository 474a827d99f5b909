"""Multi-label classification. Targets are (N, classes) signs: +1 present, −1 absent, 0 ignored."""

import operator
from dataclasses import replace
from itertools import compress
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sppcls.data.split import Split
from sppcls.tasks.base import Metric, Metrics, Prediction, compute_eleven_point_ap, find_best_threshold
from sppcls.tasks.classification.task import (
    MIN_PROBABILITY,
    CalibrationInputs,
    ClassificationTask,
    PredictionResults,
    TopKPredictions,
    compute_class_metrics,
    compute_macro_f1,
)

MIN_POSITIVES = 5  # a class with fewer takes the threshold that is optimal over all classes


class MultiLabelTask(ClassificationTask):
    annotation_kind = "multi_label"
    description = "multi-label classification"
    metrics: ClassVar = {"map": Metric("mAP"), "f1": Metric("macro F1")}
    headlines = ("map", "f1")
    monitor = "map"

    def get_targets(self, split: Split) -> np.ndarray:
        signs = np.full((len(split), len(self.classes)), -1, np.int8)
        for row, sample in zip(signs, split.samples, strict=True):
            for annotation in sample.annotations:
                row[self.class_to_index[annotation.label]] = not annotation.difficult
        return signs

    def to_signed_multi_hot(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def compute_loss(self, logits: Tensor, targets: Tensor, class_weights: Tensor, smoothing: float) -> Tensor:
        soft_targets = (targets > 0) * (1 - smoothing) + smoothing / max(2, len(self.classes))
        return F.binary_cross_entropy_with_logits(
            logits, soft_targets, (targets != 0).float(), reduction="sum", pos_weight=class_weights
        )

    def compute_validation_loss(self, predictions: TopKPredictions, targets: np.ndarray) -> float:
        scores = _get_dense_scores(predictions).astype(np.float64)
        target_scores = np.where(targets > 0, scores, 1 - scores)[targets != 0]
        return float(-np.log(target_scores.clip(min=MIN_PROBABILITY)).sum() / len(targets))

    def to_probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    @property
    def top_k(self) -> int:
        return len(self.classes)

    def compute_metrics(self, predictions: TopKPredictions, targets: np.ndarray) -> Metrics:
        """Classes without positive images are excluded from the means."""
        ap_by_class = {}
        for name, scores, signs in zip(self.classes, _get_dense_scores(predictions).T, targets.T, strict=True):
            sorted_signs = signs[np.argsort(-scores, kind="stable")]
            if positive_count := int((signs > 0).sum()):
                ap_by_class[name] = compute_eleven_point_ap(sorted_signs[sorted_signs != 0] > 0, positive_count)
        counts = _count_outcomes(self.compare_to_targets(predictions, targets).predicted > 0, targets)
        return {
            "map": float(np.mean(list(ap_by_class.values()) or 0)),
            "f1": compute_macro_f1(counts),
            "ap": ap_by_class,
            "images": len(targets),
            "per_class": dict(zip(self.classes, map(compute_class_metrics, *counts.tolist()), strict=True)),
        }

    def compare_to_targets(self, predictions: TopKPredictions, targets: np.ndarray) -> PredictionResults:
        """The confidence is that of an image's most confident wrong decision, or 0 if it has none."""
        scores = _get_dense_scores(predictions)
        predicted = np.where(scores >= self.effective_thresholds, 1, -1)
        incorrect = predicted * targets < 0
        confidence = (np.where(predicted > 0, scores, 1 - scores) * incorrect).max(axis=1)
        return PredictionResults(predicted, ~incorrect.any(axis=1), confidence)

    def get_calibration_inputs(self, predictions: TopKPredictions, targets: np.ndarray) -> CalibrationInputs:
        """Decisions are taken at 0.5, regardless of `thresholds`."""
        scores = _get_dense_scores(predictions).astype(np.float64)
        return CalibrationInputs(np.maximum(scores, 1 - scores), (scores >= 0.5) == (targets > 0), targets != 0)

    def apply_temperature(self, predictions: TopKPredictions, temperature: float) -> TopKPredictions:
        logits = torch.from_numpy(predictions.scores).double().logit(eps=1e-12)
        return predictions._replace(scores=(logits / temperature).sigmoid().numpy())

    def compute_evidence(self, logits: Tensor, label: int) -> Tensor:
        return logits[:, label]

    def score_label_errors(self, scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An image's score is that of its least probable label."""
        error_scores = np.where(targets > 0, 1 - scores, scores) * (targets != 0)
        return error_scores.max(axis=1), np.where(error_scores > 0.5, -targets, targets)

    def compute_initial_bias(self, targets: np.ndarray) -> Tensor:
        """Return each class's prior log-odds, so that the first steps need not learn that most labels are absent."""
        return torch.from_numpy(np.log(((targets > 0).sum(axis=0) + 1) / ((targets < 0).sum(axis=0) + 1)))

    def tune_thresholds(self, predictions: TopKPredictions, targets: np.ndarray) -> Self:
        return replace(self, thresholds=_fit_thresholds(_get_dense_scores(predictions), targets))

    def cross_validate_thresholds(
        self, predictions: TopKPredictions, targets: np.ndarray, fold_indices: np.ndarray
    ) -> Metrics:
        scores = _get_dense_scores(predictions)
        predicted = np.zeros(scores.shape, bool)
        for held_out in (fold_indices == fold for fold in np.unique(fold_indices)):
            predicted[held_out] = scores[held_out] >= _fit_thresholds(scores[~held_out], targets[~held_out])
        return {"f1": compute_macro_f1(_count_outcomes(predicted, targets))}

    def build_predictions(self, scores: Tensor, top_k: int) -> list[Prediction]:
        records, thresholds = super().build_predictions(scores, top_k), self.effective_thresholds
        for record, row in zip(records, scores.tolist(), strict=True):
            record["scores"] = dict(zip(self.classes, row, strict=True))
            labels = compress(self.classes, map(operator.ge, row, thresholds))
            record["labels"] = sorted(labels, key=record["scores"].get, reverse=True)
        return records

    @property
    def csv_columns(self) -> list[str]:
        return [*super().csv_columns, "labels", *(f"score: {name}" for name in self.classes)]

    def to_csv_rows(self, prediction: Prediction) -> list[list[Any]]:
        (row,) = super().to_csv_rows(prediction)
        return [[*row, "; ".join(prediction["labels"]), *prediction["scores"].values()]]

    def format_prediction(self, prediction: Prediction) -> str:
        return ", ".join(f"{name} ({prediction['scores'][name]:.1%})" for name in prediction["labels"]) or "nothing"


def _fit_thresholds(scores: np.ndarray, targets: np.ndarray) -> tuple[float, ...]:
    def find_threshold(scores: np.ndarray, signs: np.ndarray) -> float:
        return find_best_threshold(scores[signs != 0], signs[signs != 0] > 0, int((signs > 0).sum()))

    shared, columns = find_threshold(scores.ravel(), targets.ravel()), zip(scores.T, targets.T, strict=True)
    return tuple(find_threshold(x, signs) if (signs > 0).sum() >= MIN_POSITIVES else shared for x, signs in columns)


def _get_dense_scores(predictions: TopKPredictions) -> np.ndarray:
    return np.take_along_axis(predictions.scores, predictions.classes.argsort(), axis=1)


def _count_outcomes(predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return (3, classes): the true positives, predicted count and support, for boolean `predicted` (N, classes)."""
    return np.stack([predicted & (targets > 0), predicted & (targets != 0), targets > 0]).sum(axis=1)
