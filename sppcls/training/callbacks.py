"""How a `BaseTrainingModule` works with users' Lightning callbacks."""

from collections.abc import Sequence
from typing import Any

import pytorch_lightning as pl

from sppcls.errors import UserError

# Callbacks that would take over the schedule or the optimizer, on which exact resuming depends, with alternatives.
UNSUPPORTED_CALLBACKS = {
    pl.callbacks.StochasticWeightAveraging: "recipe.average=0.25, or EMAWeightAveraging",
    pl.callbacks.LearningRateFinder: "a sweep, as in -m recipe.lr=0.01,0.02,0.04",
    pl.callbacks.BatchSizeFinder: "data.batch_size",
    pl.callbacks.GradientAccumulationScheduler: "trainer.accumulate_grad_batches",
    pl.callbacks.BaseFinetuning: "recipe.blocks",
}


def check_callbacks(callbacks: Sequence[pl.Callback]) -> None:
    """Raise UserError if any of `callbacks` is an instance of `UNSUPPORTED_CALLBACKS`."""
    for callback in callbacks:
        for callback_type, alternative in UNSUPPORTED_CALLBACKS.items():
            if isinstance(callback, callback_type):
                raise UserError(
                    f"trainer.callbacks: {type(callback).__name__} is not supported, because the recipe controls "
                    f"the optimizer, its schedule and the batches. Use {alternative}."
                )


def get_averaging_callbacks(trainer: pl.Trainer) -> list[pl.Callback]:
    """Return the callbacks of `trainer` that swap averaged weights in for validation and after training."""
    return [callback for callback in trainer.callbacks if isinstance(callback, pl.callbacks.WeightAveraging)]  # type: ignore[attr-defined]


class ModuleStateCallback(pl.Callback):
    """Goes first, so that other callbacks see this step's learning rates and this epoch's metrics.

    Lightning calls a module's own hooks after those of the callbacks.
    """

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        pl_module.update_learning_rates()

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: Any, *_: Any) -> None:
        pl_module.update_learning_rates()

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        pl_module.end_epoch()
