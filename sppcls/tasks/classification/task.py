"""The base of the single-label and multi-label classification tasks."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sppcls.data.split import Split
from sppcls.inference.top_k import TopKPredictions
from sppcls.tasks.base import Metrics, Prediction, Task
from sppcls.tasks.classification import reliability

MAX_CLASS_RATIO = 50  # the maximum ratio of a class's weight to the largest class's
MIN_PROBABILITY = 1e-12  # keeps a log-loss finite
TEMPERATURE_RANGE = (0.005, 20.0)  # the search interval
MAX_CALIBRATION_SCORES = 500_000  # more are subsampled


class CalibrationInputs(NamedTuple):
    """The c decisions on each image: one for a single-label task, and one per class for a multi-label task."""

    confidence: np.ndarray  # (N, c)
    correct: np.ndarray  # (N, c) bool
    is_labeled: np.ndarray  # (N, c) bool: whether the decision has a ground truth


class PredictionResults(NamedTuple):
    """Each image's prediction, compared with its target."""

    predicted: np.ndarray  # (N, ...) in the form of the task's targets
    correct: np.ndarray  # (N,) bool
    confidence: np.ndarray  # (N,) in `predicted`


@dataclass(frozen=True)
class ClassificationTask(Task):
    thresholds: tuple[float, ...] = ()  # per-class decision thresholds, if the task has any

    parts: ClassVar = {
        "network": "sppcls.models.sppnet:SPPNet",
        "predictor": "sppcls.tasks.classification.predictor:ClassifierPredictor",
        "exporter": "sppcls.tasks.classification.exporter:ClassifierExporter",
    }
    headlines: ClassVar[tuple[str, ...]]  # the keys of a view's main metrics

    @property
    def effective_thresholds(self) -> tuple[float, ...]:
        return self.thresholds or (0.5,) * len(self.classes)

    @abstractmethod
    def get_targets(self, split: Split) -> np.ndarray: ...

    @abstractmethod
    def to_signed_multi_hot(self, targets: np.ndarray) -> np.ndarray:
        """Return `targets` as (N, classes) signs: +1 present, −1 absent, 0 ignored."""

    @abstractmethod
    def compute_loss(self, logits: Tensor, targets: Tensor, class_weights: Tensor, smoothing: float) -> Tensor:
        """Return the summed loss of `logits` (N, classes) and `targets`, with `class_weights` and label `smoothing`."""

    @abstractmethod
    def compute_validation_loss(self, predictions: TopKPredictions, targets: np.ndarray) -> float:
        """Return the mean log-loss per image of `predictions` against `targets`, without weights or smoothing."""

    @abstractmethod
    def to_probabilities(self, logits: Tensor) -> Tensor: ...

    @property
    @abstractmethod
    def top_k(self) -> int:
        """The number of classes per image that the metrics need."""

    @abstractmethod
    def compute_metrics(self, predictions: TopKPredictions, targets: np.ndarray) -> Metrics:
        """Return one view's entry in metrics.json for `predictions` and `targets`. It includes the `headlines`."""

    @abstractmethod
    def compare_to_targets(self, predictions: TopKPredictions, targets: np.ndarray) -> PredictionResults: ...

    @abstractmethod
    def get_calibration_inputs(self, predictions: TopKPredictions, targets: np.ndarray) -> CalibrationInputs: ...

    @abstractmethod
    def apply_temperature(self, predictions: TopKPredictions, temperature: float) -> TopKPredictions:
        """Return `predictions` with the scores of their logits divided by `temperature`."""

    @abstractmethod
    def compute_evidence(self, logits: Tensor, label: int) -> Tensor:
        """Return the evidence (N,) in `logits` (N, classes) for the class index `label`, for heat maps."""

    @abstractmethod
    def score_label_errors(self, scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return label-error scores (N,) in [0, 1] for `targets`, and suggested targets, from `scores` (N, classes)."""

    def fit_temperature(self, predictions: TopKPredictions, targets: np.ndarray) -> tuple[float, float]:
        """Return (temperature, loss), minimizing the binary log-loss between the confidence of `predictions` and their
        correctness against `targets`.
        """
        from scipy.optimize import minimize_scalar  # a slow import, which prediction does not need

        rows = slice(None, None, 1 + predictions.scores.size // MAX_CALIBRATION_SCORES)
        predictions, targets = predictions.select_rows(rows), targets[rows]

        def compute_log_loss(log_temperature: float) -> float:
            scaled = self.apply_temperature(predictions, math.exp(log_temperature))
            confidence, correct, is_labeled = self.get_calibration_inputs(scaled, targets)
            smoothing = 1 / (is_labeled.sum() + 2)  # as in Platt scaling, which limits the confidence on a small sample
            soft_targets = np.where(correct[is_labeled], 1 - smoothing, smoothing)
            confidence = confidence[is_labeled].clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
            return -float(np.mean(soft_targets * np.log(confidence) + (1 - soft_targets) * np.log1p(-confidence)))

        grid = np.log(np.geomspace(*TEMPERATURE_RANGE, num=13))  # brackets the minimum: the loss is flat at both ends
        grid_index = int(np.argmin([compute_log_loss(point) for point in grid]))
        bounds = grid[[max(0, grid_index - 1), min(12, grid_index + 1)]]
        best = minimize_scalar(compute_log_loss, bounds=bounds, options={"xatol": 0.01})
        return math.exp(best.x), float(best.fun)

    def compute_calibration_metrics(self, predictions: TopKPredictions, targets: np.ndarray) -> Metrics:
        """Return the accuracy with its interval, ECE, selective accuracy and OOD rate of `predictions` on `targets`."""
        confidence, correct, is_labeled = self.get_calibration_inputs(predictions, targets)
        exact_match = self.compare_to_targets(predictions, targets).correct
        return {
            "accuracy": float(exact_match.mean()),
            "interval_95": reliability.compute_wilson_interval(int(exact_match.sum()), len(targets)),
            "ece": reliability.compute_calibration_error(confidence[is_labeled], correct[is_labeled]),
            "answered": reliability.compute_selective_accuracy(confidence.min(axis=1), exact_match),
            "unfamiliar": float((predictions.ood_margin < 0).mean()),
        }

    def compute_class_weights(self, targets: np.ndarray) -> np.ndarray:
        """Return inverse-frequency weights (classes,) for `targets`, with a mean of 1 over the positive labels."""
        counts = self._count_labels(targets)
        weights = 1 / np.maximum(counts, counts.max() / MAX_CLASS_RATIO)
        return (weights / np.average(weights, weights=counts)).astype(np.float32)

    def _count_labels(self, targets: np.ndarray) -> np.ndarray:
        return (self.to_signed_multi_hot(targets) > 0).sum(axis=0)

    def compute_sample_weights(self, targets: np.ndarray) -> np.ndarray:
        """Return the weights of `targets` in a one-vs-rest fit, broadcastable to (N, classes)."""
        return np.abs(self.to_signed_multi_hot(targets)).astype(np.float32)

    def subsample_problem(self, targets: np.ndarray, size: int) -> tuple[np.ndarray, Self, np.ndarray]:
        """Return (row indices, task, targets) of a subproblem of `targets`, of about `size` images × classes."""
        rows = np.arange(0, len(targets), max(1, min(len(targets) * len(self.classes) // size, len(targets) // 2_000)))
        return rows, self, targets[rows]

    def compute_initial_bias(self, targets: np.ndarray) -> Tensor | None:
        """Return the initial bias (classes,) of the final layer for `targets`, or None for the default."""
        return None

    def tune_thresholds(self, predictions: TopKPredictions, targets: np.ndarray) -> Self:
        """Return the task with the decision thresholds that are optimal for `predictions` and `targets`."""
        return self

    def cross_validate_thresholds(
        self, predictions: TopKPredictions, targets: np.ndarray, fold_indices: np.ndarray
    ) -> Metrics:
        """Return the `headlines` that depend on thresholds, with each fold's thresholds tuned on the other folds.

        `fold_indices` (N,) gives the fold of each row of `predictions` and `targets`.
        """
        return {}

    def select_top_k(self, scores: Tensor, ood_margin: Tensor | None = None) -> Tensor:
        """Return (N, 3, k): the top class indices, their `scores` (N, classes) and `ood_margin` (N,). NaN ranks first.

        The result stays on the device, for `TopKPredictions.from_tensor`.
        """
        best = scores.topk(self.top_k)
        margins = torch.ones_like(best.values) if ood_margin is None else ood_margin[:, None].expand_as(best.values)
        return torch.stack([best.indices, best.values, margins], dim=1)

    def rank_logits(self, logits: Tensor) -> TopKPredictions:
        """Return the top-k predictions of `logits` (N, classes). Synchronizes with the device."""
        return TopKPredictions.from_tensor(self.select_top_k(self.to_probabilities(logits)))

    def compute_view_metrics(self, predictions_by_view: Mapping[str, TopKPredictions], targets: np.ndarray) -> Metrics:
        """Return the `views` entry of metrics.json for `predictions_by_view` and `targets`."""
        views = {
            view: self.compute_metrics(x, targets) | self.compute_calibration_metrics(x, targets)
            for view, x in predictions_by_view.items()
        }
        return {"views": views}

    def count_confusions(self, predictions: TopKPredictions, targets: np.ndarray) -> Counter[tuple[int, int]]:
        """Return image counts by (class in `targets`, class in `predictions`). Empty for a multi-label task."""
        return Counter()

    def get_class_names(self, target: np.ndarray) -> list[str]:
        """Return the names of the classes that are present in one image's `target`."""
        return [self.classes[index] for index in np.flatnonzero(self.to_signed_multi_hot(target[None])[0] > 0)]

    def build_predictions(self, scores: Tensor, top_k: int) -> list[Prediction]:
        """Return a prediction with the `top_k` classes for each row of `scores` (N, classes)."""
        best = scores.topk(min(top_k, len(self.classes)))
        top_lists = [
            [{"label": self.classes[index], "score": score} for index, score in zip(indices, values, strict=True)]
            for indices, values in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]
        return [{**top[0], "top": top} for top in top_lists]

    @property
    def csv_columns(self) -> list[str]:
        return ["label", "score", "unfamiliar"]

    def to_csv_rows(self, prediction: Prediction) -> list[list[Any]]:
        return [[prediction["label"], prediction["score"], prediction["unfamiliar"]]]

    def format_prediction(self, prediction: Prediction) -> str:
        return f"{prediction['label']} ({prediction['score']:.1%})"


def compute_class_metrics(true_positives: int, predicted_count: int, support: int) -> Metrics:
    """Return a class's precision (over `predicted_count`) and recall (over `support`). None where undefined."""
    precision = true_positives / predicted_count if predicted_count else None
    return {"precision": precision, "recall": true_positives / support if support else None, "images": support}


def compute_macro_f1(counts: np.ndarray) -> float:
    """Return the macro F1 of `counts` (3, classes): true positives, predicted count, support. Excludes zero support."""
    true_positives, predicted_count, support = counts[:, counts[2] > 0]
    return float(np.mean(2 * true_positives / (predicted_count + support))) if len(true_positives) else 0.0
