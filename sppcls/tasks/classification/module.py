"""The classifier's LightningModule."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sppcls.data.batches import TrainingLoader
from sppcls.features.loader import CachedFeatureLoader
from sppcls.models.backbones.base import Features
from sppcls.models.sppnet import SPPNet
from sppcls.runtime import hardware
from sppcls.training.averaging import WeightAverage
from sppcls.training.batch import Batch
from sppcls.training.cuda_graph_step import CudaGraphTrainStep
from sppcls.training.mixing import mix_images
from sppcls.training.module import BaseTrainingModule
from sppcls.training.normalization import freeze_norm
from sppcls.training.optimizers import build_optimizer
from sppcls.training.recipe import Recipe
from sppcls.training.validator import Validator


class ClassificationModule(BaseTrainingModule):
    """Trains the SPPNet of `validator` on the batches of `loader`, with CUDA graphs unless there is a reason not to."""

    network: SPPNet
    class_weights: Tensor

    def __init__(
        self,
        recipe: Recipe,
        loader: TrainingLoader | CachedFeatureLoader,
        validator: Validator,
        graph_disable_reason: str | None,
        patience: int | None,
    ) -> None:
        super().__init__(validator, loader.sampler.seed, recipe.lr, patience)
        self.recipe, self.loader, self.sampler = recipe, loader, loader.sampler
        weights = torch.from_numpy(self.network.task.compute_class_weights(loader.targets))
        self.register_buffer("class_weights", weights if recipe.balance_classes else torch.ones_like(weights), False)
        self.uses_cuda_graphs, self._graph_disable_reason = not graph_disable_reason, graph_disable_reason
        self.has_few_shapes = self.sampler.schedule == "alternate" and not self.sampler.keeps_aspect
        # The loss is divided by the mean batch size, so that the few images of a rare shape get no extra weight.
        self._mean_batch_size = len(loader.split) / (len(self.sampler) * self.sampler.world_size)
        self._graph_step: CudaGraphTrainStep | None = None
        self._average = WeightAverage(float(recipe.average))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_optimizer(self.network, self.recipe)

    def count_batches(self) -> int:
        return len(self.sampler)

    def iterate_batches(self, epoch: int, start: int) -> Iterator[Batch]:
        planned_batches = self.sampler.plan_batches(epoch)[start:]
        for (inputs, targets), planned in zip(self.loader.iterate_epoch(epoch, start), planned_batches, strict=True):
            yield Batch(inputs, targets, hardware.to_device(torch.from_numpy(planned.indices), self.device))

    def get_image_size(self, epoch: int) -> int:
        return self.sampler.get_size(epoch)

    def compute_lr_factor(self, fraction: float) -> float:
        return self.recipe.compute_lr_factor(fraction, self.validator.get_selection_scores(self.progress.epochs))

    def get_batch_shape(self, batch: Batch) -> Any:
        """Return (N, H, W) of a batch of images, or None for cached features."""
        return (len(batch.inputs), *batch.inputs.shape[2:]) if isinstance(batch.inputs, Tensor) else None

    # The step

    def forward(self, inputs: Tensor | Features) -> Tensor:
        """Return the uncalibrated (N, outputs) logits of (N, 3, H, W) images or of cached features."""
        network = self.network
        if isinstance(inputs, Features):
            pooled = network.pool(network.backbone.forward_trainable(inputs, self.recipe.blocks or 0))
        else:
            pooled = network.pool(network.forward_features(inputs))
        if self.recipe.summary_alone and network.spec.summary and network.spec.standardise:
            pooled = network.apply_branch_dropout(pooled, self.recipe.summary_alone)
        return network.compute_raw_logits(network.forward_pre_logits(pooled))

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the loss of `batch` to differentiate, and add its sum over the images to `loss_sum`."""
        criterion = partial(
            self.network.task.compute_loss, class_weights=self.class_weights, smoothing=self.recipe.label_smoothing
        )
        if self.recipe.mix and isinstance(batch.inputs, Tensor):
            images, partner_fraction = mix_images(batch.inputs, float(self.recipe.mix))
            logits = self(images)
            total = criterion(logits, batch.targets).lerp(criterion(logits, batch.targets.flip(0)), partner_fraction)
        else:
            total = criterion(self(batch.inputs), batch.targets)
        self.loss_sum += total.detach()
        return total / self._mean_batch_size

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        self._average.update(self.network, *self.get_position())
        self.record_batch(batch)
        if self.network.calibration.familiar_from is not None:  # an update invalidates the OOD prototypes
            self.network.calibration = replace(self.network.calibration, familiar_from=None)
        if self._graph_step is None:
            return self.compute_loss(batch)
        self._graph_step(batch, self.get_batch_shape(batch))  # leaves no gradients for Lightning's optimizer step
        return self.loss_sum

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._graph_step is None:
            super().backward(loss, *args, **kwargs)

    def _compute_gradients(self, batch: Batch) -> None:
        is_mixed = self.trainer.precision == "bf16-mixed"
        with torch.autocast(self.device.type, torch.bfloat16, enabled=is_mixed, cache_enabled=False):
            loss = self.compute_loss(batch)
        loss.backward()

    def _apply_gradients(self) -> None:
        optimizer = self.trainer.optimizers[0]
        self.clip_gradients(optimizer, self.trainer.gradient_clip_val, self.trainer.gradient_clip_algorithm)
        optimizer.step()

    # Hooks

    def describe_execution_mode(self) -> str:
        if self.device.type != "cuda" and self._graph_step is None:
            return ""
        reason = self._graph_step.disable_reason if self._graph_step else self._graph_disable_reason
        graphs = f"no CUDA graphs ({reason})" if reason else "CUDA graphs"
        return f"{super().describe_execution_mode() or 'PyTorch'}, and {graphs}"

    def on_train_start(self) -> None:
        assert self.recipe.freeze_norm != "auto"
        freeze_norm(self.network, self.recipe.freeze_norm)
        if self.uses_cuda_graphs:
            shape_counts = self.sampler.count_batch_shapes(range(self.progress.epoch, self.trainer.max_epochs or 0))
            optimizer = self.trainer.optimizers[0]
            self._graph_step = CudaGraphTrainStep(
                self, optimizer, self._compute_gradients, self._apply_gradients, shape_counts, self.distributed
            )
        super().on_train_start()

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        super().on_train_batch_end(outputs, batch, batch_idx)
        if self.is_complete:
            self._average.apply(self.network)

    def on_train_end(self) -> None:
        self._graph_step = None  # releases its graphs now, and not while a later run replays its own

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["average"] = vars(self._average)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._average = replace(self._average, **checkpoint.get("average", {}))
        self.network.calibration = self.network.parse_stored_spec(checkpoint["spec"])[1]
