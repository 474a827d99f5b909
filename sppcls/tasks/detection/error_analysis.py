"""A detector's worst false negatives and false positives, at its score threshold."""

import heapq
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_area, box_iou

from sppcls.tasks.detection import average_precision
from sppcls.tasks.detection.average_precision import FALSE_POSITIVE, MATCH_IOU, Detections, GroundTruth
from sppcls.tasks.detection.evaluator import DetectionResults


class DetectionError(NamedTuple):
    image_index: int  # in the split
    box: list[float]  # x1, y1, x2, y2 in pixels of the original image
    label: int
    area: float  # of the box
    score: float  # of the false positive, or of the best detection that matches the false negative


def find_worst_errors(results: DetectionResults, count: int) -> tuple[list[DetectionError], list[DetectionError]]:
    """Return up to `count` false negatives and up to `count` false positives in `results`.

    False negatives are sorted by ascending score and then by descending area, false positives by descending score.
    """
    threshold = results.metrics["threshold"]
    images = list(zip(range(len(results.truths)), results.detections, results.truths, strict=True))
    false_negatives = (x for image in images for x in _score_objects(*image) if x.score < threshold)
    false_positives = (x for image in images for x in _find_false_positives(*image) if x.score >= threshold)
    worst_false_negatives = heapq.nsmallest(count, false_negatives, lambda x: (x.score, -x.area))
    return worst_false_negatives, heapq.nlargest(count, false_positives, lambda x: x.score)


def _score_objects(index: int, detections: Detections, truth: GroundTruth) -> list[DetectionError]:
    """Return a candidate false negative for each object of image `index` that is not difficult."""
    is_match = (box_iou(truth.boxes, detections.boxes) >= MATCH_IOU) & (truth.labels[:, None] == detections.labels)
    scores, is_counted = F.pad(is_match * detections.scores, (0, 1)).amax(dim=1), ~truth.difficult
    return _build_errors(index, truth.boxes[is_counted], truth.labels[is_counted], scores[is_counted])


def _find_false_positives(index: int, detections: Detections, truth: GroundTruth) -> list[DetectionError]:
    unmatched = detections.take(average_precision.match_detections(detections, truth) == FALSE_POSITIVE)
    return _build_errors(index, unmatched.boxes, unmatched.labels, unmatched.scores)


def _build_errors(index: int, boxes: Tensor, labels: Tensor, scores: Tensor) -> list[DetectionError]:
    columns = boxes, labels, box_area(boxes), scores
    return [DetectionError(index, *row) for row in zip(*(column.tolist() for column in columns), strict=True)]
