"""The task interface, and the ranking metrics that tasks share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import xxhash

from sppcls.data.split import Split

if TYPE_CHECKING:
    from sppcls.data.dataset import Dataset
    from sppcls.data.split_selection import DatasetPurpose
    from sppcls.inference.predictor import InferenceOptions, Predictor
    from sppcls.models.sppnet import SPPBase

Metrics = dict[str, Any]
Prediction = dict[str, Any]  # one image's line of predictions.jsonl


class Metric(NamedTuple):
    title: str  # in messages and reports
    higher_is_better: bool = True
    format_spec: str = ".1%"


@dataclass(frozen=True)
class Task(ABC):
    """A prediction problem. A task owns its network, targets, loss, metrics, predictions, report and exporter.

    Register a subclass in `sppcls.tasks.TASKS`. No module outside this package branches on the task.
    """

    classes: tuple[str, ...]

    annotation_kind: ClassVar[str]  # what the data must provide: "single_label", "multi_label" or "boxes"
    # "module:Class" of the "network" (an SPPBase), the "predictor" and the "exporter". They are imported when used.
    parts: ClassVar[dict[str, str]]
    training_purpose: ClassVar["DatasetPurpose"] = "train"  # for which a run loads its data set
    description: ClassVar[str]  # for the log
    metrics: ClassVar[dict[str, Metric]]  # by key in metrics.json
    monitor: ClassVar[str]  # the key of the metric that selects best.ckpt, leads the headline and defines `score`
    class_metric_name: ClassVar[str] = "AP"  # of the values of `get_class_scores`

    @classmethod
    def resolve_part(cls, name: str) -> Any:
        """Return the class that `parts` has under `name`."""
        return resolve_name(cls.parts[name])

    def build_predictor(self, networks: Sequence["SPPBase"], options: "InferenceOptions") -> "Predictor":
        """Return the predictor that runs `networks` as an ensemble, under `options`."""
        return self.resolve_part("predictor")(networks, options)

    def prepare_caches(self, data: "Dataset", config: Any) -> Metrics:
        """Fill the task's own caches for `data` under the `config` of `sppcls prepare`. Return metrics of them."""
        return {}

    @cached_property
    def class_to_index(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.classes)}

    @property
    def output_width(self) -> int:
        """The number of the head's outputs."""
        return len(self.classes)

    @abstractmethod
    def get_targets(self, split: Split) -> Any:
        """Return the ground truth of each image of `split`."""

    @property
    @abstractmethod
    def csv_columns(self) -> list[str]:
        """The column names of `to_csv_rows`."""

    @abstractmethod
    def to_csv_rows(self, prediction: Prediction) -> list[list[Any]]:
        """Return the rows of predictions.csv for `prediction`."""

    @abstractmethod
    def format_prediction(self, prediction: Prediction) -> str:
        """Return a one-line summary of `prediction` for the terminal."""

    def get_selection_score(self, metrics: Metrics) -> float:
        """Return the value of `monitor` in `metrics`, negated if needed so that higher is better."""
        return metrics[self.monitor] * (1 if self.metrics[self.monitor].higher_is_better else -1)

    def format_metric(self, key: str, value: float) -> str:
        """Return `value` in the display format of the metric `key`."""
        return format(value, self.metrics[key].format_spec)

    def get_class_scores(self, metrics: Metrics) -> dict[str, float]:
        """Return the per-class metric in `metrics` by class name, for the classes that have a positive label."""
        return metrics["ap"]

    def find_worst_class(self, metrics: Metrics) -> tuple[str, float] | None:
        """Return the (name, value) of the lowest of `get_class_scores(metrics)`, or None if there is none."""
        return min(self.get_class_scores(metrics).items(), key=lambda item: item[1], default=None)

    def compute_fingerprint(self, split: Split) -> str:
        """Return a hash of the image contents and targets of `split`, which is independent of their paths."""
        hasher = xxhash.xxh3_64(split.digests.tobytes())
        for array in self._iterate_target_arrays(self.get_targets(split)):
            hasher.update(array.tobytes())
        return f"{len(split)} images ({hasher.hexdigest()})"

    def _iterate_target_arrays(self, targets: Any) -> Iterator[np.ndarray]:
        yield targets


def compute_eleven_point_ap(is_true_positive: np.ndarray, positive_count: int) -> float:
    """Return VOC 2007's average precision: the mean of the maximum precision at recall ≥ 0, 0.1, …, 1.

    `is_true_positive` (N,) is in descending order of score. `positive_count` is the number of ground-truth positives.
    """
    true_positives = is_true_positive.cumsum()
    precision = true_positives / np.arange(1, len(is_true_positive) + 1)
    maxima = [precision[10 * true_positives >= tenths * positive_count].max(initial=0) for tenths in range(11)]
    return float(np.mean(maxima))


def find_best_threshold(scores: np.ndarray, is_true_positive: np.ndarray, positive_count: int) -> float:
    """Return the threshold on `scores` (N,) that maximizes F1, midway between two scores; 0.5 without true positives.

    `is_true_positive` is (N,), and `positive_count` is the number of ground-truth positives.
    """
    if not is_true_positive.any():
        return 0.5
    order = np.argsort(-scores, kind="stable")
    sorted_scores = np.pad(scores[order].astype(np.float64), (0, 1))
    f1 = 2 * is_true_positive[order].cumsum() / (np.arange(1, len(order) + 1) + positive_count)
    is_separable = sorted_scores[:-1] > sorted_scores[1:]  # a threshold cannot separate tied scores
    best_index = int((f1 * is_separable).argmax())
    return float(sorted_scores[best_index : best_index + 2].mean())
