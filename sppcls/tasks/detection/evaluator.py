"""Running detectors over a split."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import torch

from sppcls.data.split import Split
from sppcls.errors import UserError
from sppcls.inference.evaluator import EvaluationInterrupted
from sppcls.runtime import hardware
from sppcls.runtime.distributed import DistributedContext
from sppcls.tasks.base import Metrics
from sppcls.tasks.detection.average_precision import Detections, GroundTruth, PrecisionRecallCurve
from sppcls.tasks.detection.feature_dataset import DetectionFeatureDataset
from sppcls.tasks.detection.inference import DetectorEnsemble
from sppcls.tasks.detection.network import DetectorSpec
from sppcls.tasks.detection.proposal_recall import match_proposals, summarize_recall


@dataclass(frozen=True)
class DetectionResults:
    metrics: Metrics
    curves: dict[str, PrecisionRecallCurve]
    detections: list[Detections]  # one entry per image
    truths: list[GroundTruth]
    split: Split
    spec: DetectorSpec


def evaluate_detector(
    ensemble: DetectorEnsemble,
    split: Split,
    cache_dir: Path,
    distributed: DistributedContext,
    should_stop: Callable[[], bool] = bool,
) -> DetectionResults:
    """Evaluate `ensemble` on `split`, with features from `cache_dir`. The `proposals` metrics are the first member's.

    Each rank of `distributed` runs a shard. All return the result, or raise EvaluationInterrupted on `should_stop`.
    """
    task, truths, spec = ensemble.task, ensemble.task.get_targets(split), ensemble.spec
    if all(truth.difficult.all() for truth in truths):
        raise UserError("The remaining evaluation images have no boxes.")
    members = ensemble.members
    datasets = [DetectionFeatureDataset(x.network, split, x.precision, cache_dir, x.short_sides) for x in members]
    for dataset in datasets:
        dataset.fill_caches(distributed, should_stop)
    shard = {}
    with hardware.enter_inference_mode(members[0].precision, members[0].network.device):  # keeps autocast's cache
        for index in takewhile(lambda _: not should_stop(), datasets[0].iterate_indices("Scoring", distributed)):
            outputs = [x.detect(dataset.get_inputs(index)) for x, dataset in zip(members, datasets, strict=True)]
            merged = ensemble.combine([detections for detections, _ in outputs])
            shard[index] = [column.numpy() for column in merged], match_proposals(outputs[0][1], truths[index])
    images = {index: image for rank_images in distributed.gather(shard) for index, image in rank_images.items()}
    if len(images) < len(split):
        raise EvaluationInterrupted
    columns, matches = zip(*(images[index] for index in range(len(split))), strict=True)
    detections = [Detections(*map(torch.from_numpy, image)) for image in columns]
    metrics, curves = task.compute_metrics(detections, truths)
    metrics.update(threshold=task.threshold, proposals=summarize_recall(matches, task.classes, spec.method.density))
    return DetectionResults(metrics, curves, detections, truths, split, spec)
