"""Single-label classification. Targets are (N,) class indices."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from sppcls.data.split import Split
from sppcls.errors import UserError
from sppcls.tasks.base import Metric, Metrics
from sppcls.tasks.classification.reliability import Z_95, compute_mcnemar_p_value
from sppcls.tasks.classification.task import (
    MIN_PROBABILITY,
    CalibrationInputs,
    ClassificationTask,
    PredictionResults,
    TopKPredictions,
    compute_class_metrics,
    compute_macro_f1,
)

MAX_TOP_K = 32  # for calibration, the other classes are assumed to share the remaining probability equally


class SingleLabelTask(ClassificationTask):
    annotation_kind = "single_label"
    description = "single-label classification"
    metrics: ClassVar = {
        "top1": Metric("top-1 accuracy"),
        "top5": Metric("top-5 accuracy"),
        "mean_per_class": Metric("balanced accuracy"),
    }
    headlines = ("top1", "top5", "mean_per_class")
    monitor = "mean_per_class"
    class_metric_name = "recall"

    def get_targets(self, split: Split) -> np.ndarray:
        for index, sample in enumerate(split.samples):
            if len(sample.annotations) != 1:
                count = len(sample.annotations)
                raise UserError(
                    f"A single-label model needs one label per image, but {split.get_path(index)} has {count}."
                )
        return np.array([self.class_to_index[sample.annotations[0].label] for sample in split.samples], np.int64)

    def to_signed_multi_hot(self, targets: np.ndarray) -> np.ndarray:
        return np.where(targets[:, None] == np.arange(len(self.classes)), np.int8(1), np.int8(-1))

    def _count_labels(self, targets: np.ndarray) -> np.ndarray:
        return np.bincount(targets, minlength=len(self.classes))

    def compute_sample_weights(self, targets: np.ndarray) -> np.ndarray:
        return self.compute_class_weights(targets)[targets, None]

    def subsample_problem(self, targets: np.ndarray, size: int) -> tuple[np.ndarray, Self, np.ndarray]:
        """Subsample the classes, each of which keeps all its images."""
        step = max(1, min(math.isqrt(len(targets) * len(self.classes) // size), len(self.classes) // 100))
        rows = np.flatnonzero(targets % step == 0)
        return rows, replace(self, classes=self.classes[::step]), targets[rows] // step

    def compute_loss(self, logits: Tensor, targets: Tensor, class_weights: Tensor, smoothing: float) -> Tensor:
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        return (losses * class_weights[targets]).sum()

    def compute_validation_loss(self, predictions: TopKPredictions, targets: np.ndarray) -> float:
        scores, is_target = predictions.scores.astype(np.float64), predictions.classes == targets[:, None]
        unranked_score = (1 - scores.sum(axis=1)) / max(1, len(self.classes) - scores.shape[1])
        target_scores = np.where(is_target.any(axis=1), (scores * is_target).sum(axis=1), unranked_score)
        return float(-np.log(target_scores.clip(min=MIN_PROBABILITY)).mean())

    def to_probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1)

    @property
    def top_k(self) -> int:
        return min(MAX_TOP_K, len(self.classes))

    def compute_metrics(self, predictions: TopKPredictions, targets: np.ndarray) -> Metrics:
        """Classes without images are excluded from the means."""
        predicted, correct, _ = self.compare_to_targets(predictions, targets)
        counts = np.stack([self._count_labels(labels) for labels in (targets[correct], predicted, targets)])
        true_positives, _, support = counts
        return {
            "top1": float(correct.mean()),
            "top5": float((predictions.classes[:, :5] == targets[:, None]).any(axis=1).mean()),
            "mean_per_class": float((true_positives[support > 0] / support[support > 0]).mean()),
            "f1": compute_macro_f1(counts),
            "images": len(targets),
            "per_class": dict(zip(self.classes, map(compute_class_metrics, *counts.tolist()), strict=True)),
        }

    def get_class_scores(self, metrics: Metrics) -> dict[str, float]:
        return {name: row["recall"] for name, row in metrics["per_class"].items() if row["images"]}

    def compare_to_targets(self, predictions: TopKPredictions, targets: np.ndarray) -> PredictionResults:
        predicted = predictions.classes[:, 0]
        return PredictionResults(predicted, predicted == targets, predictions.scores[:, 0])

    def get_calibration_inputs(self, predictions: TopKPredictions, targets: np.ndarray) -> CalibrationInputs:
        correct = predictions.classes[:, :1] == targets[:, None]
        return CalibrationInputs(predictions.scores[:, :1].astype(np.float64), correct, np.ones_like(correct))

    def apply_temperature(self, predictions: TopKPredictions, temperature: float) -> TopKPredictions:
        scores, unranked_count = predictions.scores.astype(np.float64), len(self.classes) - predictions.scores.shape[1]
        unranked_score = ((1 - scores.sum(axis=1, keepdims=True)) / max(1, unranked_count)).clip(0, scores[:, -1:])
        powers, unranked_power = ((x / scores[:, :1]) ** (1 / temperature) for x in (scores, unranked_score))
        normalizer = powers.sum(axis=1, keepdims=True) + unranked_count * unranked_power
        return predictions._replace(scores=powers / normalizer)

    def compute_evidence(self, logits: Tensor, label: int) -> Tensor:
        return logits[:, label] - logits.mean(dim=1)

    def score_label_errors(self, scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Uses self-confidence. The margin to the top class would rank hard images above mislabeled ones."""
        return 1 - scores[np.arange(len(targets)), targets], scores.argmax(axis=1)

    def compute_view_metrics(self, predictions_by_view: Mapping[str, TopKPredictions], targets: np.ndarray) -> Metrics:
        counts, metrics = self._count_labels(targets), super().compute_view_metrics(predictions_by_view, targets)
        metrics["majority_baseline"] = {
            "class": self.classes[int(counts.argmax())],
            "top1": float(counts.max() / len(targets)),
            "mean_per_class": 1 / int(np.count_nonzero(counts)),
        }
        if "full" in predictions_by_view and "center" in predictions_by_view:
            compared = predictions_by_view["full"], predictions_by_view["center"]
            correct = (self.compare_to_targets(predictions, targets).correct for predictions in compared)
            metrics["full_minus_center"] = compute_paired_difference(*correct)
        return metrics

    def count_confusions(self, predictions: TopKPredictions, targets: np.ndarray) -> Counter[tuple[int, int]]:
        return Counter(zip(targets.tolist(), predictions.classes[:, 0].tolist(), strict=True))


def compute_paired_difference(first: np.ndarray, second: np.ndarray) -> Metrics:
    """Return the accuracy of `first` minus that of `second`, both (N,) bool, with a 95% interval and an exact p-value.

    This is Agresti and Min's interval: Wald's, after adding half an image to each of the four outcomes.
    """
    gained, lost = int((first & ~second).sum()), int((second & ~first).sum())
    adjusted_count = len(first) + 2
    midpoint = (gained - lost) / adjusted_count
    margin = Z_95 * math.sqrt(gained + lost + 1 - (gained - lost) ** 2 / adjusted_count) / adjusted_count
    return {
        "top1": (gained - lost) / len(first),
        "interval_95": [max(-1.0, midpoint - margin), min(1.0, midpoint + margin)],
        "gained": gained,
        "lost": lost,
        "p_value": compute_mcnemar_p_value(gained, lost),
    }
