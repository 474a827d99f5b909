"""Sampling the head's training RoIs from the proposals of selective search."""

import torch
from numpy.random import Generator
from torch import Tensor
from torchvision.ops import box_area, clip_boxes_to_image

from sppcls.ops.boxes import compute_max_iou, decode_boxes, encode_boxes
from sppcls.tasks.detection.average_precision import GroundTruth
from sppcls.tasks.detection.feature_dataset import DetectionFeatureDataset
from sppcls.tasks.detection.recipe import DetectorRecipe
from sppcls.tasks.detection.selective_search.roi_pooling import pool_boxes
from sppcls.tasks.detection.task import JITTER_STD, POSITIVE_IOU

HARD_NEGATIVE_IOU = 0.1  # the minimum


def sample_image(dataset: DetectionFeatureDataset, index: int, recipe: DetectorRecipe, rng: Generator) -> list[Tensor]:
    """Sample R boxes from image `index` of `dataset` under `recipe`, with `rng`.

    Returns their (R, D) pooled features, and the label, IoU and offsets of the object that each overlaps most.
    """
    inputs, truth, network = dataset.get_inputs(index), dataset.targets[index], dataset.network
    jittered = truth.boxes.repeat(recipe.jitter, 1)
    jittered = decode_boxes(jittered, torch.tensor(rng.normal(0, JITTER_STD, jittered.shape), dtype=torch.float32))
    boxes = clip_boxes_to_image(torch.cat([inputs.proposals, truth.boxes, jittered]), inputs.original_shape)
    boxes = boxes[box_area(boxes) > 0]
    boxes = boxes[sample_boxes(boxes, truth, recipe, rng)]
    ious, matches = compute_max_iou(boxes, truth.boxes)
    pooled, roi_boxes, inverse = pool_boxes(network, inputs, boxes, network.spec.scales)
    if not len(truth.boxes):
        return [pooled[inverse], matches, ious, torch.zeros_like(boxes)]
    return [pooled[inverse], truth.labels[matches], ious, encode_boxes(roi_boxes[inverse], truth.boxes[matches])]


def sample_boxes(boxes: Tensor, truth: GroundTruth, recipe: DetectorRecipe, rng: Generator) -> Tensor:
    """Return the indices of up to `recipe.windows` `boxes`: positives of `truth`, hard negatives, other negatives."""
    ious, matches = compute_max_iou(boxes, truth.boxes)
    is_positive = ious >= POSITIVE_IOU
    is_negative = ~is_positive & ~truth.is_in_crowd(boxes).any(dim=1)
    # Each object has the same total weight, however many proposals match it.
    weights = 1 / matches[is_positive].bincount()[matches[is_positive]]
    positives = _sample_indices(is_positive, round(int(recipe.windows) * recipe.positives), rng, weights)
    negative_count, is_hard = int(recipe.windows) - len(positives), is_negative & (ious >= HARD_NEGATIVE_IOU)
    hard_negatives = _sample_indices(is_hard, round(negative_count * recipe.hard_negatives), rng)
    is_negative[hard_negatives] = False
    other_negatives = _sample_indices(is_negative, negative_count - len(hard_negatives), rng)
    return torch.cat([positives, hard_negatives, other_negatives])


def _sample_indices(mask: Tensor, count: int, rng: Generator, weights: Tensor | float = 1.0) -> Tensor:
    """Sample `count` indices of `mask` without replacement: those with the smallest exponential keys / `weights`."""
    candidates = mask.nonzero()[:, 0]
    return candidates[(torch.from_numpy(rng.exponential(size=len(candidates))) / weights).argsort()[:count]]
