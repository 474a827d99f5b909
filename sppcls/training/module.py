"""The LightningModule that every task extends: progress, logging, validation and exact resuming."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from copy import copy, deepcopy
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from sppcls.errors import UserError
from sppcls.models import checkpoint as checkpoints
from sppcls.ops import kernels
from sppcls.training.batch import Batch, LazyLoader
from sppcls.training.optimizers import set_learning_rates
from sppcls.training.progress import Progress
from sppcls.training.validator import VALIDATION_LOSS, Validator

log = logging.getLogger(__name__)

STATE_PREFIX = "network."  # of this module's state_dict keys. Checkpoints store them without it


class BaseTrainingModule(pl.LightningModule, ABC):
    """A subclass's `training_step` calls `record_batch`, and adds the batch's summed loss to `loss_sum`.

    The validation loader has one batch, the indices of all images. `validation_step` shares them between the
    ranks without the padding of a DistributedSampler, and returns the validation entries of the epoch's record.
    """

    loss_sum: Tensor
    uses_cuda_graphs = False  # if true, the step also averages the ranks' gradients itself
    has_few_shapes = False  # whether cudnn.benchmark pays off
    has_unused_parameters = False  # whose gradients DDP would otherwise wait for

    def __init__(self, validator: Validator, seed: int, peak_lr: float, patience: int | None) -> None:
        """`patience` is the number of validations without improvement that stops the run, or None."""
        super().__init__()
        self.network, self.distributed, self.validator = validator.network, validator.distributed, validator
        self.seed, self.peak_lr, self.patience = seed, peak_lr, patience
        self.progress = Progress()
        self.status = ""  # for the progress bar
        self.register_buffer("loss_sum", torch.zeros(()), persistent=False)
        self._timer_start = 0.0
        self._seen_shapes: set[Hashable] = set()
        self._progress_before_warm_up: Progress | None = None
        self._execution_mode = ""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the weights, as weight-averaging callbacks require, and share the data and the process group."""
        clone = copy(self)
        clone._modules, clone._buffers = deepcopy((self._modules, self._buffers), memo)
        return clone

    @abstractmethod
    def count_batches(self) -> int:
        """Return the number of batches per epoch on this rank."""

    @abstractmethod
    def iterate_batches(self, epoch: int, start: int) -> Iterator[Batch]:
        """Yield this rank's batches of `epoch`, from batch index `start` on."""

    @abstractmethod
    def get_image_size(self, epoch: int) -> int:
        """Return the size of the images of `epoch`, in pixels."""

    @abstractmethod
    def compute_lr_factor(self, fraction: float) -> float:
        """Return the multiplier of the peak learning rates after `fraction` of the run, from 0 to 1."""

    def get_batch_shape(self, batch: Batch) -> Hashable:
        """Return the shape of `batch`. The first step at each shape is a GPU's warm-up."""
        return None

    def describe_execution_mode(self) -> str:
        """Return which optimizations the step uses and why others are off, or "" where none could apply."""
        return kernels.describe_kernels(self.device) if self.device.type == "cuda" else ""

    def format_epoch_title(self, epoch: int) -> str:
        return f"Epoch {epoch + 1}/{self.trainer.max_epochs}, {self.get_image_size(epoch)} px"

    def get_position(self) -> tuple[int, int]:
        """Return the number of batches that have run, and the number in the whole run."""
        trainer, batch_count = self.trainer, int(self.trainer.num_training_batches)
        total = (trainer.max_epochs or 0) * batch_count
        if trainer.max_steps > 0:
            total = min(total, trainer.max_steps * trainer.accumulate_grad_batches)
        return self.progress.epoch * batch_count + self.progress.batch, total

    @property
    def is_complete(self) -> bool:
        """Whether the last step of `trainer.max_epochs` or `trainer.max_steps` has run."""
        finished_epochs = self.progress.epoch + (self.progress.batch == self.trainer.num_training_batches)
        return finished_epochs == self.trainer.max_epochs or self.global_step == self.trainer.max_steps

    # Training

    def on_fit_start(self) -> None:
        self.network.backbone.to(memory_format=torch.channels_last)

    def train_dataloader(self) -> LazyLoader:
        return LazyLoader(self.count_batches(), lambda: self.iterate_batches(self.progress.epoch, self.progress.batch))

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # the loaders create it there

    def on_train_start(self) -> None:
        if self.progress.owes_validation and not self.progress.batch:  # as releases up to 0.6.0 saved it
            self._validate_recorded_epoch()
        self._schedule_final_validation()
        self._timer_start = time.perf_counter()

    def update_learning_rates(self) -> None:
        """Set the optimizer's learning rates for the next step."""
        step, total = self.get_position()
        self.progress.lr_factor = self.compute_lr_factor((step + 0.5) / total)
        set_learning_rates(self.trainer.optimizers[0], self.progress.lr_factor)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        sequence = np.random.SeedSequence([self.seed, self.get_position()[0], self.global_rank])
        torch.manual_seed(int(sequence.generate_state(1)[0]))  # for dropout and mixing
        if (shape := self.get_batch_shape(batch)) not in self._seen_shapes:
            self._seen_shapes.add(shape)
            self.sync_metrics()
            self._progress_before_warm_up = replace(self.progress)

    def record_batch(self, batch: Batch) -> None:
        """Count `batch` in `progress`. Call it within the step: callbacks see a batch's end before this module."""
        self.progress.batch += 1
        self.progress.images += len(batch.indices)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if self._progress_before_warm_up:
            self._end_warm_up(self._progress_before_warm_up)
        should_log = self.global_step % max(1, self.trainer.log_every_n_steps) == 0  # type: ignore[attr-defined]
        if should_log or self.device.type == "cpu":
            self.sync_metrics()
            self.status = _format_status(self._get_train_metrics())
        if should_log:
            self._log_metrics(self._get_train_metrics(), "train/")
        self._schedule_final_validation()

    def _end_warm_up(self, before: Progress) -> None:
        self.sync_metrics()
        if self.device.type != "cpu":
            self.progress.warm_up_images += self.progress.images - before.images
            self.progress.warm_up_seconds += self.progress.seconds - before.seconds
        self._progress_before_warm_up = None
        if (mode := self.describe_execution_mode()) != self._execution_mode:
            log.info(f"The step runs with {mode}.")
            self._execution_mode = mode

    def sync_metrics(self) -> None:
        """Add the on-device `loss_sum` and the elapsed time to `progress`. Synchronizes with the GPU.

        Raises UserError if the loss is not finite.
        """
        self.progress.loss_sum += self.loss_sum.item()
        self.loss_sum.zero_()
        previous_start, self._timer_start = self._timer_start, time.perf_counter()
        self.progress.seconds += self._timer_start - previous_start
        if not math.isfinite(self.progress.loss_sum):
            raise UserError(
                f"The loss became NaN in epoch {self.progress.epoch}. Lower the learning rate "
                "(recipe.lr), or set trainer.gradient_clip_val=1."
            )

    def _get_train_metrics(self) -> dict[str, float]:
        """Return the metrics of the current epoch, as of the last `sync_metrics`."""
        return {
            "size": self.get_image_size(self.progress.epoch),
            "loss": self.progress.loss,
            "lr": self.peak_lr * self.progress.lr_factor,
            "images_per_second": self.progress.images_per_second * self.trainer.world_size,
        }

    def _gather_rank_statistics(self) -> list[tuple[int, float]]:
        """Return each rank's image count and summed loss in the current epoch."""
        return self.distributed.gather((self.progress.images, self.progress.loss_sum))

    def _append_epoch_record(self) -> dict[str, float]:
        """Advance `progress` to the next epoch. Returns the finished epoch's training metrics over all ranks."""
        progress = self.progress
        images, loss_sum = map(sum, zip(*self._gather_rank_statistics(), strict=True))
        metrics = self._get_train_metrics() | {"loss": loss_sum / max(1, images)}
        record = {"epoch": progress.epoch, **metrics, "images": images, "seconds": progress.seconds}
        record |= {"warm_up_seconds": progress.warm_up_seconds, **progress.validation}
        self.progress = Progress(progress.epoch + 1, epochs=[*progress.epochs, record])
        return metrics

    def end_epoch(self) -> None:
        """Record and log the current epoch."""
        self.sync_metrics()
        self._log_metrics(self._append_epoch_record(), "train/")

    def on_train_epoch_end(self) -> None:
        record, task = self.progress.epochs[-1], self.network.task
        parts = [_format_status(record)]
        parts += [f"validation loss {record[VALIDATION_LOSS]:.3f}"] if VALIDATION_LOSS in record else []
        for view, metrics in record.get("views", {}).items():
            parts.append(f"{view} {task.format_metric(task.monitor, metrics[task.monitor])}")
        log.info(f"{self.format_epoch_title(record['epoch'])}: {', '.join(parts)}")
        self._timer_start = time.perf_counter()

    def _log_metrics(self, metrics: dict[str, float], prefix: str = "") -> None:
        """Log CPU tensors, since Lightning would copy Python numbers to the device and back."""
        named = {prefix + name: value for name, value in metrics.items()} | {"step": self.global_step}
        self.log_dict({name: torch.tensor(value, dtype=torch.float64) for name, value in named.items()}, batch_size=1)

    # Validation

    def val_dataloader(self) -> LazyLoader:
        return LazyLoader(1, lambda: [range(len(self.validator.split or ()))])

    def _schedule_final_validation(self) -> None:
        """Validate the last weights whatever the validation interval, since they may be the best."""
        if self.is_complete or self.trainer.should_stop:
            self.trainer.check_val_every_n_epoch = 1
        if self.is_complete:
            self.trainer.val_check_batch = 1  # trainer.max_steps may end an epoch early

    def on_validation_start(self) -> None:
        if not self.trainer.sanity_checking:
            self.sync_metrics()
            self.progress.owes_validation = True

    def validation_step(self, batch: range, batch_idx: int) -> dict[str, Any]:
        """Runs between `on_validation_epoch_start` and `…_end`, where a callback may swap in averaged weights."""
        # Evaluation enables autocast where it needs it. Fitting a head must stay in float32.
        with torch.autocast(self.device.type, enabled=False, cache_enabled=True):
            if self.trainer.sanity_checking:
                self.validator.run_sanity_check(int(min(self.trainer.num_sanity_val_steps, 2**20)))
                return {}
            try:
                entries = self.progress.validation = self._validate(self.progress.epoch)
            finally:
                self._timer_start = time.perf_counter()
        self._log_metrics(_flatten_validation_entries(entries))
        scores = self.validator.get_selection_scores([*self.progress.epochs, entries])
        if self.patience and scores and len(scores) - 1 - scores.index(max(scores)) >= self.patience:
            log.info(f"Stopping early: no improvement in the last {self.patience} validation(s).")
            self.trainer.should_stop = True
        return entries

    def _validate(self, epoch: int) -> dict[str, Any]:
        # With early stopping, the validation images select the last epoch, which biases its score downward.
        cross_fits = bool(self.patience or self.trainer.early_stopping_callbacks)
        entries = self.validator.validate(epoch, self.is_complete or self.trainer.should_stop, cross_fits)
        self.progress.owes_validation = False
        return entries

    def _validate_recorded_epoch(self) -> None:
        """Validate outside Lightning's loops, where `self.log` is unavailable."""
        record = self.progress.epochs[-1]
        record |= self._validate(record["epoch"])
        if record["views"] and self.logger:
            self.logger.log_metrics(_flatten_validation_entries(record), self.global_step)

    def finalize(self) -> None:
        """After `Trainer.fit`, validate the last weights if it has not, as with `trainer.limit_val_batches=0`."""
        if self.progress.batch:  # resumed after the last of trainer.max_steps, so that no loop has run
            self._append_epoch_record()
        if "views" not in self.progress.epochs[-1] or self.validator.best is None:
            self._validate_recorded_epoch()

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.progress.batch:
            self.sync_metrics()
        if not all(parameter.isfinite().all() for parameter in self.network.parameters()):
            raise UserError("The weights became NaN. Lower recipe.lr, or set trainer.gradient_clip_val=1.")
        # Not the network's own state: a weight-averaging callback has put its average here.
        state = {name.removeprefix(STATE_PREFIX): tensor for name, tensor in checkpoint["state_dict"].items()}
        checkpoint.update(checkpoints.pack(self.network, self.validator.trained_on), state_dict=state)
        checkpoint.update(progress=asdict(self.progress), shares=self._gather_rank_statistics())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.progress = Progress(**checkpoint["progress"])
        statistics = checkpoint["shares"][self.global_rank :: self.trainer.world_size]
        self.progress.images, self.progress.loss_sum = (sum(row[column] for row in statistics) for column in range(2))
        checkpoint["state_dict"] = {STATE_PREFIX + name: tensor for name, tensor in checkpoint["state_dict"].items()}
        checkpoint.get("callbacks", {}).pop("Timer", None)  # trainer.max_time applies to each invocation
        if not self.progress.batch and self.trainer.max_steps > 0:
            # Under max_steps, Lightning would run the end of the finished epoch again, as an epoch without batches.
            loop = checkpoint["loops"]["fit_loop"]
            batches = loop["epoch_loop.batch_progress"]
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
            for counters in loop["epoch_progress"].values():
                counters["completed"] = counters["processed"]


def _flatten_validation_entries(entries: dict[str, Any]) -> dict[str, float]:
    metrics = {f"val/{view}/{name}": x for view, named in entries["views"].items() for name, x in named.items()}
    return metrics | {key: value for key, value in entries.items() if key == VALIDATION_LOSS}


def _format_status(metrics: dict[str, Any]) -> str:
    return f"loss {metrics['loss']:.3f}, {metrics['images_per_second']:,.0f} images/s"
