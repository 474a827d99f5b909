"""Collective communication between the ranks of one job."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from sppcls.errors import UserError

# A rank may wait while another machine decodes a million images. A crashed rank is
# still detected immediately, because its connections close.
COLLECTIVE_TIMEOUT = timedelta(days=30)


class DistributedContext:
    """This process's rank and collectives. Control messages use a gloo group, so they never synchronize a GPU."""

    def __init__(self) -> None:
        is_initialized = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if is_initialized else 0
        self.world_size = dist.get_world_size() if is_initialized else 1
        self._group: Any = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT) if self.world_size > 1 else None

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the one process that writes the results."""
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order, on every rank."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def all_reduce_max(self, *values: int) -> list[int]:
        """Return the maximum over the ranks of each of `values`. Cheap enough for every step."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()

    def barrier(self) -> None:
        """Block until every rank has called this."""
        self.all_reduce_max(0)

    def check_equal_on_all_ranks(self, data: object) -> None:
        """Raise UserError unless `data`, a fingerprint of the data set, is equal on all ranks."""
        if any(other != data for other in self.gather(data)):
            raise UserError("The ranks do not see the same images. Give every machine the same data.root.")

    def broadcast_weights(self, module: torch.nn.Module) -> None:
        """Copy the parameters of `module` from rank 0 to every rank."""
        for parameter in module.parameters() if self.world_size > 1 else []:
            dist.broadcast(parameter.detach(), src=0)

    def all_reduce_mean(self, tensor: torch.Tensor) -> None:
        """Average `tensor` over the ranks in place, on its device."""
        dist.all_reduce(tensor.div_(self.world_size))

    def broadcast_buffers(self, module: torch.nn.Module) -> None:
        """Copy the buffers of `module` (BatchNorm statistics) to every rank from rank 0, which saves them."""
        if self.world_size > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, src=0)
