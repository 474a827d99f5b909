"""From proposals to detections: scoring, regression and non-maximum suppression."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_area, nms

from sppcls.errors import UserError
from sppcls.ops.boxes import clip_boxes, decode_boxes
from sppcls.runtime import hardware
from sppcls.tasks.detection.average_precision import Detections
from sppcls.tasks.detection.network import Detector, Scoring
from sppcls.tasks.detection.proposal_method import DetectionInputs

MIN_SCORE = 0.005
MIN_MARGIN = -1.5  # the equivalent for SVMs
PRE_NMS_FACTOR = 10  # NMS receives at most this multiple of max_detections


@dataclass(frozen=True)
class DetectorInference:
    """Runs one detector, in eval mode. Options that are None follow its spec."""

    network: Detector
    precision: str = "auto"
    scoring: Scoring | None = None
    regression: bool = True
    scales: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.scoring == "svm" and self.network.svms is None:
            raise UserError("scoring=svm needs a detector that was trained with recipe.scoring=svm.")

    @property
    def short_sides(self) -> tuple[int, ...]:
        return self.scales or self.network.spec.scales

    def detect(self, inputs: DetectionInputs) -> tuple[Detections, Tensor]:
        """Return the detections in the image `inputs` by descending score, and its (R, 4) proposals, on the CPU."""
        with hardware.enter_inference_mode(self.precision, self.network.device):
            return self.network.spec.method.detect(self, inputs)

    def select_detections(self, boxes: Tensor, scores: Tensor, offsets: Tensor, image_box: Tensor) -> Detections:
        """Apply (R, K, 4) `offsets` to (R, 4) `boxes`, clip to `image_box`, and run NMS on the top (R, K) `scores`."""
        spec, class_count = self.network.spec, scores.shape[1]
        top_scores, indices = scores.flatten().topk(torch.sym_min(PRE_NMS_FACTOR * spec.max_detections, scores.numel()))
        rows, labels = indices // class_count, indices % class_count
        boxes = decode_boxes(boxes[rows], offsets[rows, labels]) if self.regression else boxes[rows]
        boxes = clip_boxes(boxes, image_box)
        detections = Detections(boxes, top_scores, labels).take((top_scores >= MIN_SCORE) & (box_area(boxes) > 0))
        return apply_nms(detections, spec.nms, spec.max_detections, image_box[2:].max())

    def run_head(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Return scores (R, K) and offsets (R, K, 4) on the CPU, for (R, D) `pooled` features and K classes."""
        network = self.network
        embedded = network.embed(pooled)
        logits, offsets = network.classify_embedded(embedded)
        scores = logits.softmax(dim=1)[:, :-1]
        offsets = offsets[:, None].expand(*scores.shape, 4)
        if network.ridge is not None:
            offsets = network.ridge(network.cast_for_head(pooled)).float().view(*scores.shape, 4)
        if network.svms is not None and self.scoring != "softmax":
            with torch.autocast(pooled.device.type, enabled=False):
                margins = network.svms(embedded)
            scores = (2 * margins).sigmoid() * (margins > MIN_MARGIN)
        return scores.cpu(), offsets.cpu()


def apply_nms(detections: Detections, threshold: float, max_count: int, extent: Tensor) -> Detections:
    """Return up to `max_count` `detections` after per-class NMS at IoU `threshold`. No coordinate exceeds `extent`.

    `batched_nms` branches on the number of boxes, so it cannot be exported.
    """
    shifted_boxes = detections.boxes / extent + detections.labels[:, None]
    return detections.take(nms(shifted_boxes, detections.scores, threshold)[:max_count])


def merge_detections(results: Sequence[Detections], threshold: float, max_count: int) -> Detections:
    """Return up to `max_count` detections by NMS at `threshold` on the union of an image's `results` (section 4.4)."""
    if len(results) == 1:
        return results[0]
    union = Detections(*map(torch.cat, zip(*results, strict=True)))
    return apply_nms(union, threshold, max_count, F.pad(union.boxes.flatten(), (0, 1), value=1).max())


class DetectorEnsemble:
    """One or more detectors of the same classes, which run independently."""

    def __init__(self, members: Sequence[DetectorInference]) -> None:
        self.members, self.spec = members, members[0].network.spec
        self.task = members[0].network.task

    def combine(self, results: Sequence[Detections]) -> Detections:
        """Merge the members' `results` for one image."""
        return merge_detections(results, self.spec.nms, max(x.network.spec.max_detections for x in self.members))
