"""Validation for any task: selecting the best weights, and the records that early stopping and `score` use."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sppcls.data.dataset import Dataset
from sppcls.data.split import Split
from sppcls.data.training_fingerprint import TrainingSetFingerprint
from sppcls.models import checkpoint as checkpoints
from sppcls.runtime.distributed import DistributedContext
from sppcls.training import cross_fitting

if TYPE_CHECKING:
    from sppcls.tasks.base import Metrics

VALIDATION_LOSS = "val/loss"  # the key in loggers and in an epoch's record


class EpochEvaluation(NamedTuple):
    views: dict[str, "Metrics"]  # the headline metrics by view, `task.monitor` first
    selection_view: str  # the view that selects best.ckpt
    compute_subset_score: Callable[[np.ndarray], float]  # `task.monitor` of `monitored_view`, on those image indices
    loss: float | None = None


@dataclass
class Validator(ABC):
    """Evaluates `network` between epochs. The ranks share the images, and each image counts once."""

    network: Any  # an `SPPBase` with a `task`
    data: Dataset
    distributed: DistributedContext
    split: Split | None  # the images to evaluate between epochs; None if they must not select anything
    should_stop: Callable[[], bool]  # polled during an evaluation, which then raises `EvaluationInterrupted`
    trained_on: TrainingSetFingerprint
    best: checkpoints.Checkpoint | None  # the content of best.ckpt

    @property
    def monitored_view(self) -> str:
        """The view that learning rate schedules and early stopping monitor."""
        return "full"

    @abstractmethod
    def evaluate_epoch(self, split: Split, is_last: bool) -> EpochEvaluation:
        """Evaluate and calibrate the current weights on `split`. `is_last` is true if no training follows."""

    def run_sanity_check(self, batch_count: int) -> None:  # noqa: B027
        """Evaluate about `batch_count` batches before training, without changing any state."""

    def validate(self, epoch: int, is_last: bool, cross_fits: bool) -> "Metrics":
        """Return the validation entries of the record of `epoch`, and keep the weights if they are the best.

        With `cross_fits`, the entries include the input of `cross_fitting.estimate_best_epoch_score`.
        """
        if self.split is None:
            return {"views": {}}
        evaluation, task = self.evaluate_epoch(self.split, is_last), self.network.task
        metrics = evaluation.views[evaluation.selection_view]
        best_score = task.get_selection_score({task.monitor: self.best["score"]}) if self.best else -np.inf
        if self.best is None or task.get_selection_score(metrics) >= best_score:
            self.keep_best(self.network, epoch, metrics[task.monitor])
        entries: Metrics = {"views": evaluation.views}
        if evaluation.loss is not None:
            entries[VALIDATION_LOSS] = evaluation.loss
        if cross_fits and (
            halves := cross_fitting.score_halves(self.split, task.classes, evaluation.compute_subset_score)
        ):
            entries["cross_fitting"] = {"whole": evaluation.views[self.monitored_view][task.monitor], "halves": halves}
            if not task.metrics[task.monitor].higher_is_better:
                entries["cross_fitting"]["minimize"] = True
        return entries

    def get_selection_scores(self, records: list["Metrics"]) -> list[float]:
        """Return the monitored metric of each validated epoch in `records`, signed so that higher is better."""
        views = (record["views"] for record in records if record.get("views"))
        return [self.network.task.get_selection_score(metrics[self.monitored_view]) for metrics in views]

    def keep_best(self, network: Any, epoch: int, score: float) -> None:
        """Make a copy of `network`, whose `task.monitor` is `score` after `epoch`, the content of best.ckpt."""
        entries = {"epoch": epoch, "score": score, "spec": network.get_stored_spec()}
        if self.best is None or any(self.best[key] != value for key, value in entries.items()):
            self.best = deepcopy(checkpoints.pack(network, self.trained_on)) | entries
