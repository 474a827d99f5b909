"""An anchor-free region proposal network: a few convolutions, then a box and class scores at each point.

N counts images, P points and K classes. Boxes are x1, y1, x2, y2 on the feature map, where location j spans j to j + 1.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import nms

from sppcls.ops.boxes import clip_boxes

DILATIONS = (1, 2, 4)  # a receptive field of 15 locations
UPSAMPLING = 2  # points per location and axis, so that an object smaller than the stride still has a point
INITIAL_DISTANCE, MAX_DISTANCE = 4.0, 200.0  # locations, from a point to an edge of its box
PRIOR_PROBABILITY = 0.01  # the initial score, since nearly every point is background
DROPOUT = 0.1  # of whole channels
PRE_NMS_FACTOR = 5  # NMS receives at most this multiple of the proposal count
NMS_IOU = 0.7


class RPNOutput(NamedTuple):
    feature_maps: Tensor  # (N, h, w, width), from which RoIs are pooled
    boxes: Tensor  # (N, P, 4), in row-major order
    logits: Tensor  # (N, P, K)

    @property
    def grid_shape(self) -> tuple[int, int]:
        """The rows and columns of points."""
        return self.feature_maps.shape[1] * UPSAMPLING, self.feature_maps.shape[2] * UPSAMPLING

    def select_proposals(self, image_box: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return up to `count` (R, 4) proposals of the first image, clipped to `image_box`, and their (R, K) scores."""
        logits = self.logits[0]
        top_logits, indices = logits.amax(dim=1).topk(torch.sym_min(PRE_NMS_FACTOR * count, logits.shape[0]))
        boxes = clip_boxes(self.boxes[0, indices], image_box)
        kept = nms(boxes, top_logits, NMS_IOU)[:count]
        return boxes[kept], logits[indices[kept]].sigmoid()


def _decode_distances(distances: Tensor) -> Tensor:
    """Convert (N, rows, columns, 4) `distances` to the left, top, right and bottom edges into boxes."""
    y, x = ((torch.arange(size, device=distances.device) + 0.5) / UPSAMPLING for size in distances.shape[1:3])
    left, top, right, bottom = distances.unbind(3)
    return torch.stack([x - left, y[:, None] - top, x + right, y[:, None] + bottom], dim=3)


class RegionProposalNetwork(nn.Module):
    def __init__(self, channels: int, width: int, class_count: int) -> None:
        super().__init__()
        self.narrow = nn.Linear(channels, width)  # the input projection; this name and `reach` are in checkpoints
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(len(DILATIONS) + 1))
        self.convolutions = nn.ModuleList(nn.Conv2d(width, width, 3, padding=d, dilation=d) for d in DILATIONS)
        self.reach = nn.Linear(width, 4 * UPSAMPLING**2)  # the box regressor: log distances to the four edges
        self.classifier = nn.Linear(width, class_count * UPSAMPLING**2)  # a class's rows are contiguous
        for layer, bias in ((self.reach, math.log(INITIAL_DISTANCE)), (self.classifier, math.log(PRIOR_PROBABILITY))):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.constant_(layer.bias, bias)
        self.to(memory_format=torch.channels_last)

    def forward(self, feature_maps: Tensor, is_valid: Tensor | float = 1.0) -> RPNOutput:
        """Run on (N, h, w, C) `feature_maps`. Padding, where (N, h, w, 1) `is_valid` is 0, changes no result."""
        x = F.dropout2d(feature_maps.permute(0, 3, 1, 2), DROPOUT, self.training).permute(0, 2, 3, 1)
        x = self.narrow(x).float()
        for norm, convolution in zip(self.norms, self.convolutions, strict=False):
            x = x + convolution((F.gelu(norm(x)) * is_valid).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        x = self.norms[-1](x) * is_valid
        with torch.autocast(x.device.type, enabled=False):  # bfloat16 would move an edge by pixels, and tie scores
            activations = F.gelu(x)
            distances, logits = (
                F.pixel_shuffle(layer(activations).permute(0, 3, 1, 2), UPSAMPLING).permute(0, 2, 3, 1)
                for layer in (self.reach, self.classifier)
            )
        boxes = _decode_distances(distances.clamp(max=math.log(MAX_DISTANCE)).exp())
        return RPNOutput(x, boxes.flatten(1, 2), logits.flatten(1, 2))
