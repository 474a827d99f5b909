"""SPP-net: a backbone, spatial pyramid pooling and a fully connected head."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sppcls.data.decoding.pixel_range import PixelRange
from sppcls.data.decoding.resize import MAX_ASPECT, Shape, get_full_shape
from sppcls.errors import UserError
from sppcls.models.backbones.base import Backbone, Features, eval_mode
from sppcls.models.backbones.paper import Norm, PaperBackbone
from sppcls.ops.bins import BinRule, PoolMode, check_no_empty_bin
from sppcls.ops.pyramid import SpatialPyramidPool
from sppcls.tasks import get_task_type

if TYPE_CHECKING:
    from sppcls.tasks.base import Task
    from sppcls.tasks.classification.task import ClassificationTask

FEATURE_NORM = 20.0  # the L2 norm of normalized features, so that one learning rate suits every backbone
VARIANCE_FLOOR = 0.05  # as a fraction of the mean variance; limits the gain of a near-constant channel
MAX_HEAD_PARAMETERS = 2_000_000_000


@dataclass(frozen=True)
class ModelSpec:
    """The architecture and classes of a model of any task. The field names are those that checkpoints store."""

    family: Literal["paper", "timm", "own"]  # "own" is a custom backbone
    name: str
    classes: tuple[str, ...]
    levels: tuple[int, ...]
    pool: PoolMode = "max"
    bins: BinRule = "adaptive"
    norm: Norm = "batch"  # the normalization layer of the paper's backbones
    hidden: tuple[int, ...] = ()  # the widths of the head's hidden layers
    dropout: float = 0.0
    pixel_range: PixelRange = PixelRange()  # noqa: RUF009  (it is frozen)
    task: str = "single_label"  # the key in the task registry

    kind: ClassVar[str]

    def build_backbone(self) -> Backbone:
        return self._build_backbone(max_stride=None)

    def _build_backbone(self, max_stride: int | None) -> Backbone:
        if ":" in self.name:  # loading a checkpoint must not download anything
            raise UserError(f"{self.name} is not a timm model.")
        if self.family == "own":
            raise UserError(
                f"This model's backbone is a custom {self.name}, and a checkpoint contains no code. "
                "Load it in Python, with sppcls.load(checkpoint, backbone=…)."
            )
        return build_backbone(self.family, self.name, self.norm, max_stride=max_stride)


@dataclass(frozen=True)
class ClassifierSpec(ModelSpec):
    """The spec of a classifier. Sizes are in pixels."""

    normalise_features: bool = False  # L2-normalize the pre-logits to FEATURE_NORM
    crop_size: int = 224
    short_side: int = 256
    flip: bool = True  # whether labels are invariant to a horizontal flip, which test-time views may then use
    bin_norm: float | None = None  # the epsilon of a LayerNorm over each bin's channels, if there is one
    summary: bool = False  # whether to append the global feature: the class token, or else the global average
    textures: tuple[int, ...] = ()  # the blocks whose per-channel mean and standard deviation are appended
    standardise: bool = False  # standardize the pooled features with the training set's statistics
    prototypes: int = 0  # the number of prototypes for out-of-distribution (OOD) detection
    recipe: str = ""  # the name of the training recipe

    kind = "classifier"

    def build_backbone(self) -> Backbone:
        backbone = super().build_backbone()
        backbone.register_feature_hooks(self.textures)
        return backbone

    def get_crop_size(self, short_side: int) -> int:
        """Return the crop size for images that are resized to `short_side`, keeping the spec's crop ratio."""
        return round(short_side * self.crop_size / self.short_side)


@dataclass(frozen=True)
class ClassifierCalibration:
    """The values that are fitted on validation images. The field names are those that checkpoints store."""

    temperature: float = 1.0  # divides the logits
    thresholds: tuple[float, ...] = ()  # per-class decision thresholds, if the task has any
    view: Literal["full", "center"] = "full"  # the default test-time view
    familiar_from: float | None = None  # the out-of-distribution threshold, on the cosine to the nearest prototype


def check_same_fields(specs: Sequence[ModelSpec], *names: str) -> None:
    """Raise UserError unless all `specs` have equal values in the fields `names`."""
    for field in names:
        if any(getattr(spec, field) != getattr(specs[0], field) for spec in specs):
            raise UserError(f"These checkpoints differ in their {field}, so they cannot be combined.")


def build_backbone(
    family: str, name: str, norm: Norm = "batch", pretrained: bool | Path = False, max_stride: int | None = None
) -> Backbone:
    """Return the backbone `name` of `family`, "paper" (with `norm` layers) or "timm". `pretrained` may be a weights
    file.

    With `max_stride`, in pixels, a timm model is truncated after its last stage whose stride is at most that.
    """
    if family == "paper":
        return PaperBackbone(name, norm)
    from sppcls.models.backbones.timm_backbone import TimmBackbone  # timm takes seconds to import

    return TimmBackbone(name, pretrained, max_stride)


def measure_map_shapes(backbone: Backbone, shapes: Iterable[Shape]) -> list[Shape]:
    """Return `backbone`'s feature map (h, w) for each (H, W) of `shapes`. Raises UserError if one is unsupported."""
    map_shapes = []
    for height, width in shapes:
        try:
            with eval_mode(backbone), torch.no_grad():
                feature_maps = backbone(backbone.make_dummy_input((height, width)))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise UserError(
                f"The backbone cannot take {height}×{width} images ({str(error).partition(chr(10))[0]}). "
                "Raise sampler.sizes or short_side if that is too small, or choose a model that takes variable sizes."
            ) from error
        map_shapes.append((feature_maps.shape[2], feature_maps.shape[3]))
    return map_shapes


def check_accepts_full_images(backbone: Backbone, short_side: int) -> None:
    """Raise UserError unless `backbone` accepts common, irregular and extreme aspect ratios at `short_side`."""
    measure_map_shapes(backbone, [get_full_shape(shape, short_side) for shape in ((3, 4), (7, 6), (1, MAX_ASPECT))])


def check_bins(map_shapes: Iterable[Shape], levels: tuple[int, ...], bins: BinRule) -> None:
    """Raise UserError if the rule `bins` gives an empty bin at any of `levels` for an (h, w) of `map_shapes`."""
    try:
        for height, width in map_shapes:
            check_no_empty_bin(height, width, levels, bins)
    except ValueError as error:
        raise UserError(f"spp.bins={bins} with spp.levels={list(levels)}: {error}.") from error


def get_default_levels(map_size: int) -> tuple[int, ...]:
    """Return the pyramid levels for a feature map of `map_size`: up to 3×3, with bins at least two locations wide."""
    return tuple(level for level in (1, 2, 3) if level == 1 or 2 * level <= map_size)


def build_hidden_layers(in_features: int, spec: ModelSpec, out_features: int) -> nn.Sequential:
    """Return the layers of `spec.hidden`, between `in_features` and a final linear layer with `out_features`."""
    layers = list(pairwise([in_features, *spec.hidden, out_features]))
    if (parameter_count := sum(map(math.prod, layers))) > MAX_HEAD_PARAMETERS:
        raise UserError(f"The head would have {parameter_count:,} parameters. Lower spp.levels or model.hidden.")
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(*layer), nn.ReLU(), nn.Dropout(spec.dropout)) for layer in layers[:-1])
    )


class SPPBase(nn.Module):
    """The input normalization, backbone and pyramid pooling, to which a subclass adds a head."""

    spec_type: ClassVar[type[ModelSpec]] = ModelSpec
    calibration_type: ClassVar[type[Any]]
    mean: Tensor
    std: Tensor

    def __init__(self, spec: ModelSpec, backbone: Backbone | None = None) -> None:
        super().__init__()
        self.spec, self.calibration = spec, self.calibration_type()
        self.backbone = backbone or spec.build_backbone()
        self.register_buffer("mean", torch.tensor(self.backbone.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(self.backbone.std).view(3, 1, 1))
        self.pyramid = SpatialPyramidPool(spec.levels, spec.pool, spec.bins)
        self.backbone.to(memory_format=torch.channels_last)

    @classmethod
    def parse_stored_spec(cls, stored: dict[str, Any]) -> tuple[Any, Any]:
        """Return the spec and the calibration in `stored`, which is what `get_stored_spec` returned."""
        names = {field.name for field in fields(cls.calibration_type)}
        spec = {name: value for name, value in stored.items() if name not in names}
        calibration = cls.calibration_type(**{name: stored[name] for name in names & stored.keys()})
        spec["pixel_range"] = PixelRange(**stored["pixel_range"])
        return cls.spec_type(**spec), calibration

    def get_stored_spec(self) -> dict[str, Any]:
        """Return a checkpoint's `spec`: the fields of `self.spec` and of `self.calibration`, as plain containers."""
        return asdict(self.spec) | asdict(self.calibration)

    @property
    def task(self) -> "Task":
        raise NotImplementedError

    @property
    def classes(self) -> list[str]:
        return list(self.spec.classes)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def normalize_images(self, images: Tensor) -> Tensor:
        """Return `images` (N, 3, H, W), RGB in [0, 1], with the backbone's normalization and memory format."""
        images = torch.addcmul(-self.mean / self.std, images, 1 / self.std)
        return images.contiguous(memory_format=torch.channels_last)

    def compute_feature_maps(self, images: Tensor) -> Tensor:
        """Return the backbone's output (N, C, h, w) for `images` (N, 3, H, W), RGB in [0, 1]."""
        return self.backbone(self.normalize_images(images))


class SPPNet(SPPBase):
    """Maps RGB images (N, 3, H, W) in [0, 1], of any size, to calibrated logits (N, classes).

    `forward` is `forward_features`, `pool`, `forward_pre_logits` and `classify`, in that order.
    """

    spec_type = ClassifierSpec
    calibration_type = ClassifierCalibration
    spec: ClassifierSpec
    calibration: ClassifierCalibration
    feature_mean: Tensor
    feature_scale: Tensor
    prototypes: Tensor

    def __init__(self, spec: ClassifierSpec, backbone: Backbone | None = None) -> None:
        """The `backbone` is built from `spec` unless given."""
        super().__init__(spec, backbone)
        self.backbone.register_feature_hooks(spec.textures)
        channels = self.backbone.channels
        # The branches of the pooled features: pyramid, global feature and block statistics.
        self.branch_widths = [
            self.pyramid.out_features(channels),
            channels * spec.summary,
            self.backbone.statistics_width,
        ]
        pooled_width = sum(self.branch_widths)
        self.bin_norm = nn.LayerNorm(channels, spec.bin_norm) if spec.bin_norm else None
        if self.bin_norm and (pretrained_norm := self.backbone.pooled_norm) and not self.mean.is_meta:
            self.bin_norm.load_state_dict(pretrained_norm.state_dict())
        self.hidden = build_hidden_layers(pooled_width, spec, self.task.output_width)
        self.classifier = nn.Linear((pooled_width, *spec.hidden)[-1], self.task.output_width)
        if spec.standardise:
            self.register_buffer("feature_mean", torch.zeros(pooled_width))
            self.register_buffer("feature_scale", torch.ones(pooled_width))
        if spec.prototypes:
            width = pooled_width if spec.standardise else self.classifier.in_features
            self.register_buffer("prototypes", torch.zeros(spec.prototypes, width))

    @property
    def task(self) -> "ClassificationTask":
        return get_task_type(self.spec.task)(self.spec.classes, self.calibration.thresholds)

    def forward_features(self, images: Tensor) -> Features:
        """Return the backbone's features of `images` (N, 3, H, W), RGB in [0, 1]."""
        return self.backbone.forward_frozen(self.normalize_images(images))

    def pool(self, features: Features, rois: Tensor | None = None) -> Tensor:
        """Return `features` pooled to (N, D), or to (R, D) for `rois` (R, 5) in the format of `pool_windows`.

        The RoIs of one image share its global feature and block statistics.
        """
        feature_maps, tokens, block_statistics = features
        pooled = self._normalize_bins(self.pyramid(feature_maps, rois), self.spec.levels * self.pyramid.pyramid_count)
        branches = [block_statistics] if self.spec.textures else []
        if self.spec.summary:
            global_feature = tokens[:, 0] if self.backbone.has_class_token else feature_maps.mean(dim=(2, 3))
            branches.insert(0, self._normalize_bins(global_feature, (1,)))
        if rois is not None:
            batch_indices = rois[:, 0].to(feature_maps.device, non_blocking=feature_maps.is_cuda)
            branches = [branch[batch_indices] for branch in branches]
        return torch.cat([pooled, *branches], dim=1) if branches else pooled

    def _normalize_bins(self, pooled: Tensor, levels: tuple[int, ...]) -> Tensor:
        if not self.bin_norm:
            return pooled
        grids = pooled.split([self.backbone.channels * level**2 for level in levels], 1)
        bins = (self.bin_norm(grid.float().unflatten(1, (self.backbone.channels, -1)).mT) for grid in grids)
        return torch.cat([grid.mT.flatten(1) for grid in bins], dim=1)

    def fit_standardization(self, pooled: Tensor) -> None:
        """Fit `feature_mean` and `feature_scale` to `pooled` (N, D), giving each branch the same expected norm."""
        variances, mean = torch.var_mean(pooled, dim=0, correction=0)
        branches = [branch for branch in variances.split(self.branch_widths) if len(branch)]
        scales = [((x + VARIANCE_FLOOR * x.mean() + 1e-12) * len(x) * len(branches)).rsqrt() for x in branches]
        self.feature_mean.copy_(mean)
        self.feature_scale.copy_(FEATURE_NORM * torch.cat(scales))

    def apply_branch_dropout(self, pooled: Tensor, probability: float) -> Tensor:
        """With `probability` per row of `pooled` (N, D), replace the pyramid and the block statistics with their
        training means. The global feature is always kept, which prevents co-adaptation.
        """
        keep = torch.rand(len(pooled), 1, device=pooled.device) >= probability
        pyramid, global_feature, statistics = pooled.split(self.branch_widths, dim=1)
        means = self.feature_mean.split(self.branch_widths)
        return torch.cat([pyramid.where(keep, means[0]), global_feature, statistics.where(keep, means[2])], dim=1)

    def forward_pre_logits(self, pooled: Tensor) -> Tensor:
        """Return the float32 input (N, E) of the final linear layer for `pooled` (N, D)."""
        if self.spec.standardise:
            pooled = (pooled - self.feature_mean) * self.feature_scale
        features = self.hidden(pooled).float()
        return FEATURE_NORM * F.normalize(features) if self.spec.normalise_features else features

    def compute_raw_logits(self, pre_logits: Tensor) -> Tensor:
        """Return the uncalibrated logits (N, classes) of `pre_logits` (N, E), which the training loss takes."""
        with torch.autocast(pre_logits.device.type, enabled=False):  # bfloat16 logits would often tie
            return self.classifier(pre_logits)

    def classify(self, pre_logits: Tensor) -> Tensor:
        """Return the temperature-scaled logits (N, classes) of `pre_logits` (N, E)."""
        return self.compute_raw_logits(pre_logits) / self.calibration.temperature

    def compute_ood_embedding(self, pooled: Tensor, pre_logits: Tensor) -> Tensor:
        """Return unit vectors for OOD detection: of the scaled `pooled` (N, D), or else of `pre_logits` (N, E).

        They are not centered, which would remove the component that all training images share.
        """
        return F.normalize(pooled * self.feature_scale if self.spec.standardise else pre_logits)

    def compute_ood_margin(self, pooled: Tensor, pre_logits: Tensor) -> Tensor:
        """Return (N,): the cosine to the nearest prototype minus the OOD threshold (−1 if unset). Negative means OOD.

        `pooled` and `pre_logits` are as in `compute_ood_embedding`.
        """
        if not self.spec.prototypes:
            return pre_logits.new_ones(pre_logits.shape[0])
        with torch.autocast(pre_logits.device.type, enabled=False):
            cosines = self.compute_ood_embedding(pooled, pre_logits) @ self.prototypes.T
        return cosines.amax(dim=1) - (-1 if self.calibration.familiar_from is None else self.calibration.familiar_from)

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(self.forward_pre_logits(self.pool(self.forward_features(images))))

    def load_matching_weights(self, source: "SPPNet") -> None:
        """Copy the tensors of `source` between its backbone and its classifier whose names and shapes match."""
        state, excluded_prefixes = self.state_dict(), ("backbone.", "classifier.", "prototypes")
        for name, tensor in source.state_dict().items():
            if not name.startswith(excluded_prefixes) and name in state and state[name].shape == tensor.shape:
                state[name].copy_(tensor)
