"""The detector's LightningModule."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sppcls.tasks.detection.feature_dataset import DetectionFeatureDataset
from sppcls.tasks.detection.network import Detector
from sppcls.tasks.detection.recipe import DetectorRecipe
from sppcls.training.batch import Batch
from sppcls.training.module import BaseTrainingModule
from sppcls.training.optimizers import build_fused_optimizer
from sppcls.training.validator import Validator

BUCKET_SIZE = 16  # batches, whose images are sorted by aspect ratio together
BACKBONE_LR_FACTOR = 0.05  # of the recipe's learning rate, for the backbone's trained blocks


class DetectionModule(BaseTrainingModule):
    """A batch holds only a list of image indices, which depends on the seed, the epoch and the batch index alone.

    The step loads the features, since they may pass through trained blocks before they are padded.
    """

    network: Detector

    def __init__(
        self,
        dataset: DetectionFeatureDataset,
        recipe: DetectorRecipe,
        batch_size: int,
        seed: int,
        validator: Validator,
        patience: int | None,
    ) -> None:
        """`batch_size` is the maximum number of images per rank and step."""
        super().__init__(validator, seed, float(recipe.lr), patience)
        self.dataset, self.recipe, self.batch_size = dataset, recipe, batch_size
        self.method = dataset.network.spec.method
        self.has_unused_parameters = recipe.regressor != "head"

    def configure_optimizers(self) -> torch.optim.Optimizer:
        backbone, trained = set(self.network.backbone.parameters()), [x for x in self.parameters() if x.requires_grad]
        groups = [
            {"params": weights, "peak_lr": factor * self.peak_lr, "weight_decay": self.recipe.weight_decay}
            for in_backbone, factor in ((False, 1), (True, BACKBONE_LR_FACTOR))
            if (weights := [weight for weight in trained if (weight in backbone) == in_backbone])
        ]
        return build_fused_optimizer(groups, self.recipe.optimizer, sgd_momentum=0.9)

    def count_batches(self) -> int:
        return math.ceil(len(self.dataset) / (self.batch_size * self.distributed.world_size))

    def iterate_batches(self, epoch: int, start: int) -> Iterator[Batch]:
        """A few images may repeat, so that every rank has the same number."""
        generator, world_size = np.random.default_rng([self.seed, epoch]), self.distributed.world_size
        order = generator.permutation(len(self.dataset))
        indices = np.resize(order, world_size * math.ceil(len(order) / world_size))[self.distributed.rank :: world_size]
        batch_order = np.arange(self.count_batches())
        if self.method.pads_batches:  # similar aspect ratios minimize the padding
            heights, widths = self.dataset.split.original_shapes[indices].T
            buckets = np.arange(len(indices)) // (BUCKET_SIZE * self.batch_size)
            indices = indices[np.lexsort([widths / heights, buckets])]
            generator.shuffle(batch_order)
        batches = np.array_split(indices, len(batch_order))
        return (Batch(None, None, batches[index].tolist()) for index in batch_order[start:])

    def get_image_size(self, epoch: int) -> int:
        """Return the short side in `epoch`. Padded batches alternate scales; otherwise each RoI selects its scale."""
        scales = self.network.spec.scales
        return scales[-1 - epoch % len(scales)] if self.method.pads_batches else scales[-1]

    def compute_lr_factor(self, fraction: float) -> float:
        return self.recipe.compute_lr_factor(fraction)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        self.record_batch(batch)
        network, recipe = self.network, self.recipe
        pooled, targets, proposal_loss = self.method.sample_rois(self, batch.indices)
        logits, offsets = network(pooled)
        loss = network.task.compute_loss(logits, offsets, targets, recipe.graded, recipe.regressor == "head")
        loss = loss + proposal_loss
        self.loss_sum += loss.detach() * len(batch.indices)
        return loss

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        # SVMs and ridge regressors are refitted after further epochs.
        checkpoint["state_dict"] = {name: checkpoint["state_dict"][name] for name in self.state_dict()}
