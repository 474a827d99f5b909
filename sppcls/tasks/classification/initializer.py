"""Initializing a classifier from config keys or from a checkpoint."""

from pathlib import Path
from typing import Any

import torch

from sppcls.config.schema import ModelConfig, SppConfig
from sppcls.data.dataset import Dataset
from sppcls.data.split import Split
from sppcls.errors import UserError
from sppcls.inference.ood import get_prototype_count
from sppcls.jobs.initializer import BaseInitializer, check_supports_freezing
from sppcls.models import checkpoint as checkpoints
from sppcls.models.backbones.base import Backbone
from sppcls.models.backbones.custom import CustomBackbone
from sppcls.models.backbones.paper import Norm, initialize_as_alexnet
from sppcls.models.sppnet import ClassifierSpec, SPPNet, build_backbone, get_default_levels, measure_map_shapes
from sppcls.ops.bins import PoolMode

PAPER_LEVELS = (1, 2, 3, 6)


class ModelInitializer(BaseInitializer[ClassifierSpec]):
    def build_network(self, data: Dataset, **changes: Any) -> SPPNet:
        """Return a network for `data`, with `changes` to `spec`. Its last layer is new."""
        prototype_count = get_prototype_count(len(data.train), len(data.classes))
        return super().build_network(data, task=data.task, prototypes=prototype_count, **changes)

    @torch.no_grad()
    def initialize_for_training(self, network: SPPNet, train: Split) -> None:
        """Set the initial weights of `network` for `train`. Classes of `source_model` keep theirs, matched by name."""
        source, task = self.source_model, network.task
        if not source and (network.spec.family, network.spec.norm) == ("paper", "lrn"):
            initialize_as_alexnet(network)
        if (bias := task.compute_initial_bias(task.get_targets(train))) is not None:
            network.classifier.bias.copy_(bias)
        source_indices = source.task.class_to_index if source else {}
        for name in task.class_to_index.keys() & source_indices.keys():
            for target, trained in zip(network.classifier.parameters(), source.classifier.parameters(), strict=True):
                target[task.class_to_index[name]] = trained[source_indices[name]]


def from_model(model: ModelConfig, spp: SppConfig, size: int, norm: Norm = "batch") -> ModelInitializer:
    """Return the initializer of a new `model` with the pyramid `spp`, for images of about `size` pixels.

    `norm` applies to the paper's networks.
    """
    backbone = get_custom_backbone(model) or build_backbone(model.family, model.name, norm, model.source)
    textures = sorted({max(0, round(fraction * len(backbone.blocks)) - 1) for fraction in model.textures})
    if textures:
        check_supports_freezing(backbone, len(backbone.blocks) - textures[0], "model.textures")
    spec = ClassifierSpec(
        model.family,
        backbone.name,
        classes=(),
        levels=tuple(spp.levels or _choose_levels(model, backbone, size)),
        pool=choose_pool(spp, backbone),
        bins=spp.bins,
        norm=norm,
        hidden=tuple(model.hidden),
        normalise_features=model.family != "paper",
        bin_norm=backbone.pooled_norm.eps if backbone.pooled_norm else None,
        summary=model.summary,
        textures=tuple(textures),
        standardise=model.summary or bool(textures),
    )
    return ModelInitializer(spec, backbone)


def from_checkpoint(path: Path, model: ModelConfig) -> ModelInitializer:
    """Return an initializer with the classifier at `path` as its source. `model` provides any custom backbone."""
    return ModelInitializer.restore(checkpoints.read(path, kind="classifier"), get_custom_backbone(model))


def get_custom_backbone(model: ModelConfig) -> Backbone | None:
    """Return `model.module` as a backbone, or None if `model` is not a user's module."""
    if model.family == "own" and model.module is None:
        raise UserError(f"The backbone {model.name} exists only in Python. Pass it to sppcls.train as model=….")
    return None if model.module is None else CustomBackbone(model.module)


def choose_pool(spp: SppConfig, backbone: Backbone) -> PoolMode:
    """Return `spp.pool`, resolved for `backbone`. A transformer's features are signed, so minima are informative."""
    if spp.pool != "auto":
        return spp.pool
    return "all" if backbone.patch else "max"


def _choose_levels(model: ModelConfig, backbone: Backbone, size: int) -> tuple[int, ...]:
    if model.family == "paper":
        return PAPER_LEVELS
    if model.summary and backbone.has_class_token:  # which encodes the layout, so finer levels add only parameters
        return (1,)
    return get_default_levels(measure_map_shapes(backbone, [(size, size)])[0][0])
