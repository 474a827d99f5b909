"""A detector's optimization settings."""

import math
from dataclasses import dataclass
from typing import Literal

from sppcls.tasks.detection.network import Regressor, Scoring
from sppcls.training.recipe import check_range, compute_linear_lr_factor

WARMUP = 0.05  # fraction of the run, under the linear schedule
TUNING_LR, NEW_LAYERS_LR = 1e-4, 1e-3  # the paper's learning rate suits pretrained layers
LR_DECAY_FRACTION = 5 / 6  # the paper divides the learning rate by ten after 250,000 of 300,000 batches


@dataclass(frozen=True)
class DetectorRecipe:
    """The fields are explained in conf/detector/recipe/fast.yaml."""

    name: str
    optimizer: Literal["adamw", "sgd"]
    lr: float | Literal["auto"]
    weight_decay: float
    schedule: Literal["linear", "step"]
    epochs: int
    min_steps: int
    images: int
    windows: int | Literal["auto"]  # RoIs per image
    positives: float
    hard_negatives: float
    jitter: int
    graded: bool  # IoU-based soft labels
    dropout: float
    layer_norm: bool
    levels: tuple[int, ...]
    context: tuple[int, ...] | Literal["auto"]
    scoring: Scoring
    regressor: Regressor
    nms: float
    blocks: int = 0

    def __post_init__(self) -> None:
        check_range(self, "0 or more", "lr", "weight_decay", "min_steps", "jitter", "blocks")
        check_range(self, "from 0 to 1", "positives", "hard_negatives", "dropout", "nms")
        check_range(self, "1 or more", "epochs", "images", "windows")
        levels = [*self.levels, *(() if self.context == "auto" else self.context)]
        if not self.levels or not all(1 <= level <= 64 for level in levels):
            raise ValueError("levels and context must list grid sizes from 1 to 64")

    def get_epoch_count(self, image_count: int, batch_size: int) -> int:
        """Return `epochs`, or more if `image_count` images in batches of `batch_size` need more for `min_steps`."""
        return max(self.epochs, math.ceil(self.min_steps / math.ceil(image_count / batch_size)))

    def compute_lr_factor(self, fraction: float) -> float:
        """Return the multiplier of the peak learning rate after `fraction` of the run, from 0 to 1."""
        if self.schedule == "step":
            return 1.0 if fraction < LR_DECAY_FRACTION else 0.1
        return compute_linear_lr_factor(fraction, WARMUP)
