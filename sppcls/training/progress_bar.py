"""The progress bar of an epoch."""

from typing import Any

import pytorch_lightning as pl
from tqdm import tqdm


class ProgressBar(pl.callbacks.ProgressBar):
    """Shown only on a terminal. Unlike Lightning's, it can start in mid-epoch."""

    def __init__(self) -> None:
        super().__init__()
        self._is_disabled: bool | None = None
        self._bar: tqdm | None = None

    def disable(self) -> None:
        self._is_disabled = True

    def enable(self) -> None:
        self._is_disabled = None

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._bar is None:
            title, total = pl_module.format_epoch_title(pl_module.progress.epoch), trainer.num_training_batches
            self._bar = tqdm(desc=title, total=total, initial=batch_idx, leave=False, disable=self._is_disabled)

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, *_: Any) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(pl_module.status, refresh=False)
            self._bar.update()

    def on_train_epoch_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def on_validation_start(self, *_: Any) -> None:
        self.on_train_epoch_end()

    def on_exception(self, *_: Any) -> None:
        self.on_train_epoch_end()
