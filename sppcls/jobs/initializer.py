"""What the initializers of all networks share: a new backbone or a source model, and the checks on them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from sppcls.config.schema import RunConfig
from sppcls.data.dataset import Dataset
from sppcls.data.training_fingerprint import TrainingSetFingerprint
from sppcls.errors import UserError
from sppcls.models import checkpoint as checkpoints
from sppcls.models.backbones.base import DUMMY_INPUT_SHAPE, Backbone, eval_mode
from sppcls.models.sppnet import ModelSpec
from sppcls.tasks import get_task_type


@dataclass(frozen=True)
class BaseInitializer[Spec: ModelSpec]:
    """Builds the task's network once the data set is known."""

    spec: Spec  # without the fields that the data determine
    backbone: Backbone
    source_model: Any = None  # the network whose weights are transferred, if any
    trained_on: TrainingSetFingerprint | None = None  # of the checkpoint that provides any weights

    @classmethod
    def restore(cls, checkpoint: checkpoints.Checkpoint, backbone: Backbone | None = None) -> Self:
        """Return an initializer with the network of `checkpoint` as source. Only a custom one needs `backbone`."""
        source = checkpoints.restore(checkpoint, backbone)
        return cls(source.spec, source.backbone, source, checkpoints.load_training_fingerprint(checkpoint))

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes` to the fields of `spec`."""
        return replace(self, spec=replace(self.spec, **changes))

    def build_network(self, data: Dataset, **changes: Any) -> Any:
        """Return a network for `data`, with `changes` to `spec` and the matching weights of `source_model`."""
        spec = replace(self.spec, classes=tuple(data.classes), pixel_range=data.pixel_range, **changes)
        network = get_task_type(spec.task).resolve_part("network")(spec, self.backbone)
        if self.source_model:
            network.load_matching_weights(self.source_model)
        return network

    def check_same_architecture(self, config: RunConfig, default_name: str) -> None:
        """Raise UserError if `config` conflicts with `spec`. A `model.name` of `default_name` counts as unset."""
        model, spp = config.model, config.spp
        requested = {
            "name": None if model.name == default_name else model.name,
            "levels": spp.levels and tuple(spp.levels),
            "pool": None if spp.pool == "auto" else spp.pool,
        }
        for field, value in requested.items():
            if value and value != getattr(self.spec, field):
                raise UserError(
                    f"init={config.init} has {field}={getattr(self.spec, field)}, but the config sets {value}. "
                    "Omit model and spp: the architecture comes from that checkpoint."
                )


def check_supports_freezing(backbone: Backbone, depth: int, key: str) -> None:
    """Raise UserError, naming the config `key`, unless the last `depth` blocks of `backbone` can run separately."""
    try:
        with eval_mode(backbone), torch.no_grad():
            images = backbone.make_dummy_input(DUMMY_INPUT_SHAPE)
            features = backbone.forward_trainable(backbone.forward_frozen(images, depth), depth)
            is_equivalent = torch.allclose(features.maps, backbone(images), rtol=0, atol=1e-3)
    except (AttributeError, IndexError, RuntimeError):
        is_equivalent = False
    if not is_equivalent or not backbone.blocks:
        raise UserError(
            f"{key} is not supported for model.name={backbone.name}, which has {len(backbone.blocks)} separate "
            "blocks. To train all layers, use model=timm recipe=finetune."
        )
