"""The RPN's label assignment and loss, and the sampling of the head's training RoIs.

Shapes and box coordinates are those of `rpn.network`, with G objects and Q crowd regions per image.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import generalized_box_iou_loss

from sppcls.ops.boxes import clip_boxes, compute_paired_iou, decode_boxes, encode_boxes
from sppcls.tasks.detection.average_precision import GroundTruth
from sppcls.tasks.detection.rpn.network import UPSAMPLING, RPNOutput
from sppcls.tasks.detection.task import JITTER_STD

GRID_SIZE, GRID_EXTENT = 7, 0.8  # an object's candidate points: their number per axis, and the fraction that they span
TOP_K = 9  # candidates per object that become positives
BOX_WEIGHT = 2.0
MIN_ROI_SIZE = 0.1  # feature map locations


class PaddedTargets(NamedTuple):
    """The ground truth of a batch, padded with empty boxes."""

    image_boxes: Tensor  # (N, 4): each whole image
    boxes: Tensor  # (N, G, 4)
    labels: Tensor  # (N, G)
    crowds: Tensor  # (N, Q, 4)

    @classmethod
    def from_ground_truth(cls, truths: Sequence[GroundTruth], original_boxes: Tensor, image_boxes: Tensor) -> Self:
        """Rescale `truths` from (N, 4) `original_boxes` in pixels to (N, 4) `image_boxes` on the feature maps."""
        factors = (image_boxes[:, 2:] / original_boxes[:, 2:]).repeat(1, 2)[:, None]

        def pad(parts: list[Tensor]) -> Tensor:  # to at least one row
            return pad_sequence([*parts, parts[0].new_zeros(1, *parts[0].shape[1:])], batch_first=True)[:-1]

        boxes, labels, crowds = (pad([getattr(x, name) for x in truths]) for name in ("boxes", "labels", "crowds"))
        return cls(image_boxes, boxes * factors, labels, crowds * factors)

    @property
    def is_valid(self) -> Tensor:
        return self.boxes[..., 2] > 0

    def is_in_crowd(self, boxes: Tensor) -> Tensor:
        """Return (N, R): whether the center of each of (N, R, 4) `boxes` lies in a crowd of unannotated objects."""
        centers, crowds = (boxes[:, :, None, :2] + boxes[:, :, None, 2:]) / 2, self.crowds[:, None]
        return ((crowds[..., :2] < centers) & (centers < crowds[..., 2:])).all(dim=3).any(dim=2)


def _gather_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Return the (N, B, D) entries of an (N, A, D) `table` at (N, B) `rows`."""
    return table.gather(1, rows[..., None].expand(-1, -1, table.shape[2]))


@torch.no_grad()
def assign_points(output: RPNOutput, targets: PaddedTargets) -> tuple[Tensor, Tensor]:
    """Return the IoU (0 for background) and the index of the object in `targets` for each point of `output`, (N, P).

    Every object, of any size, gets its central points with the highest task alignment, as in TOOD (Feng et al., 2021).
    """
    (rows, columns), boxes = output.grid_shape, targets.boxes[:, :, None] * UPSAMPLING
    steps = torch.arange(GRID_SIZE, device=boxes.device) - GRID_SIZE // 2
    center, size = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    spacing = (size * GRID_EXTENT / GRID_SIZE).clamp(min=1)
    x, y = (center + torch.cartesian_prod(steps, steps) * spacing).floor().unbind(3)
    distances = (torch.stack([x, y], dim=3) + 0.5 - center).abs() / (size / 2).clamp(min=0.51)
    is_inside = (distances < 1).all(dim=3) & targets.is_valid[..., None]
    points = (y.clamp(0, rows - 1) * columns + x.clamp(0, columns - 1)).long().flatten(1)

    ious = compute_paired_iou(targets.boxes[:, :, None], _gather_rows(output.boxes, points).view(*x.shape, 4))
    logit_indices = points * output.logits.shape[2] + targets.labels.repeat_interleave(GRID_SIZE**2, dim=1)
    scores = output.logits.flatten(1).gather(1, logit_indices).sigmoid().view_as(x)
    alignment = (scores.sqrt() * ious**4 + 1e-12) * (-distances.square().sum(dim=3)).exp() * is_inside
    is_positive = is_inside & (alignment >= alignment.topk(TOP_K).values[..., -1:])

    # A point that is selected for several objects is assigned to the one with the highest IoU.
    ious = ((ious + 1e-6) * is_positive).flatten(1)
    max_ious = ious.new_zeros(output.boxes.shape[:2]).scatter_reduce(1, points, ious, "amax")
    candidates = torch.arange(ious.shape[1], device=ious.device) * (ious == max_ious.gather(1, points))
    matches = torch.zeros_like(max_ious, dtype=torch.long).scatter_reduce(1, points, candidates, "amax")
    return max_ious, matches // GRID_SIZE**2


def compute_rpn_loss(output: RPNOutput, targets: PaddedTargets, is_counted: Tensor) -> Tensor:
    """Return the quality focal loss (Li et al., 2020) plus the GIoU loss of `output` against `targets`.

    Background points contribute only where (N, P) `is_counted`.
    """
    ious, matches = assign_points(output, targets)
    labels = targets.labels.gather(1, matches)
    soft_labels = torch.zeros_like(output.logits).scatter(2, labels[..., None], ious[..., None])
    losses = F.binary_cross_entropy_with_logits(output.logits, soft_labels, reduction="none")
    losses = (losses * (output.logits.sigmoid() - soft_labels).square()).sum(dim=2) * (is_counted | (ious > 0))
    images, points = ious.nonzero(as_tuple=True)
    box_losses = generalized_box_iou_loss(output.boxes[images, points], targets.boxes[images, matches[images, points]])
    return (losses.sum() + BOX_WEIGHT * (box_losses * ious[images, points]).sum()) / ious.sum().clamp(min=1)


@torch.no_grad()
def sample_proposals(
    output: RPNOutput, targets: PaddedTargets, is_counted: Tensor, roi_count: int, fraction: float
) -> Tensor:
    """Return (N, R, 4) training RoIs, with R up to `roi_count`. A `fraction` are jittered boxes of `targets`.

    The others are boxes of `output` where (N, P) `is_counted`, sampled in proportion to their scores.
    """
    jitter_count = round(fraction * roi_count)
    scores = output.logits.amax(dim=2).sigmoid() * is_counted
    keys = scores / torch.empty_like(is_counted, dtype=torch.float32).exponential_()
    proposals = _gather_rows(output.boxes, keys.topk(min(roi_count - jitter_count, keys.shape[1])).indices)
    indices = torch.rand(len(keys), jitter_count, device=keys.device) * targets.is_valid.sum(dim=1, keepdim=True)
    gt_boxes = _gather_rows(targets.boxes, indices.long())
    offsets = torch.stack([torch.randn_like(indices) * std for std in JITTER_STD], dim=2)
    boxes = clip_boxes(torch.cat([proposals, decode_boxes(gt_boxes, offsets)], dim=1), targets.image_boxes[:, None])
    return torch.cat([boxes[..., :2], boxes[..., 2:].maximum(boxes[..., :2] + MIN_ROI_SIZE)], dim=2)


def build_roi_targets(rois: Tensor, targets: PaddedTargets) -> list[Tensor]:
    """Match (N, R, 4) `rois` with `targets`, and return the N·R targets of `DetectionTask.compute_loss`."""
    ious, matches = compute_paired_iou(rois[:, :, None], targets.boxes[:, None]).max(dim=2)
    matched_boxes = _gather_rows(targets.boxes, matches).where(ious[..., None] > 0, rois)
    return [x.flatten(0, 1) for x in (targets.labels.gather(1, matches), ious, encode_boxes(rois, matched_boxes))]
