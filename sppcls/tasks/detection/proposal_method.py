"""The interface of a source of region proposals, and the only place that selects an implementation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from sppcls.data.dataset import Dataset
from sppcls.data.decoding.resize import Shape
from sppcls.data.split import Split
from sppcls.models.backbones.base import Features
from sppcls.tasks.detection.average_precision import Detections

if TYPE_CHECKING:
    from sppcls.tasks.detection.inference import DetectorInference
    from sppcls.tasks.detection.module import DetectionModule
    from sppcls.tasks.detection.network import Detector, DetectorSpec


class DetectionInputs(NamedTuple):
    """What a detector needs of one image."""

    original_shape: Shape
    get_features: Callable[[int], Features]  # the frozen layers' output for the image resized to a short side
    proposals: Tensor  # (R, 4) precomputed boxes in pixels of the original; empty if the network computes them


class ProposalSource:
    """The precomputed proposals of a data set's images. This base class has none."""

    def load(self, split: Split, index: int) -> Tensor:
        """Return the (R, 4) proposals of image `index` of `split`, in pixels of the original."""
        return torch.empty(0, 4)

    def iterate(self, split: Split) -> Iterable[Tensor]:
        """Compute and cache the proposals of `split`, and yield each image's."""
        return ()


@dataclass(frozen=True)
class ProposalMethod(ABC):
    """Everything that depends on how proposals are made. Equal instances precompute equal proposals."""

    density: int | None = None  # of precomputed proposals

    name: ClassVar[str]  # the value of proposals.method
    roi_count: ClassVar[int]  # the default number of training RoIs per image
    demo_epochs: ClassVar[int | None] = None  # replaces the recipe's epoch count on the demo data
    pads_batches: ClassVar[bool] = False  # whether a batch has one scale and is padded to one shape
    backbone_bin_count: ClassVar[int] = 0  # bins of the backbone's feature map that follow an RoI's pyramids

    @property
    def short_sides(self) -> tuple[int, ...]:
        """The image sizes that `propose` needs, in pixels."""
        return ()

    def propose(self, resized: dict[int, Any], original_shape: Shape) -> Tensor:
        """Return `DetectionInputs.proposals` for an image of `original_shape`, `resized` to each of `short_sides`."""
        return torch.empty(0, 4)

    def open_source(self, spec: "DetectorSpec", cache_dir: Path) -> ProposalSource:
        """Return the precomputed proposals for a detector of `spec`, which are cached in `cache_dir`."""
        return ProposalSource()

    def prepare_caches(self, data: Dataset, config: Any) -> dict[str, Any]:
        """Precompute the proposals of `data` under the `config` of `sppcls prepare`, and return their metrics."""
        return {}

    def build_layers(self, spec: "DetectorSpec", channels: int) -> torch.nn.Module | None:
        """Return the method's trainable layers for `spec` on a feature map of `channels`, if it has any."""
        return None

    def fit_last_stages(self, module: "DetectionModule", path: Path) -> "Detector":
        """Return the trained `module`'s network with any stages that follow training, which are saved at `path`."""
        return module.network

    @abstractmethod
    def resolve_spec(self, initializer: Any, data: Dataset, config: Any) -> dict[str, Any]:
        """Return the fields of `initializer.spec` that depend on `data`, under the training run's `config`."""

    @abstractmethod
    def sample_rois(self, module: "DetectionModule", indices: list[int]) -> tuple[Tensor, list[Tensor], Tensor | float]:
        """Sample R training RoIs from the images at `indices` of `module.dataset`.

        Returns their (R, D) pooled features, their targets for `DetectionTask.compute_loss`, and the method's loss.
        """

    @abstractmethod
    def detect(self, inference: "DetectorInference", inputs: DetectionInputs) -> tuple[Detections, Tensor]:
        """Implement `inference.detect(inputs)`. The caller enters inference mode."""

    @abstractmethod
    def get_traceable_detect(self) -> Callable[..., tuple[Detections, Tensor]]:
        """Return `detect` as a function of (inference, features, resized_box, original_box), or raise UserError."""


def create_proposal_method(has_rpn: bool, density: int = 0) -> ProposalMethod:
    """Return the RPN if `has_rpn`, or else selective search at `density`. Both import the network, so load lazily."""
    if has_rpn:
        return resolve_name("sppcls.tasks.detection.rpn.method:RPNMethod")()
    return resolve_name("sppcls.tasks.detection.selective_search.method:SelectiveSearchMethod")(density)
