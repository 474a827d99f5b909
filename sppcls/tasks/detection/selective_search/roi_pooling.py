"""Projecting an image's boxes onto its feature maps, and pooling the RoIs (section 4.1 of the paper)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_area

from sppcls.data.decoding.resize import Shape, get_full_shape
from sppcls.ops.projection import project_boxes, unproject_rois
from sppcls.tasks.detection.network import Detector
from sppcls.tasks.detection.proposal_method import DetectionInputs

CANONICAL_AREA = 224**2  # pixels: the input size on which backbones are pretrained


class PooledRois(NamedTuple):
    """The U unique RoIs of R boxes. Boxes that project to the same feature map locations have one RoI."""

    pooled: Tensor  # (U, D), on the network's device
    boxes: Tensor  # (U, 4) in pixels of the original. Offsets refer to these, since the features depend on them alone
    inverse: Tensor  # (R,) the index of each box's RoI


def find_nearest_scales(boxes: Tensor, original_shape: Shape, scales: Sequence[int]) -> Tensor:
    """Return the index in `scales` at which each of (R, 4) `boxes` in `original_shape` is nearest CANONICAL_AREA."""
    areas = torch.tensor([get_full_shape(original_shape, short_side) for short_side in scales]).prod(dim=1)
    area_ratios = areas / (original_shape[0] * original_shape[1])
    return (box_area(boxes)[:, None] * area_ratios - CANONICAL_AREA).abs().argmin(dim=1)


def pool_boxes(network: Detector, inputs: DetectionInputs, boxes: Tensor, scales: Sequence[int]) -> PooledRois:
    """Pool (R, 4) `boxes` of the image `inputs` for `network`, each at the nearest of `scales`."""
    original_shape, backbone = inputs.original_shape, network.backbone
    scale_indices = find_nearest_scales(boxes, original_shape, scales)
    pooled, roi_boxes, inverse = list[Tensor](), list[Tensor](), torch.empty_like(scale_indices)
    for index in scale_indices.unique().tolist():
        shape, feature_map = get_full_shape(original_shape, scales[index]), inputs.get_features(scales[index]).maps
        axes = backbone.get_axis(shape[0], feature_map.shape[2]), backbone.get_axis(shape[1], feature_map.shape[3])
        factors = torch.tensor([shape[1] / original_shape[1], shape[0] / original_shape[0]] * 2)
        rois, indices = project_boxes(boxes[scale_indices == index] * factors, *axes).unique(dim=0, return_inverse=True)
        inverse[scale_indices == index] = indices + sum(map(len, pooled))
        pooled.append(_pool_rois(network, feature_map, rois))
        roi_boxes.append(unproject_rois(rois, *axes) / factors)
    if not pooled:  # an image may have no proposals, or only ones in crowds
        pooled, roi_boxes = [torch.empty(0, network.features, dtype=torch.bfloat16, device=network.device)], [boxes]
    return PooledRois(torch.cat(pooled) if len(pooled) > 1 else pooled[0], torch.cat(roi_boxes), inverse)


def _pool_rois(network: Detector, feature_map: Tensor, rois: Tensor) -> Tensor:
    """Return the (U, D) pyramids of (U, 4) `rois`. A context RoI has a margin of a quarter of the size, plus 1."""
    feature_map = network.standardize(feature_map.to(network.device)).bfloat16()
    pooled = network.pyramid(feature_map, F.pad(rois, (1, 0)))
    if not network.context:
        return pooled
    margin = (rois[:, 2:] - rois[:, :2]) // 4 + 1
    bottom_right = (rois[:, 2:] + margin).minimum(torch.tensor([feature_map.shape[3], feature_map.shape[2]]))
    context_rois = torch.cat([(rois[:, :2] - margin).clamp(min=0), bottom_right], dim=1)
    return torch.cat([pooled, network.context(feature_map, F.pad(context_rois, (1, 0)))], dim=1)
