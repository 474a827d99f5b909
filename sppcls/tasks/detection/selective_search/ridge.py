"""The paper's bounding-box regression, after R-CNN: one ridge regression per class, on pooled features."""

import torch
from torch import Tensor
from tqdm import tqdm

from sppcls.ops.boxes import compute_max_iou, encode_boxes
from sppcls.tasks.detection.feature_dataset import DetectionFeatureDataset
from sppcls.tasks.detection.selective_search.roi_pooling import pool_boxes
from sppcls.tasks.detection.task import POSITIVE_IOU

PENALTY = 10.0  # for features of mean norm 1, which equals 4,000 at R-CNN's mean norm of 20
MAX_ROIS = 4_000  # per class, evenly subsampled: the time is quadratic in their number


def fit_ridge(dataset: DetectionFeatureDataset) -> dict[str, Tensor]:
    """Return the state of a linear layer from pooled features to four offsets per class, fitted on `dataset`."""
    network, class_count = dataset.network, len(dataset.network.spec.classes)
    weight, bias = torch.zeros(class_count, 4, network.features), torch.zeros(class_count, 4)
    image_indices, labels, boxes, targets = _collect_positives(dataset)
    for label in tqdm(labels.unique().tolist(), "Box regression", leave=False, disable=None):
        rows = (labels == label).nonzero()[:, 0]
        rows = rows[torch.linspace(0, len(rows) - 1, min(len(rows), MAX_ROIS)).long()]
        features, offsets = [], []
        images, counts = image_indices[rows].unique_consecutive(return_counts=True)
        for index, image_rows in zip(images.tolist(), rows.split(counts.tolist()), strict=True):
            rois = pool_boxes(network, dataset.get_inputs(index), boxes[image_rows], network.spec.scales)
            features.append(rois.pooled[rois.inverse].cpu().float())
            offsets.append(encode_boxes(rois.boxes[rois.inverse], targets[image_rows]))
        weight[label], bias[label] = solve_ridge(torch.cat(features), torch.cat(offsets))
    return {"weight": weight.flatten(0, 1), "bias": bias.flatten()}


def solve_ridge(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return (T, D) weights and (T,) unpenalized biases from (N, D) `features` to (N, T) `targets`.

    Solves the dual problem, since N < D.
    """
    penalty = PENALTY * float(features.norm(dim=1).mean().clamp(min=1e-6)) ** 2
    feature_mean, target_mean = features.mean(dim=0), targets.mean(dim=0)
    features = features - feature_mean
    gram = features @ features.T
    gram.diagonal().add_(penalty)
    weight = torch.cholesky_solve(targets - target_mean, torch.linalg.cholesky(gram)).T @ features
    return weight, target_mean - weight @ feature_mean


def _collect_positives(dataset: DetectionFeatureDataset) -> list[Tensor]:
    """Return the image index, label, box and matched ground-truth box of every positive in `dataset`."""
    positives = []
    for index, truth in enumerate(dataset.targets):
        boxes = torch.cat([dataset.get_inputs(index).proposals, truth.boxes])
        ious, matches = compute_max_iou(boxes, truth.boxes)
        boxes, matches = boxes[ious >= POSITIVE_IOU], matches[ious >= POSITIVE_IOU]
        positives.append((torch.full_like(matches, index), truth.labels[matches], boxes, truth.boxes[matches]))
    return [torch.cat(column) for column in zip(*positives, strict=True)]
