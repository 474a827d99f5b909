"""The detector's network: a frozen backbone, a proposal method, and a head on the pyramids of RoIs."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from sppcls.models.backbones.base import Backbone
from sppcls.models.sppnet import ModelSpec, SPPBase, build_hidden_layers
from sppcls.ops.boxes import BOX_OFFSET_SCALES
from sppcls.ops.pyramid import SpatialPyramidPool
from sppcls.tasks.detection.proposal_method import ProposalMethod, create_proposal_method
from sppcls.tasks.detection.task import DetectionTask

Scoring = Literal["softmax", "svm"]
Regressor = Literal["head", "ridge"]

MAX_STRIDE = 16  # pixels, as in ZF-5's conv5: a coarser feature map cannot resolve small objects


@dataclass(frozen=True)
class DetectorSpec(ModelSpec):
    scales: tuple[int, ...] = (448,)  # short sides
    context: tuple[int, ...] = ()  # the levels of a second pyramid, over an enlarged RoI
    layer_norm: bool = False  # in each hidden layer
    density: int = 0  # of selective search: an index of search.SEARCHES
    proposals: int = 0  # the RPN's maximum per image; 0 for selective search
    width: int = 0  # the RPN's channel count
    stride: float = 0.0  # pixels per feature map location, which is the unit of the RPN's boxes
    blocks: int = 0  # the number of final backbone blocks that are trained with the RPN
    scoring: Scoring = "softmax"  # "svm" once there are SVMs
    regressor: Regressor = "head"  # "ridge" once there are ridge regressors
    nms: float = 0.3  # the IoU above which the lower-scoring of two boxes is suppressed
    max_detections: int = 100  # per image
    category_ids: tuple[int | str, ...] = ()  # of the classes, for COCO results

    task: str = "boxes"

    kind = "detector"

    @property
    def method(self) -> ProposalMethod:
        return create_proposal_method(bool(self.proposals), self.density)

    def build_backbone(self) -> Backbone:
        return self._build_backbone(MAX_STRIDE)


@dataclass(frozen=True)
class DetectorCalibration:
    threshold: float = 0.5  # the minimum score of a displayed detection


class Detector(SPPBase):
    """Maps pooled RoIs (R, D) to logits (R, K + 1) of K classes and then the background, and box offsets (R, 4)."""

    spec_type = DetectorSpec
    calibration_type = DetectorCalibration
    spec: DetectorSpec
    calibration: DetectorCalibration
    map_mean: Tensor
    map_std: Tensor

    def __init__(self, spec: DetectorSpec, backbone: Backbone | None = None) -> None:
        super().__init__(spec, backbone)
        self.backbone.requires_grad_(False).eval()
        channels, class_count = self.backbone.channels, len(spec.classes)
        self.register_buffer("map_mean", torch.zeros(channels, 1, 1))
        self.register_buffer("map_std", torch.ones(channels, 1, 1))
        self.context = SpatialPyramidPool(spec.context, spec.pool) if spec.context else None
        pyramids = [pyramid for pyramid in (self.pyramid, self.context) if pyramid]
        pyramid_width = sum(pyramid.out_features(spec.width or channels) for pyramid in pyramids)
        self.features = pyramid_width + channels * spec.method.backbone_bin_count
        self.proposer: Any = spec.method.build_layers(spec, channels)  # the region proposal network, or None
        nn.ModuleList(self.backbone.get_top_blocks(spec.blocks)).requires_grad_()
        self.hidden = build_hidden_layers(self.features, spec, class_count + 1)
        if spec.layer_norm:
            for block, width in zip(self.hidden, spec.hidden, strict=True):
                block.insert(1, nn.LayerNorm(width))  # type: ignore[operator]
        width = (self.features, *spec.hidden)[-1]
        self.classifier, self.offsets = nn.Linear(width, class_count + 1), nn.Linear(width, 4)
        for layer, std in ((self.classifier, 0.01), (self.offsets, 0.001)):  # the first is the paper's
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)
        self.svms = nn.Linear(width, class_count) if spec.scoring == "svm" else None
        self.ridge = nn.Linear(self.features, 4 * class_count) if spec.regressor == "ridge" else None

    @property
    def task(self) -> DetectionTask:
        return DetectionTask(self.spec.classes, self.calibration.threshold)

    def standardize(self, feature_maps: Tensor) -> Tensor:
        """Return the backbone's (N, C, h, w) `feature_maps`, standardized per channel."""
        return (feature_maps - self.map_mean) / self.map_std

    @torch.no_grad()
    def load_matching_weights(self, source: "Detector") -> None:
        """Copy the layers of `source`, which has this architecture. Classes are matched by name; background is last."""
        state, source_state = self.state_dict(), source.state_dict()
        indices, source_indices = self.task.class_to_index, source.task.class_to_index
        pairs = [(index, source_indices[name]) for name, index in indices.items() if name in source_indices]
        for name in state.keys() & source_state.keys():
            if "classifier." not in name:
                state[name].copy_(source_state[name])
                continue
            has_background = name.startswith("classifier.")
            rows = state[name].unflatten(0, (len(indices) + has_background, -1))
            source_rows = source_state[name].unflatten(0, (len(source_indices) + has_background, -1))
            for index, source_index in pairs + [(-1, -1)] * has_background:
                rows[index] = source_rows[source_index]

    def embed(self, pooled: Tensor) -> Tensor:
        """Return the last hidden layer's float32 activations for (R, D) `pooled` features."""
        return self.hidden(self.cast_for_head(pooled)).float()

    def cast_for_head(self, pooled: Tensor) -> Tensor:
        """Return bfloat16 `pooled` features in a dtype that the head accepts."""
        return pooled if torch.is_autocast_enabled(pooled.device.type) else pooled.float()

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        return self.classify_embedded(self.embed(pooled))

    def classify_embedded(self, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and box offsets for `embedded`, the result of `embed`."""
        with torch.autocast(embedded.device.type, enabled=False):  # bfloat16 logits would often tie
            return self.classifier(embedded), self.offsets(embedded) * embedded.new_tensor(BOX_OFFSET_SCALES)
