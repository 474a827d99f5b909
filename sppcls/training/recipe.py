"""A classifier's optimization settings, and the validation and schedule that all recipes share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sppcls.models.backbones.paper import Norm
from sppcls.training.normalization import NormFreezing

MAX_LR_DECAYS = 2  # the paper divides the learning rate by ten, twice

# The valid values of a numeric field, by their description in an error message.
RANGES: dict[str, Callable[[float], bool]] = {
    "0 or more": lambda value: value >= 0,
    "1 or more": lambda value: value >= 1,
    "from 0 to 1": lambda value: 0 <= value <= 1,
    "at least 0 and below 1": lambda value: 0 <= value < 1,
    "above 0 and at most 1": lambda value: 0 < value <= 1,
}


def check_range(recipe: Any, valid_range: str, *names: str) -> None:
    """Raise ValueError unless each field of `recipe` in `names` is "auto", None or in `RANGES[valid_range]`."""
    for name in names:
        if (value := getattr(recipe, name)) not in ("auto", None) and not RANGES[valid_range](value):
            raise ValueError(f"{name} must be {valid_range}")


def compute_linear_lr_factor(fraction: float, warmup: float) -> float:
    """Return a factor that rises from 0 to 1 while `fraction` of the run is below `warmup`, and then falls to 0."""
    return fraction / warmup if fraction < warmup else (1 - fraction) / (1 - warmup)


@dataclass(frozen=True)
class Recipe:
    """The fields are explained in conf/recipe/fast.yaml."""

    name: str
    optimizer: Literal["muon", "adamw", "sgd"]
    lr: float
    head_lr: float
    weight_decay: float
    momentum: float
    schedule: Literal["linear", "plateau"]
    warmup: float
    patience: int
    epochs: int
    batch_size: int
    batch_is_global: bool
    norm: Norm
    freeze_norm: NormFreezing | Literal["auto"]
    dropout: float | Literal["auto"]
    label_smoothing: float
    balance_classes: bool
    # Defaults for the config.yaml of an earlier release, which lacks these keys.
    fit_head: bool = False
    blocks: int | None = None
    stored_maps: bool = False
    cells: float = 1.0
    summary_alone: float = 0.0
    layer_decay: float | Literal["auto"] = 1.0
    validation_share: float | None = None
    norm_lr: float | None = None
    mix: float | Literal["auto"] = 0.0
    average: float | Literal["auto"] = 0.0

    def __post_init__(self) -> None:
        check_range(self, "0 or more", "lr", "head_lr", "norm_lr", "weight_decay")
        check_range(self, "at least 0 and below 1", "momentum", "warmup", "dropout", "label_smoothing", "summary_alone")
        check_range(self, "1 or more", "patience", "epochs", "batch_size")
        check_range(self, "above 0 and at most 1", "cells", "layer_decay", "validation_share")
        check_range(self, "from 0 to 1", "mix", "average")
        if self.stored_maps and self.mix not in (0, "auto"):
            raise ValueError("mix needs images, but stored_maps trains on cached features. Set recipe=finetune")
        if (self.blocks or 0) < 0 or (self.stored_maps and self.blocks is None):
            raise ValueError("blocks must be 0 or more, and stored_maps needs it. recipe=finetune trains every layer")

    def get_validation_period(self, train_count: int, validation_count: int) -> int:
        """Return the epochs between validations, for splits of `train_count` and `validation_count` images.

        Evaluating an image takes about half as long as training on it.
        """
        if self.validation_share is None or self.schedule == "plateau":
            return 1
        return math.ceil(validation_count / 2 / (self.validation_share * self.cells * train_count))

    def get_batch_size(self, image_count: int, world_size: int, accumulation: int) -> int:
        """Return the batch size per device, on `world_size` devices that accumulate `accumulation` batches.

        A small `image_count` gets smaller batches, so that it still gets many steps.
        """
        if self.batch_is_global:
            return max(1, self.batch_size // (world_size * accumulation))
        return min(self.batch_size, max(8, image_count // (16 * world_size)))

    def compute_lr_factor(self, fraction: float, scores: Sequence[float]) -> float:
        """Return the multiplier of the peak learning rates after `fraction` of the run, from 0 to 1.

        `scores` are those of the validations so far, where higher is better.
        """
        if self.schedule == "linear" or fraction < self.warmup:
            return compute_linear_lr_factor(fraction, self.warmup)
        decay_count, best_score, plateau_length = 0, float("-inf"), 0
        for score in scores:
            best_score, plateau_length = (score, 0) if score > best_score else (best_score, plateau_length + 1)
            if plateau_length == self.patience:
                decay_count, plateau_length = decay_count + 1, 0
        return 0.1 ** min(decay_count, MAX_LR_DECAYS)
