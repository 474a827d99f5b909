"""COCO's detection metrics, by faster-coco-eval."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from faster_coco_eval import COCO, COCOeval_faster
from torch import Tensor
from torchvision.ops import box_area, box_convert

from sppcls.tasks.base import Metrics
from sppcls.tasks.detection.average_precision import Detections, GroundTruth

DEFAULT_MAX_DETECTIONS = 100  # per class and image
IGNORED_AREA = -1.0  # lies in no area range, so that the evaluation ignores a difficult object


def compute_coco_metrics(detections: Sequence[Detections], truths: Sequence[GroundTruth], class_count: int) -> Metrics:
    """Return the AP of `detections` against `truths` over IoUs from 0.5 to 0.95, at 0.5 and 0.75, and by size.

    Labels are below `class_count`. A size without objects has None.
    """
    objects, results = list[dict[str, Any]](), list[dict[str, Any]]()
    for index, (predicted, truth) in enumerate(zip(detections, truths, strict=True)):
        areas = box_area(truth.boxes).masked_fill(truth.difficult, IGNORED_AREA)
        objects += _to_records(index, truth.boxes, truth.labels, area=areas, iscrowd=torch.zeros_like(truth.labels))
        objects += _to_records(index, truth.crowds, truth.crowd_labels, iscrowd=torch.ones_like(truth.crowd_labels))
        results += _to_records(index, predicted.boxes, predicted.labels, score=predicted.scores)
    evaluator = COCOeval_faster(*(_build_coco(x, len(truths), class_count) for x in (objects, results)), "bbox")
    evaluator.params.maxDets = [max(DEFAULT_MAX_DETECTIONS, *(len(image.scores) for image in detections))]
    evaluator.print_function = lambda _: None
    evaluator.evaluate()
    precision = evaluator.eval["precision"][..., 0]  # by IoU, recall, class and size; −1 where there is no object
    parts = {"coco_ap": precision[..., 0], "ap50": precision[0, ..., 0], "ap75": precision[5, ..., 0]}
    parts |= {f"ap_{size}": precision[..., i] for i, size in enumerate(("small", "medium", "large"), start=1)}
    return {name: float(part[part >= 0].mean()) if (part >= 0).any() else None for name, part in parts.items()}


def _to_records(image_id: int, boxes: Tensor, labels: Tensor, **extra: Tensor) -> Iterator[dict[str, Any]]:
    columns = {"bbox": box_convert(boxes, "xyxy", "xywh"), "category_id": labels, "area": box_area(boxes)} | extra
    for row in zip(*(column.tolist() for column in columns.values()), strict=True):
        yield dict(zip(columns, row, strict=True), image_id=image_id)


def _build_coco(records: list[dict[str, Any]], image_count: int, class_count: int) -> COCO:
    images, categories = ([{"id": index} for index in range(count)] for count in (image_count, class_count))
    annotations = [record | {"id": index} for index, record in enumerate(records, start=1)]
    coco = COCO()
    coco.dataset = {"images": images, "categories": categories, "annotations": annotations}
    coco.createIndex()
    return coco
