"""BatchNorm with running statistics in training: the statistics of a batch of one shape may leak its labels."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

NormFreezing = bool | Literal["running"]

MIN_EXPLAINED_VARIANCE = 0.1  # the adjusted R² from which groups count as predicting the labels


def do_groups_predict_labels(groups: Sequence[np.ndarray], labels: np.ndarray) -> bool:
    """Return whether `groups` of indices into the (N, classes) multi-hot `labels` differ in their class frequencies."""

    def compute_squared_error(rows: np.ndarray) -> float:
        counts = rows.sum(0)
        return (counts * (1 - counts / len(rows))).sum()

    within_variance = sum(compute_squared_error(labels[group]) for group in groups) / max(len(labels) - len(groups), 1)
    total_variance = compute_squared_error(labels) / max(len(labels) - 1, 1)
    return bool(within_variance < (1 - MIN_EXPLAINED_VARIANCE) * total_variance)


def freeze_norm(network: nn.Module, mode: NormFreezing) -> None:
    """Unless `mode` is False, make the BatchNorm layers of `network` use their running statistics in training.

    The statistics are constant if `mode` is True, and updated from each batch if it is "running".
    """
    for layer in network.modules() if mode else []:
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.SyncBatchNorm):
            layer.eval()
            if mode == "running":
                layer.register_forward_pre_hook(_update_running_statistics)


def _update_running_statistics(layer: Any, inputs: tuple[Tensor]) -> None:
    """No gradient flows through the statistics: it would cancel what the images of a batch have in common."""
    if not torch.is_grad_enabled():
        return
    x = inputs[0].detach().float()
    variance, mean = torch.var_mean(x, dim=[0, *range(2, x.ndim)], correction=0)
    layer.num_batches_tracked += 1
    momentum = (1 / layer.num_batches_tracked).clamp(min=layer.momentum)  # a cumulative average at first
    layer.running_var.lerp_(variance + (1 - momentum) * (mean - layer.running_mean).square(), momentum)
    layer.running_mean.lerp_(mean, momentum)
