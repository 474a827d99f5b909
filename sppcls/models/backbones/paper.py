"""The backbones of the paper's Table 1 and AlexNet, built from one table of stages."""

from collections import OrderedDict
from typing import Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from sppcls.models.backbones.base import Backbone
from sppcls.ops.max_pool import MaxPool
from sppcls.ops.projection import FeatureAxis
from sppcls.ops.stem import Stem

Norm = Literal["batch", "lrn"]


class Stage(NamedTuple):
    """A convolution, with its optional max pooling and local response normalization (LRN)."""

    channels: int
    kernel: int = 3
    stride: int = 1
    padding: int = 1
    pool: tuple[int, int] | None = None  # kernel size, stride
    lrn: Literal["before pool", "after pool"] | None = None
    ceil: bool = False  # the ceil_mode of the pooling


_OVERFEAT = (Stage(96, 7, 2, 0, (3, 3), "after pool"), Stage(256, 5, 1, 2, (2, 2)))
_TAIL = (Stage(384), Stage(256))

# The paper specifies no paddings. These reproduce the feature map sizes that it lists.
NETWORKS: dict[str, tuple[Stage, ...]] = {
    "zf": (
        Stage(96, 7, 2, 1, (3, 2), "before pool", ceil=True),
        Stage(256, 5, 2, 0, (3, 2), "before pool", ceil=True),
        Stage(384),
        *_TAIL,
    ),
    "alexnet": (
        Stage(96, 11, 4, 2, (3, 2), "before pool"),
        Stage(256, 5, 1, 2, (3, 2), "before pool"),
        Stage(384),
        *_TAIL,
    ),
    "convnet": (
        Stage(96, 11, 4, 2, None, "before pool"),
        Stage(256, 5, 1, 2, (3, 2), "before pool"),
        Stage(384, pool=(3, 2)),
        *_TAIL,
    ),
    "overfeat5": (*_OVERFEAT, *[Stage(512)] * 3),
    "overfeat7": (*_OVERFEAT, *[Stage(512)] * 5),
}


class WithinChannelLRN(nn.Module):
    """Caffe's within-channel LRN: x·(1 + α·m)^−β, where m is the zero-padded 3×3 mean of x²."""

    alpha, beta = 5e-5, 0.75

    def forward(self, x: Tensor) -> Tensor:
        mean_square = F.avg_pool2d(x.float().square(), 3, stride=1, padding=1)
        return (x * (1 + self.alpha * mean_square).pow(-self.beta)).to(x.dtype)


class PaperBackbone(Backbone):
    """The network `name` of NETWORKS, with LRN as in the paper (norm="lrn") or with BatchNorm (norm="batch").

    BatchNorm and ReLU follow the pooling, where the feature map has a quarter of the locations.
    """

    def __init__(self, name: str, norm: Norm) -> None:
        super().__init__()
        self.mean = (128 / 255,) * 3
        self.std = (1 / 255 if norm == "lrn" else 0.25,) * 3  # LRN's α assumes pixel values of 0 to 255
        self.name, self.channels = name, 3
        self._stride, self._offset = 1, 0.0
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for stage_number, stage in enumerate(NETWORKS[name], start=1):
            layers.update({f"{prefix}{stage_number}": layer for prefix, layer in self._build_stage(stage, norm)})
        self.layers = nn.Sequential(layers)

    def _build_stage(self, stage: Stage, norm: Norm) -> list[tuple[str, nn.Module]]:
        conv_class = Stem if self.channels == 3 else nn.Conv2d
        window = (stage.kernel, stage.stride, stage.padding)
        conv = ("conv", conv_class(self.channels, stage.channels, *window, bias=norm == "lrn"))
        relu = ("relu", nn.ReLU(inplace=True))
        self.channels = stage.channels
        self._update_geometry(*window)
        pool: list[tuple[str, nn.Module]] = []
        if stage.pool:
            pool.append(("pool", MaxPool(*stage.pool, ceil_mode=stage.ceil)))
            self._update_geometry(*stage.pool, padding=0)
        if norm == "batch":
            return [conv, *pool, ("norm", nn.BatchNorm2d(stage.channels)), relu]
        lrn = [("norm", WithinChannelLRN())] if stage.lrn else []
        return [conv, relu, *pool, *lrn] if stage.lrn == "after pool" else [conv, relu, *lrn, *pool]

    def _update_geometry(self, kernel_size: int, stride: int, padding: int) -> None:
        """Update the total stride and the receptive field center of the first location for one more layer."""
        self._offset += ((kernel_size - 1) / 2 - padding) * self._stride
        self._stride *= stride

    def forward_features(self, images: Tensor) -> Tensor:
        return self.layers(images)

    def get_axis(self, pixels: int, cells: int) -> FeatureAxis:
        return FeatureAxis(cells, self._stride, self._offset)


def initialize_as_alexnet(network: nn.Module) -> None:
    """Initialize `network` as in the paper: Gaussian weights, and biases of 1 except in conv1, conv3 and the output."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    for index, layer in enumerate(layers):
        nn.init.normal_(layer.weight, std=0.01)
        if layer.bias is not None:
            nn.init.constant_(layer.bias, 0.0 if index in (0, 2, len(layers) - 1) else 1.0)
