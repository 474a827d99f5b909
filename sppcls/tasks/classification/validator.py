"""Evaluating and calibrating a classifier between epochs and after training."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from sppcls.data.split import Split
from sppcls.inference.evaluator import Evaluator
from sppcls.inference.views import ClassifierEnsemble, View
from sppcls.models import checkpoint as checkpoints
from sppcls.models.backbones.base import eval_mode
from sppcls.models.sppnet import SPPNet
from sppcls.tasks.base import Metrics
from sppcls.tasks.classification.calibration import predict_uncalibrated, set_calibration
from sppcls.tasks.classification.head_fitting import HeadFitter
from sppcls.tasks.classification.reliability import SIGNIFICANCE_LEVEL
from sppcls.tasks.classification.single_label import compute_paired_difference
from sppcls.tasks.classification.task import ClassificationTask, TopKPredictions
from sppcls.training import cross_fitting
from sppcls.training.validator import EpochEvaluation, Validator

ViewPredictions = dict[str, TopKPredictions]

THRESHOLD_FOLD_COUNT = 5


def choose_default_view(
    task: ClassificationTask, predictions: ViewPredictions, targets: np.ndarray
) -> Literal["full", "center"]:
    """Return "center" if its `predictions` are correct on significantly more `targets` and `task.monitor` agrees.

    That happens after training on tiny feature maps. Otherwise return "full".
    """
    if not {"full", "center"} <= predictions.keys():
        return "full"
    task = replace(task, thresholds=())  # tuned thresholds would favor the view that they were tuned on
    pair = predictions["full"], predictions["center"]
    difference = compute_paired_difference(*(task.compare_to_targets(view, targets).correct for view in pair))
    if difference["top1"] >= 0 or difference["p_value"] >= SIGNIFICANCE_LEVEL:
        return "full"
    full_score, center_score = (task.get_selection_score(task.compute_metrics(view, targets)) for view in pair)
    return "center" if center_score >= full_score else "full"


@dataclass
class ClassificationValidator(Validator):
    """Weights are finalized once they have prototypes, which `calibration.familiar_from` then indicates."""

    network: SPPNet
    split: Split
    head_fitter: HeadFitter
    views: Sequence[View]  # between epochs
    batch_size: int  # of training, which is the unit of a sanity check
    _final_predictions: ViewPredictions = field(default_factory=dict, init=False)  # on all images, if known
    _epoch_evaluator: Evaluator | None = field(default=None, init=False)

    @property
    def monitored_view(self) -> str:
        return self.views[-1]

    def run_sanity_check(self, batch_count: int) -> None:
        split = self.data.scored.subsample_evenly(batch_count * self.batch_size)
        self._predict(self._build_evaluator(split, self.views))

    def evaluate_epoch(self, split: Split, is_last: bool) -> EpochEvaluation:
        self._epoch_evaluator = self._epoch_evaluator or self._build_evaluator(split, self.views, is_repeated=True)
        predictions, loss = self._calibrate(self._epoch_evaluator, split, finalize=is_last, may_refit=True)
        task, cross_validated = self.network.task, self._cross_validate_thresholds(predictions, split)
        targets, monitored, views = task.get_targets(split), predictions[self.monitored_view], {}
        for view in predictions:
            metrics = task.compute_metrics(predictions[view], targets) | cross_validated.get(view, {})
            views[view] = {name: metrics[name] for name in (task.monitor, *task.headlines)}

        def compute_subset_score(indices: np.ndarray) -> float:
            return task.compute_metrics(monitored.select_rows(indices), targets[indices])[task.monitor]

        selection_view = self._get_selection_view(self.network.calibration.view)
        return EpochEvaluation(views, selection_view, compute_subset_score, loss)

    def run_final_evaluation(
        self, last_epoch: int, views: Sequence[View]
    ) -> tuple[Metrics, dict[str, ViewPredictions]]:
        """Finalize the weights of `last_epoch` and the best weights, and evaluate them under `views`.

        Returns the metrics, and the predictions of the last weights by split, the test split included.
        """
        assert self.best is not None
        network, data, (best_epoch, best_score) = self.network, self.data, (self.best["epoch"], self.best["score"])
        predictions = {data.scored_name: self._predict_validation_split(views)}
        best_metrics = self._compute_validation_metrics(predictions[data.scored_name])
        metrics = dict(best_metrics)
        if data.test:
            predictions["test"] = self._predict(self._build_evaluator(data.test, views))
            metrics["test"] = self._compute_metrics(predictions["test"], data.test)
        if best_epoch == last_epoch:
            self.keep_best(network, best_epoch, best_score)
        else:
            last = deepcopy(checkpoints.pack(network, self.trained_on))
            self._load_weights(self.best)
            best_metrics = self._compute_validation_metrics(self._predict_validation_split(views))
            self.keep_best(network, best_epoch, best_score)
            self._load_weights(last)
        return metrics | {"best": {"epoch": best_epoch, **best_metrics}}, predictions

    def _calibrate(
        self, evaluator: Evaluator, split: Split, finalize: bool, may_refit: bool = False
    ) -> tuple[ViewPredictions, float]:
        """Fit the default view, the temperature, the thresholds and, if `finalize`, the OOD threshold on `split`.

        Returns the calibrated predictions, and the loss of the monitored view before calibration.
        """
        network, task = self.network, self.network.task
        if finalize:
            self.distributed.broadcast_buffers(network)
            self.head_fitter.finalize_head(may_refit)
        targets, predictions = task.get_targets(split), predict_uncalibrated(network, lambda: self._predict(evaluator))
        loss = task.compute_validation_loss(predictions[self.monitored_view], targets)
        default_view = choose_default_view(task, predictions, targets)
        selected = predictions[self._get_selection_view(default_view)]
        temperature, _ = task.fit_temperature(selected, targets)
        thresholds = task.tune_thresholds(task.apply_temperature(selected, temperature), targets).thresholds
        cosines = selected.ood_margin if finalize else None
        set_calibration(network, cosines, view=default_view, temperature=temperature, thresholds=thresholds)
        ood_threshold = network.calibration.familiar_from or 0
        for view, raw in predictions.items():
            predictions[view] = task.apply_temperature(raw, temperature)._replace(
                ood_margin=raw.ood_margin - ood_threshold
            )
        self._final_predictions = predictions if finalize and len(split) == len(self.data.scored) else {}
        return predictions, loss

    def _get_selection_view(self, default_view: View) -> View:
        return default_view if default_view in self.views else self.views[0]

    def _load_weights(self, checkpoint: checkpoints.Checkpoint) -> None:
        self.network.load_state_dict(checkpoint["state_dict"])
        self.network.calibration, self._final_predictions = self.network.parse_stored_spec(checkpoint["spec"])[1], {}

    def _compute_metrics(self, predictions: ViewPredictions, split: Split) -> Metrics:
        return self.network.task.compute_view_metrics(predictions, self.network.task.get_targets(split))

    def _compute_validation_metrics(self, predictions: ViewPredictions) -> Metrics:
        """Return the metrics of the validation split's `predictions`, the default view and any cross-validated F1."""
        view = self.network.calibration.view
        metrics = self._compute_metrics(predictions, self.data.scored) | {"default_view": view}
        if by_view := self._cross_validate_thresholds(predictions, self.data.scored):
            f1 = by_view[view if view in by_view else next(iter(by_view))]["f1"]
            metrics |= {"cross_validated": by_view, "cross_validated_f1": f1}
        return metrics

    def _cross_validate_thresholds(self, predictions: ViewPredictions, split: Split) -> dict[str, Metrics]:
        """Return the cross-validated metrics of `predictions` on `split` by view, or {} if there are no thresholds."""
        task = self.network.task
        if not task.thresholds:
            return {}
        targets, folds = task.get_targets(split), cross_fitting.assign_folds(split, task.classes, THRESHOLD_FOLD_COUNT)
        return {view: task.cross_validate_thresholds(x, targets, folds) for view, x in predictions.items()}

    def _build_evaluator(self, split: Split, views: Sequence[View], is_repeated: bool = False) -> Evaluator:
        extractor = self.head_fitter.extractor
        ensemble = ClassifierEnsemble([self.network], extractor.inference.precision)
        return Evaluator(ensemble, split, views, self.distributed, is_repeated, extractor.feature_cache)

    def _predict(self, evaluator: Evaluator) -> ViewPredictions:
        self.distributed.broadcast_buffers(self.network)
        with eval_mode(self.network):
            return evaluator.predict_top_k(self.should_stop)

    def _predict_validation_split(self, views: Sequence[View]) -> ViewPredictions:
        """Finalize the current weights if necessary, and return their predictions on all validation images."""
        split = self.data.scored
        # The default view must follow from the images whose comparison is reported, and not from a subset.
        if self.network.calibration.familiar_from is None or len(self.split) < len(split):
            self._calibrate(self._build_evaluator(split, self.views), split, finalize=True)
        predictions = self._final_predictions
        if missing_views := [view for view in views if view not in predictions]:
            predictions = predictions | self._predict(self._build_evaluator(split, missing_views))
        return {view: predictions[view] for view in views}
