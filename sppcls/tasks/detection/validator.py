"""Evaluating a detector and tuning its score threshold, between epochs and after training."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from sppcls.data.split import Split
from sppcls.models import checkpoint as checkpoints
from sppcls.models.backbones.base import eval_mode
from sppcls.tasks.detection.coco_metrics import compute_coco_metrics
from sppcls.tasks.detection.evaluator import DetectionResults, evaluate_detector
from sppcls.tasks.detection.feature_dataset import select_images_with_objects
from sppcls.tasks.detection.inference import DetectorEnsemble, DetectorInference
from sppcls.tasks.detection.network import Detector
from sppcls.training.validator import EpochEvaluation, Validator

TRAIN_SAMPLE_SIZE = 100  # training images to evaluate, which tune the threshold if there is no validation split


@dataclass
class DetectionValidator(Validator):
    """Test images select nothing. Without a validation split, the last weights count as the best."""

    network: Detector
    precision: str
    cache_dir: Path
    _final_results: DetectionResults | None = field(default=None, init=False)  # of the last weights, on all images

    def evaluate_epoch(self, split: Split, is_last: bool) -> EpochEvaluation:
        results, task = self._evaluate_and_tune(self.network, split), self.network.task
        self._final_results = results if is_last and split is self.data.scored else None

        def compute_subset_score(indices: np.ndarray) -> float:
            detections, truths = [results.detections[i] for i in indices], [results.truths[i] for i in indices]
            return compute_coco_metrics(detections, truths, len(task.classes))[task.monitor] or 0.0

        headlines = {name: results.metrics[name] for name in (task.monitor, *task.headlines)}
        return EpochEvaluation({"full": headlines}, "full", compute_subset_score)

    def run_final_evaluation(self, network: Detector, last_epoch: int) -> DetectionResults:
        """Evaluate `network`, on the test split too, and the best weights.

        `network` has the weights of `last_epoch`, and may have further stages.
        """
        data, train_sample = self.data, select_images_with_objects(self.data.train, TRAIN_SAMPLE_SIZE)
        if data.scored_name == "val":
            known_results = self._final_results if network is self.network else None
            results = known_results or self._evaluate_and_tune(network, data.scored)
            train_results = self._evaluate(network, train_sample)
        else:
            train_results = self._evaluate_and_tune(network, train_sample)
            results = self._evaluate(network, data.scored)
        if self.best and self.best["epoch"] != last_epoch and network is self.network:
            best_results = self._evaluate(checkpoints.restore(self.best).to(network.device), data.scored)
        else:
            best_results = results
            self.keep_best(network, last_epoch, results.metrics[network.task.monitor])
        assert self.best
        best_metrics = {"epoch": self.best["epoch"], **best_results.metrics}
        results.metrics.update(best=best_metrics, training_proposals=train_results.metrics["proposals"])
        if data.test:
            results.metrics["test"] = self._evaluate(network, data.test).metrics
        return results

    def _evaluate(self, network: Detector, split: Split) -> DetectionResults:
        with eval_mode(network):
            ensemble = DetectorEnsemble([DetectorInference(network, self.precision)])
            return evaluate_detector(ensemble, split, self.cache_dir, self.distributed, self.should_stop)

    def _evaluate_and_tune(self, network: Detector, split: Split) -> DetectionResults:
        """Evaluate `network` on `split`, and set its threshold to the one with the best F1."""
        results = self._evaluate(network, split)
        threshold = network.task.find_best_threshold(results.detections, results.truths)
        network.calibration = replace(network.calibration, threshold=threshold)
        return replace(results, metrics=results.metrics | {"threshold": threshold})
