"""Training and inference with a region proposal network."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sppcls.data.dataset import Dataset
from sppcls.data.decoding.resize import get_full_shape
from sppcls.models.backbones.base import Features
from sppcls.models.sppnet import measure_map_shapes
from sppcls.ops.boxes import get_image_box
from sppcls.ops.roi_align import roi_align_pyramid
from sppcls.runtime.hardware import to_device
from sppcls.tasks.detection.average_precision import Detections
from sppcls.tasks.detection.feature_dataset import count_max_objects
from sppcls.tasks.detection.inference import DetectorInference, merge_detections
from sppcls.tasks.detection.network import Detector, DetectorSpec
from sppcls.tasks.detection.proposal_method import DetectionInputs, ProposalMethod
from sppcls.tasks.detection.rpn.network import UPSAMPLING, RegionProposalNetwork, RPNOutput
from sppcls.tasks.detection.rpn.targets import PaddedTargets, build_roi_targets, compute_rpn_loss, sample_proposals

if TYPE_CHECKING:
    from sppcls.tasks.detection.module import DetectionModule

RPN_SCORE_WEIGHT = 0.4  # of a proposal's score, in a geometric mean with the head's


class RPNMethod(ProposalMethod):
    name, roi_count, demo_epochs = "learned", 64, 2
    pads_batches, backbone_bin_count = True, 1

    def build_layers(self, spec: DetectorSpec, channels: int) -> RegionProposalNetwork:
        return RegionProposalNetwork(channels, spec.width, len(spec.classes))

    def resolve_spec(self, initializer: Any, data: Dataset, config: Any) -> dict[str, Any]:
        # Every common stride divides both widths, so that padding and rounding cancel.
        (_, narrow), (_, wide) = measure_map_shapes(initializer.backbone, [(112, 224), (112, 448)])
        proposal_count = max(initializer.spec.proposals, 3 * count_max_objects(data.train))
        return {"proposals": proposal_count, "stride": 224 / (wide - narrow)}

    def sample_rois(self, module: "DetectionModule", indices: list[int]) -> tuple[Tensor, list[Tensor], Tensor]:
        network, recipe = module.network, module.recipe
        feature_maps, is_valid, targets = _collate(module, indices)
        output = network.proposer(feature_maps, is_valid)
        is_valid_point = is_valid[..., 0].repeat_interleave(UPSAMPLING, 1).repeat_interleave(UPSAMPLING, 2).flatten(1)
        is_counted = is_valid_point & ~targets.is_in_crowd(output.boxes)
        rois = sample_proposals(output, targets, is_counted, int(recipe.windows), recipe.positives)
        pooled = _pool_rois(network.spec, feature_maps, output, rois)
        return pooled, build_roi_targets(rois, targets), compute_rpn_loss(output, targets, is_counted)

    def detect(self, inference: DetectorInference, inputs: DetectionInputs) -> tuple[Detections, Tensor]:
        spec, shape, results = inference.network.spec, inputs.original_shape, []
        for short_side in inference.short_sides:
            image_boxes = get_image_box(get_full_shape(shape, short_side)), get_image_box(shape)
            results.append(detect_single_scale(inference, inputs.get_features(short_side), *image_boxes))
        detections, proposals = zip(*results, strict=True)
        return merge_detections(detections, spec.nms, spec.max_detections), torch.cat(proposals)

    def get_traceable_detect(self) -> Callable[..., tuple[Detections, Tensor]]:
        return detect_single_scale


def detect_single_scale(
    inference: DetectorInference, features: Features, resized_box: Tensor, original_box: Tensor
) -> tuple[Detections, Tensor]:
    """Return the detections and proposals of `inference` in one image's frozen `features`.

    `resized_box` and `original_box`, both (4,), cover the image in pixels of the network's input and of the results.
    """
    network, map_box = inference.network, resized_box / inference.network.spec.stride
    feature_maps = _compute_feature_map(network, features)[None]
    output = network.proposer(feature_maps)
    rois, rpn_scores = output.select_proposals(to_device(map_box, network.device), network.spec.proposals)
    scores, offsets = inference.run_head(_pool_rois(network.spec, feature_maps, output, rois[None]))
    scores = scores ** (1 - RPN_SCORE_WEIGHT) * rpn_scores.cpu() ** RPN_SCORE_WEIGHT
    proposals = rois.cpu() * (original_box[2:] / map_box[2:]).repeat(2)
    return inference.select_detections(proposals, scores, offsets, original_box), proposals


def _compute_feature_map(network: Detector, features: Features) -> Tensor:
    """Return the standardized (h, w, C) feature map of one image's frozen `features`."""
    feature_maps = network.backbone.forward_trainable(features.to(network.device), network.spec.blocks).maps
    return network.standardize(feature_maps)[0].permute(1, 2, 0)


def _pool_rois(spec: DetectorSpec, feature_maps: Tensor, output: RPNOutput, rois: Tensor) -> Tensor:
    """Return (N·R, D): the pyramids of (N, R, 4) `rois` in `output`, and their means of the backbone `feature_maps`."""
    parts = [roi_align_pyramid(output.feature_maps, rois, spec.levels), roi_align_pyramid(feature_maps, rois, (1,))]
    if spec.context:
        top_left, bottom_right = rois.split(2, dim=2)
        margin = (bottom_right - top_left) / 4 + 1
        context_rois = torch.cat([top_left - margin, bottom_right + margin], dim=2)
        parts.append(roi_align_pyramid(output.feature_maps, context_rois, spec.context))
    return torch.cat(parts, dim=2).flatten(0, 1)


def _collate(module: "DetectionModule", indices: list[int]) -> tuple[Tensor, Tensor, PaddedTargets]:
    """Return padded (N, h, w, C) feature maps, the (N, h, w, 1) mask of valid locations, and the targets."""
    network, short_side = module.network, module.get_image_size(module.progress.epoch)
    inputs = list(map(module.dataset.get_inputs, indices))
    feature_maps = [_compute_feature_map(network, image.get_features(short_side)) for image in inputs]
    height, width = (max(x.shape[axis] for x in feature_maps) for axis in range(2))

    def pad_and_stack(tensors: list[Tensor]) -> Tensor:
        return torch.stack([F.pad(x, (0, 0, 0, width - x.shape[1], 0, height - x.shape[0])) for x in tensors])

    is_valid = pad_and_stack([torch.ones(*x.shape[:2], 1, dtype=torch.bool) for x in feature_maps])
    original_boxes = torch.stack([get_image_box(image.original_shape) for image in inputs])
    resized_boxes = torch.stack([get_image_box(get_full_shape(image.original_shape, short_side)) for image in inputs])
    truths = [module.dataset.targets[index] for index in indices]
    targets = PaddedTargets.from_ground_truth(truths, original_boxes, resized_boxes / network.spec.stride)
    targets = PaddedTargets(*(to_device(tensor, network.device) for tensor in targets))
    return pad_and_stack(feature_maps), to_device(is_valid, network.device), targets
