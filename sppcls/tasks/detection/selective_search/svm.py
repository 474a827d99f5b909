"""One linear SVM per class, with one round of hard-negative mining (section 4.1 of the paper)."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from sppcls.features.svm import solve_svms
from sppcls.runtime import hardware
from sppcls.tasks.detection.average_precision import GroundTruth
from sppcls.tasks.detection.feature_dataset import DetectionFeatureDataset
from sppcls.tasks.detection.selective_search.roi_pooling import pool_boxes

NEGATIVE_IOU, NMS_IOU = 0.3, 0.7  # the maxima between a negative and an object, and between two negatives
HARD_MARGIN, EVICTION_MARGIN = -1.0001, -1.2
# For features of mean norm 1. R-CNN's C of 0.001 and bias feature of 10 are for a mean norm of 20.
C, BIAS, POSITIVE_WEIGHT = 0.4, 0.5, 2.0
REFIT_INTERVAL = 2_000  # new negatives, or half as many as are retained if that is more
MAX_FLOATS = 2**28  # in the positives, and again in the negatives: 1 GB each


def fit_svms(dataset: DetectionFeatureDataset) -> dict[str, Tensor]:
    """Return the state of a linear layer from the last hidden layer to each class's margin, fitted on `dataset`."""
    network, class_count = dataset.network, len(dataset.network.spec.classes)
    max_rows = MAX_FLOATS // (network.classifier.in_features + 2 * class_count)
    miner = HardNegativeMiner(*_embed_positives(dataset, max_rows), class_count, max_rows)
    for index in dataset.iterate_indices("Hard negatives"):
        truth = dataset.targets[index]
        boxes = torch.cat([dataset.get_inputs(index).proposals, truth.boxes])
        if len(boxes):
            miner.add_image(boxes, _embed(dataset, index, boxes), find_negatives(boxes, truth, class_count))
    miner.refit()
    return miner.get_layer_state()


def find_negatives(boxes: Tensor, truth: GroundTruth, class_count: int) -> Tensor:
    """Return (R, `class_count`): whether each of (R, 4) `boxes` is a negative of each class, given `truth`."""
    is_overlapping = torch.cat([box_iou(boxes, truth.boxes) > NEGATIVE_IOU, truth.is_in_crowd(boxes)], dim=1)
    labels = torch.cat([truth.labels, truth.crowd_labels])
    return torch.zeros(len(boxes), class_count).index_add_(1, labels, is_overlapping.float()) == 0


def _embed(dataset: DetectionFeatureDataset, index: int, boxes: Tensor) -> Tensor:
    with hardware.enter_inference_mode(dataset.precision, dataset.network.device):
        rois = pool_boxes(dataset.network, dataset.get_inputs(index), boxes, dataset.network.spec.scales)
        return dataset.network.embed(rois.pooled).cpu()[rois.inverse]


def _embed_positives(dataset: DetectionFeatureDataset, max_rows: int) -> tuple[Tensor, Tensor]:
    """Return the features and labels of the ground-truth boxes. Beyond `max_rows`, only the first of each class."""
    all_labels = torch.cat([truth.labels for truth in dataset.targets])
    counts = torch.zeros(len(dataset.network.spec.classes), dtype=torch.long)
    quota = max_rows // len(counts) if len(all_labels) > max_rows else max_rows
    features, labels = [], []
    for index in dataset.iterate_indices("Positives"):
        truth = dataset.targets[index]
        if (is_selected := counts[truth.labels] < quota).any():
            features.append(_embed(dataset, index, truth.boxes[is_selected]))
            labels.append(truth.labels[is_selected])
            counts += labels[-1].bincount(minlength=len(counts))
    return torch.cat(features), torch.cat(labels)


class HardNegativeMiner:
    """Keeps one set of RoIs for all classes. Each has a sign per class: +1 positive, −1 negative, 0 unused."""

    def __init__(self, positives: Tensor, labels: Tensor, class_count: int, max_negatives: int) -> None:
        self._mean_norm = float(positives.norm(dim=1).mean().clamp(min=1e-12))
        self._features, self._signs = [self._normalize(positives)], [F.one_hot(labels, class_count).float()]
        self._solution = torch.zeros(positives.shape[1] + 1, class_count)
        self._positive_count, self._max_negatives = len(labels), max_negatives
        self.negative_count = self._new_count = 0

    def _normalize(self, features: Tensor) -> Tensor:
        return F.pad(features / self._mean_norm, (0, 1), value=BIAS)

    def add_image(self, boxes: Tensor, features: Tensor, is_negative: Tensor) -> None:
        """Add the hard negatives among an image's (R, 4) `boxes` with (R, D) `features`, where (R, K) `is_negative`."""
        features = self._normalize(features)
        margins = features @ self._solution
        rows, labels = (is_negative & (margins > HARD_MARGIN)).nonzero(as_tuple=True)
        unsuppressed = batched_nms(boxes[rows], margins[rows, labels], labels, NMS_IOU)
        signs = torch.zeros_like(margins).index_put_((rows[unsuppressed], labels[unsuppressed]), torch.tensor(-1.0))
        kept = signs.any(dim=1)
        self._features.append(features[kept])
        self._signs.append(signs[kept])
        self._new_count += int(kept.sum())
        if self._new_count > max(REFIT_INTERVAL, self.negative_count // 2):
            self.refit()

    def refit(self) -> None:
        """Solve the SVMs on the retained RoIs, and evict the easy negatives."""
        features, signs = torch.cat(self._features), torch.cat(self._signs)
        weights = signs.abs() + (POSITIVE_WEIGHT - 1) * (signs > 0)
        self._solution = solve_svms(features, features.square().sum(dim=0), signs, weights, C, self._solution, 60)
        margins = (features @ self._solution).where(signs < 0, -torch.inf)
        signs[(signs < 0) & (margins < EVICTION_MARGIN)] = 0
        hardest = margins.max(dim=1).values.argsort(descending=True, stable=True)[: self._max_negatives]
        hardest = hardest[(signs[hardest] < 0).any(dim=1)]
        kept = torch.cat([torch.arange(self._positive_count), hardest])
        self._features, self._signs = [features[kept]], [signs[kept]]
        self.negative_count, self._new_count = len(hardest), 0

    def get_layer_state(self) -> dict[str, Tensor]:
        """Return the SVMs as the state of a linear layer on unnormalized features."""
        return {"weight": self._solution[:-1].T / self._mean_norm, "bias": self._solution[-1] * BIAS}
