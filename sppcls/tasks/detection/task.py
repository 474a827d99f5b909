"""Object detection. The targets are one GroundTruth per image."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sppcls.data.annotations.records import Annotation
from sppcls.data.dataset import Dataset
from sppcls.data.split import Split
from sppcls.ops.boxes import BOX_OFFSET_SCALES, compute_offset_iou
from sppcls.tasks.base import Metric, Metrics, Prediction, Task, compute_eleven_point_ap, find_best_threshold
from sppcls.tasks.detection import average_precision
from sppcls.tasks.detection.average_precision import Detections, GroundTruth, PrecisionRecallCurve
from sppcls.tasks.detection.proposal_method import create_proposal_method

POSITIVE_IOU = 0.5  # the minimum IoU of a positive RoI
REGRESSION_IOU = 0.3  # the minimum IoU of an RoI in the box loss
SOFT_LABEL_IOUS = (0.4, 0.8)  # the IoUs of a regressed box between which its soft label rises from 0 to 1
JITTER_STD = (0.12, 0.12, 0.22, 0.22)  # of the random offsets that turn ground-truth boxes into training RoIs


@dataclass(frozen=True)
class DetectionTask(Task):
    threshold: float = 0.5  # the minimum score of a displayed detection

    parts: ClassVar = {
        "network": "sppcls.tasks.detection.network:Detector",
        "predictor": "sppcls.tasks.detection.predictor:DetectorPredictor",
        "exporter": "sppcls.tasks.detection.exporter:DetectorExporter",
    }
    training_purpose = "fit"
    annotation_kind = "boxes"
    description = "object detection"
    metrics: ClassVar = {"map": Metric("mAP"), "coco_ap": Metric("COCO AP")}
    headlines: ClassVar = ("map", "coco_ap")
    monitor: ClassVar = "coco_ap"  # unlike `map`, it also measures localization above an IoU of 0.5

    def prepare_caches(self, data: Dataset, config: Any) -> Metrics:
        return create_proposal_method(has_rpn=not config.proposals.asks_for_search).prepare_caches(data, config)

    def get_targets(self, split: Split) -> list[GroundTruth]:
        return [self.to_ground_truth(sample.annotations) for sample in split.samples]

    def to_ground_truth(self, annotations: Sequence[Annotation]) -> GroundTruth:
        """Return the ground truth of one image's `annotations`."""
        boxes = torch.tensor([a.box for a in annotations], dtype=torch.float32).view(-1, 4)
        labels = torch.tensor([self.class_to_index[a.label] for a in annotations], dtype=torch.long)
        difficult, crowd = torch.tensor([(a.difficult, a.crowd) for a in annotations], dtype=torch.bool).view(-1, 2).T
        return GroundTruth(boxes[~crowd], labels[~crowd], difficult[~crowd], boxes[crowd], labels[crowd])

    def _iterate_target_arrays(self, targets: list[GroundTruth]) -> Iterator[np.ndarray]:
        return (tensor.numpy() for image in targets for tensor in image)

    def compute_loss(
        self, logits: Tensor, offsets: Tensor, targets: Sequence[Tensor], soft_labels: bool, with_box_loss: bool
    ) -> Tensor:
        """Return the mean loss of R RoIs' (R, K + 1) `logits` and, if `with_box_loss`, of their (R, 4) `offsets`.

        `targets` are the label, IoU and offsets of each RoI's matched object. `soft_labels` uses SOFT_LABEL_IOUS.
        """
        labels, ious, target_offsets = targets
        foreground = (ious >= POSITIVE_IOU).float()
        if soft_labels:
            low, high = SOFT_LABEL_IOUS
            foreground = ((compute_offset_iou(offsets.detach(), target_offsets) - low) / (high - low)).clamp(0, 1)
            foreground *= ious > 0
        log_scores = logits.log_softmax(dim=1)
        loss = -torch.lerp(log_scores[:, -1], log_scores.gather(1, labels[:, None])[:, 0], foreground).sum()
        if with_box_loss:
            errors = ((offsets - target_offsets) / offsets.new_tensor(BOX_OFFSET_SCALES))[ious >= REGRESSION_IOU]
            loss += F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="sum") / 2
        return loss / max(1, len(logits))

    def compute_metrics(
        self, detections: Sequence[Detections], targets: Sequence[GroundTruth]
    ) -> tuple[Metrics, dict[str, PrecisionRecallCurve]]:
        """Return the metrics and per-class curves of each image's `detections` against `targets`.

        `map` and `ap` are VOC 2007's 11-point metric; `…_area` are the area under the curve, as from 2010 on.
        """
        from sppcls.tasks.detection.coco_metrics import compute_coco_metrics  # prediction starts sooner without it

        curves = average_precision.compute_pr_curves(detections, targets, self.classes)
        aps = {name: compute_eleven_point_ap(*curve) for name, curve in curves.items()}
        areas = {name: float(x.compute_envelope()[1].sum() / x.object_count) for name, x in curves.items()}
        metrics = {
            "map": sum(aps.values()) / len(aps),
            "ap": aps,
            "map_area": sum(areas.values()) / len(areas),
            "ap_area": areas,
            **compute_coco_metrics(detections, targets, len(self.classes)),
            "images": len(targets),
            "objects": {name: curve.object_count for name, curve in curves.items()},
        }
        return metrics, curves

    def find_best_threshold(self, detections: Sequence[Detections], targets: Sequence[GroundTruth]) -> float:
        """Return the score threshold that maximizes the F1 of `detections` against `targets`, over all classes."""
        scores, _, is_true_positive = average_precision.rank_detections(detections, targets)
        object_count = sum(int((~truth.difficult).sum()) for truth in targets)
        return find_best_threshold(scores, is_true_positive, object_count)

    def build_prediction(self, detections: Detections, min_score: float) -> Prediction:
        """Return the record of one image's `detections` with at least `min_score`."""
        records = [
            {"label": self.classes[label], "score": score, "box": [round(edge, 2) for edge in box]}
            for box, score, label in zip(*(column.tolist() for column in detections), strict=True)
            if score >= min_score
        ]
        return {"detections": records}

    @property
    def csv_columns(self) -> list[str]:
        return ["label", "score", "x1", "y1", "x2", "y2"]

    def to_csv_rows(self, prediction: Prediction) -> list[list[Any]]:
        return [[x["label"], x["score"], *x["box"]] for x in prediction["detections"]]

    def format_prediction(self, prediction: Prediction) -> str:
        counts = Counter(x["label"] for x in prediction["detections"] if x["score"] >= self.threshold)
        return ", ".join(f"{count} × {label}" for label, count in counts.items()) or "nothing"
