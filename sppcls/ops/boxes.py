"""Box geometry that torchvision lacks. A box is x1, y1, x2, y2 in 0-based pixel edges of the upright original.

Its width is therefore x2 − x1, which equals x2 − x1 + 1 in VOC's 1-based, inclusive coordinates.
"""

import math

import torch
from torch import Tensor
from torchvision.ops import box_area, box_iou

MAX_LOG_SCALE = math.log(8)  # limits the change of width or height in one regression step
BOX_OFFSET_SCALES = (0.1, 0.1, 0.2, 0.2)  # typical magnitudes of the offsets; heads predict in these units


def compute_intersection_over_area(boxes: Tensor, regions: Tensor) -> Tensor:
    """Return (R, Q): the fraction of each of the (R, 4) `boxes` that lies in each of the (Q, 4) `regions`."""
    return _compute_intersection(boxes[:, None], regions) / box_area(boxes)[:, None]


def compute_max_iou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each of the (R, 4) boxes `first`, the maximum IoU with the (Q, 4) boxes `second` and its index.

    Both results are (R,), and zero if `second` is empty.
    """
    if len(second) == 0:
        return first.new_zeros(len(first)), first.new_zeros(len(first), dtype=torch.long)
    return tuple(box_iou(first, second).max(dim=1))


def clip_boxes(boxes: Tensor, image_boxes: Tensor) -> Tensor:
    """Clip (…, 4) `boxes` to (…, 4) `image_boxes`, whose x1 and y1 are 0. The two broadcast."""
    return boxes.clamp(min=0).minimum(torch.cat([image_boxes[..., 2:]] * 2, dim=-1))


def get_image_box(shape: tuple[int, int]) -> Tensor:
    """Return the (4,) box that covers an image of `shape` (height, width)."""
    return torch.tensor([0.0, 0.0, shape[1], shape[0]])


def encode_boxes(references: Tensor, targets: Tensor) -> Tensor:
    """Return R-CNN's (…, 4) regression offsets from the boxes `references` to the boxes `targets`.

    They are the shift of the center in units of the reference's size, and the log ratios of width and height.
    """
    (center, size), (target_center, target_size) = _to_center_and_size(references), _to_center_and_size(targets)
    return torch.cat([(target_center - center) / size, (target_size / size).log()], dim=-1)


def decode_boxes(references: Tensor, offsets: Tensor) -> Tensor:
    """Apply (…, 4) `offsets` to the boxes `references`. This is the inverse of `encode_boxes`."""
    center, size = _to_center_and_size(references)
    center = center + offsets[..., :2] * size
    half_size = size * offsets[..., 2:].clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp() / 2
    return torch.cat([center - half_size, center + half_size], dim=-1)


def compute_paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the elementwise IoU of the (…, 4) boxes `first` and `second`, which broadcast. Two empty boxes give 0."""
    intersection = _compute_intersection(first, second)
    union = _compute_area(*first.split(2, dim=-1)) + _compute_area(*second.split(2, dim=-1)) - intersection
    return intersection / union.clamp(min=1e-12)


def compute_offset_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the (R,) IoU of the boxes decoded from the (R, 4) offsets `first` and `second`.

    Both apply to the same reference box, on which the IoU does not depend.
    """
    return compute_paired_iou(*(decode_boxes(first.new_tensor([0, 0, 1, 1]), offsets) for offsets in (first, second)))


def _compute_intersection(first: Tensor, second: Tensor) -> Tensor:
    return _compute_area(first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:]))


def _compute_area(top_left: Tensor, bottom_right: Tensor) -> Tensor:
    width, height = (bottom_right - top_left).clamp(min=0).unbind(-1)
    return width * height


def _to_center_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
