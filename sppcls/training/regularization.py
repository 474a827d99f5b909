"""The default regularization for training from scratch. It grows with the run's length: short runs do not overfit."""

import math
from typing import NamedTuple

import numpy as np

MIN_EPOCH_STEPS = 50  # a shorter epoch counts in proportion for mixing, averaging and saturation, which need many steps


class Regularization(NamedTuple):
    """The values of the config keys that are "auto"."""

    dropout: float
    area: list[float]
    mix: float
    average: float
    saturation: float


def get_default_regularization(epochs: int, steps: int) -> Regularization:
    """Return the defaults for a run of `epochs` epochs and `steps` steps in total."""

    def interpolate(epoch_count: float, anchors: dict[int, float]) -> float:
        return round(float(np.interp(math.log(epoch_count), np.log(list(anchors)), list(anchors.values()))), 2)

    effective_epochs = min(epochs, max(1, steps / MIN_EPOCH_STEPS))
    return Regularization(
        dropout=interpolate(epochs, {5: 0.2, 20: 0.5}),
        area=[interpolate(epochs, {5: 0.6, 20: 0.35}), 1.0],
        mix=interpolate(effective_epochs, {10: 0, 80: 1}),
        average=interpolate(effective_epochs, {10: 0, 80: 0.3}),
        saturation=interpolate(effective_epochs, {10: 0, 80: 0.6}),
    )
