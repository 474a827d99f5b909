"""When and how a run's checkpoints are written."""

import logging
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.plugins import CheckpointIO

from sppcls.errors import Interrupted
from sppcls.inference.evaluator import EvaluationInterrupted
from sppcls.models import checkpoint as checkpoints
from sppcls.training.callbacks import get_averaging_callbacks
from sppcls.training.module import BaseTrainingModule
from sppcls.training.signals import SignalHandler

log = logging.getLogger(__name__)

# The end of an epoch is saved once this interval has passed, if saving takes at most this fraction of the time.
MIN_INTERVAL_SECONDS, MAX_SAVING_FRACTION = 60.0, 0.05


class AtomicIO(CheckpointIO):
    """Lightning's own writer copies across file systems, never calls fsync, and suppresses permission errors."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        checkpoints.write(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        return checkpoints.read(Path(path), mmap=False)  # Windows cannot replace a memory-mapped file

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class CheckpointCallback(pl.callbacks.Checkpoint):
    """Writes last.ckpt and best.ckpt into `output_dir` every `interval` seconds, on a signal and at the end.

    `entries` are added to last.ckpt, for resuming.
    """

    def __init__(self, output_dir: Path, interval: float, signals: SignalHandler, entries: dict[str, Any]) -> None:
        self.output_dir, self.interval, self.signals, self.entries = output_dir, interval, signals, entries
        self._saved_at, self._saving_seconds = time.monotonic(), 0.0
        self._saved_best: object = None
        self._saved_position: tuple[int, int] | None = None

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self.entries)

    def on_train_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        self.signals.install()  # only now, to replace Lightning's handlers, which exit with status 0 without saving
        if trainer.received_sigterm:
            raise Interrupted(signal.SIGTERM)
        self._saved_at = time.monotonic()

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, *_: Any) -> None:
        batch_count = pl_module.progress.batch
        is_epoch_end = batch_count == trainer.num_training_batches or pl_module.is_complete
        if batch_count % trainer.accumulate_grad_batches == 0 and not is_epoch_end:
            self._save_if_due(pl_module, self.interval)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        interval = max(MIN_INTERVAL_SECONDS, self._saving_seconds / MAX_SAVING_FRACTION)
        self._save_if_due(pl_module, min(self.interval, interval))

    def on_train_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        self._save_if_due(pl_module, 0)
        self.signals.uninstall()

    def on_exception(self, trainer: pl.Trainer, pl_module: Any, exception: BaseException) -> None:
        """A checkpoint from within `validation_step` makes Lightning repeat that validation when it resumes."""
        if isinstance(exception, EvaluationInterrupted):
            for callback in get_averaging_callbacks(trainer) if trainer.validating else []:
                callback.on_validation_epoch_end(trainer, pl_module)  # swaps the trained weights back in
            with suppress(Interrupted):  # raising here would skip the Trainer's teardown
                self._save_if_due(pl_module, 0)
        self.signals.uninstall()

    def _save_if_due(self, module: BaseTrainingModule, interval: float) -> None:
        """Save if `interval` seconds have passed on any rank. After a signal to any, save and raise `Interrupted`."""
        is_due = time.monotonic() - self._saved_at >= interval
        is_due_anywhere, signal_number = module.distributed.all_reduce_max(int(is_due), self.signals.signal_number)
        position = (module.progress.epoch, module.progress.batch)
        if (is_due_anywhere or signal_number) and position != self._saved_position:
            started_at = time.monotonic()
            self.save_best(module)  # first, so that it is never older than last.ckpt
            module.trainer.save_checkpoint(self.output_dir / "last.ckpt", weights_only=False)
            self._saved_at, self._saved_position = time.monotonic(), position
            self._saving_seconds = self._saved_at - started_at
        if signal_number:
            self.signals.signal_number = signal_number
            log.warning(f"Saved. To resume, repeat the command with resume=true output_dir={self.output_dir}")
            raise Interrupted(signal_number)

    def save_best(self, module: BaseTrainingModule) -> None:
        """Write best.ckpt if the best weights of `module` have changed since the last call."""
        best = module.validator.best
        if best is not None and best is not self._saved_best and module.distributed.is_rank_zero:
            checkpoints.write(best, self.output_dir / "best.ckpt")
        self._saved_best = best
