"""PASCAL VOC's detection metrics."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from sppcls.ops.boxes import compute_intersection_over_area

MATCH_IOU = 0.5  # the minimum IoU of a true positive
TRUE_POSITIVE, IGNORED, FALSE_POSITIVE = 1, 0, -1


class GroundTruth(NamedTuple):
    """The G objects and Q crowd regions of one image."""

    boxes: Tensor  # (G, 4)
    labels: Tensor  # (G,)
    difficult: Tensor  # (G,) objects that are trained on, but ignored in evaluation
    crowds: Tensor  # (Q, 4) regions of unannotated objects
    crowd_labels: Tensor  # (Q,)

    def is_in_crowd(self, boxes: Tensor) -> Tensor:
        """Return (R, Q): whether at least half of each of (R, 4) `boxes` lies in each crowd region, as in COCO."""
        return compute_intersection_over_area(boxes, self.crowds) >= 0.5


class Detections(NamedTuple):
    boxes: Tensor  # (N, 4)
    scores: Tensor  # (N,) from 0 to 1
    labels: Tensor  # (N,)

    def take(self, indices: Tensor) -> "Detections":
        """Return the detections at `indices`, which may be a mask."""
        return Detections(*(column[indices] for column in self))


class PrecisionRecallCurve(NamedTuple):
    """One class's detections in all images, by descending score, without the ignored ones."""

    is_true_positive: np.ndarray
    object_count: int

    def compute_envelope(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the recall and the interpolated precision at each true positive."""
        counts = self.is_true_positive.cumsum()
        precision = np.maximum.accumulate((counts / np.arange(1, len(counts) + 1))[::-1])[::-1]
        return counts[self.is_true_positive] / self.object_count, precision[self.is_true_positive]


def match_detections(detections: Detections, truth: GroundTruth) -> Tensor:
    """Return TRUE_POSITIVE, IGNORED or FALSE_POSITIVE for each of an image's `detections`, sorted by descending score.

    As in the devkit, each goes to the object of its class in `truth` with the highest IoU, even if that is matched.
    """
    is_in_crowd = truth.is_in_crowd(detections.boxes) & (detections.labels[:, None] == truth.crowd_labels)
    outcomes = torch.where(is_in_crowd.any(dim=1), IGNORED, FALSE_POSITIVE)
    if len(truth.boxes):
        is_same_class = detections.labels[:, None] == truth.labels
        ious, object_indices = (box_iou(detections.boxes, truth.boxes) * is_same_class).max(dim=1)
        matched = (ious >= MATCH_IOU).nonzero()[:, 0]
        _, first_matches = np.unique(object_indices[matched].numpy(), return_index=True)
        outcomes[matched[first_matches]] = TRUE_POSITIVE
        outcomes[matched[truth.difficult[object_indices[matched]]]] = IGNORED
    return outcomes


def rank_detections(detections: Sequence[Detections], truths: Sequence[GroundTruth]) -> list[np.ndarray]:
    """Return the scores, labels and true-positive mask of all images' `detections`, by descending score.

    Detections that are ignored under `truths` are excluded.
    """
    outcomes = torch.cat([match_detections(*image) for image in zip(detections, truths, strict=True)])
    _, scores, labels = map(torch.cat, zip(*detections, strict=True))
    order = scores.argsort(descending=True, stable=True)
    order = order[outcomes[order] != IGNORED]
    return [column[order].numpy() for column in (scores, labels, outcomes == TRUE_POSITIVE)]


def compute_pr_curves(
    detections: Sequence[Detections], truths: Sequence[GroundTruth], classes: Sequence[str]
) -> dict[str, PrecisionRecallCurve]:
    """Return the curve of `detections` for each of `classes` that has an object in `truths` that is not difficult."""
    _, labels, is_true_positive = rank_detections(detections, truths)
    counts = torch.cat([truth.labels[~truth.difficult] for truth in truths]).bincount().tolist()
    return {classes[i]: PrecisionRecallCurve(is_true_positive[labels == i], n) for i, n in enumerate(counts) if n}
