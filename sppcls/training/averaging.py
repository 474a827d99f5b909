"""Weight averaging (Izmailov et al., 2018): a run ends with the mean of the weights of its last steps."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

SNAPSHOT_COUNT = 32  # steps in the mean: adjacent steps add little, and each costs a pass over memory


@dataclass
class WeightAverage:
    """The mean of a network's parameters and buffers. It allocates memory only at its first snapshot.

    The field names are those that checkpoints store under `average`.
    """

    share: float  # the final fraction of the run that is averaged
    count: int = 0
    means: list[Tensor] = field(default_factory=list)

    @torch.no_grad()
    def update(self, network: nn.Module, step: int, total: int) -> None:
        """Add `network` to the mean if a snapshot is due before `step`, which counts from 0 to `total` − 1."""
        remaining, window = total - step, round(self.share * total)
        if remaining > window or remaining % max(1, window // SNAPSHOT_COUNT):
            return
        tensors, self.count = _list_float_tensors(network), self.count + 1
        if self.means:
            self.means = [mean.to(tensor.device) for mean, tensor in zip(self.means, tensors, strict=True)]
            torch._foreach_lerp_(self.means, tensors, 1 / self.count)
        else:
            self.means = [tensor.detach().clone() for tensor in tensors]

    @torch.no_grad()
    def apply(self, network: nn.Module) -> None:
        """Copy the mean, if there is one, into `network`, and reset it."""
        if self.means:
            torch._foreach_copy_(_list_float_tensors(network), self.means)
        self.count, self.means = 0, []


def _list_float_tensors(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.is_floating_point()]
