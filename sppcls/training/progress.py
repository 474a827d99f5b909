"""The state of a training run that checkpoints store under `progress`."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    """The position in a run, which determines sizes, order, crops, dropout and learning rates.

    The field names are those that checkpoints store.
    """

    epoch: int = 0
    batch: int = 0  # the index of the next batch
    images: int = 0  # on this rank in this epoch, as are `seconds` and `loss_sum`
    seconds: float = 0.0
    loss_sum: float = 0.0
    epochs: list[dict[str, Any]] = field(default_factory=list)  # one record per finished epoch
    owes_validation: bool = False  # whether a validation has started and not finished
    warm_up_images: int = 0  # the part of `images` and `seconds` in which a GPU compiled, tuned and captured
    warm_up_seconds: float = 0.0
    lr_factor: float = 0.0  # the last step's fraction of the peak learning rates
    validation: dict[str, Any] = field(default_factory=dict)  # this epoch's results, until its record is complete

    @property
    def loss(self) -> float:
        """The mean per image in this epoch."""
        return self.loss_sum / max(1, self.images)

    @property
    def images_per_second(self) -> float:
        """Excludes the warm-up, unless no other step has run."""
        if self.images > self.warm_up_images:
            return (self.images - self.warm_up_images) / max(self.seconds - self.warm_up_seconds, 1e-9)
        return self.images / max(self.seconds, 1e-9)
