"""The training step as CUDA graphs, which removes the overhead of launching kernels from Python."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from functools import partial

import torch
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from sppcls.runtime.distributed import DistributedContext
from sppcls.training.batch import Batch
from sppcls.training.cuda_graphs import CudaGraphCache

MAX_GRAPHS = 128  # default recipes have at most 100 shapes: 25 aspect ratios, two sizes and two batch sizes
MIN_STEPS = 3  # per shape, for its graph to amortize the warm-up steps of its capture

BatchShape = tuple[int, int, int]  # N, H, W


class CapturedDDP(DDPStrategy):
    """DDP without its wrapper, whose hooks run in Python. `CudaGraphTrainStep` averages the gradients."""

    def configure_ddp(self) -> None:
        pass


class CudaGraphTrainStep:
    """A whole update of `module`, with one graph per batch shape. A batch may hold any pytree of tensors.

    The shapes are selected from the sampler's plan before the first step, and any other runs eagerly.
    Several ranks replay their backward passes, average one flat buffer of gradients, and replay the
    update. So they run the same collectives, whichever shapes each has captured.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        backward: Callable[[Batch], None],
        update: Callable[[], None],
        shape_counts: Counter[BatchShape],
        distributed: DistributedContext,
    ) -> None:
        """`backward(batch)` computes the gradients, and `update` applies them. `shape_counts` covers all ranks."""
        self._module, self._optimizer, self._distributed = module, optimizer, distributed
        self._backward, self._update = backward, update
        min_count = MIN_STEPS * distributed.world_size
        self._shapes = {shape for shape, count in shape_counts.most_common(MAX_GRAPHS) if count >= min_count}
        self._weights = [weight for weight in module.parameters() if weight.requires_grad]
        self._graphs = CudaGraphCache(self._iterate_state, self._weights[0].device)
        self._buffers: dict[Hashable, Tensor] = {}  # flat memory for each leaf of a batch, which the graphs share
        self._static_leaves: dict[Hashable, list] = {}  # for each graph, the views of `_buffers` that it reads
        gradient_count = sum(map(torch.numel, self._weights)) if distributed.world_size > 1 else 0
        self._gradients = self._weights[0].new_zeros(gradient_count)
        distributed.broadcast_weights(module)

    @property
    def disable_reason(self) -> str | None:
        """Why no graph is replayed, or None."""
        return self._graphs.error if self._shapes else "no batch shape recurs"

    def __call__(self, batch: Batch, shape: BatchShape) -> None:
        """Update the weights on `batch`, which the sampler planned with `shape`."""
        with torch.autocast(self._gradients.device.type, enabled=False):
            if shape in self._shapes:
                key, static_batch = self._copy_to_static_memory(batch, shape)
                self._graphs.run(key, partial(self._run_local_step, static_batch))
            else:
                self._run_local_step(batch)
            if self._distributed.world_size > 1:
                self._distributed.all_reduce_mean(self._gradients)
                self._graphs.run("update", self._apply_averaged_gradients)

    def _copy_to_static_memory(self, batch: Batch, shape: BatchShape) -> tuple[Hashable, Batch]:
        """Return the key of the graph for `batch`, and a copy of `batch` at the addresses that this graph reads."""
        leaves, structure = tree_flatten(batch)
        key = tuple((leaf.shape, leaf.dtype) if torch.is_tensor(leaf) else leaf for leaf in leaves)
        if key not in self._static_leaves:
            self._static_leaves[key] = [
                self._allocate_view(index, leaf, shape) if torch.is_tensor(leaf) else leaf
                for index, leaf in enumerate(leaves)
            ]
        for static_leaf, leaf in zip(self._static_leaves[key], leaves, strict=True):
            if torch.is_tensor(leaf):
                static_leaf.copy_(leaf)
        return key, tree_unflatten(self._static_leaves[key], structure)

    def _allocate_view(self, index: int, leaf: Tensor, shape: BatchShape) -> Tensor:
        """Return a view like `leaf`, of a buffer that is sized for leaf `index` of the largest planned batch."""
        key = (index, leaf.dtype)
        if key not in self._buffers or len(self._buffers[key]) < leaf.numel():
            growth = max(math.prod(other) / math.prod(shape) for other in self._shapes)
            self._buffers[key] = leaf.new_empty(math.ceil(growth * leaf.numel()))
        return self._buffers[key].as_strided(leaf.shape, torch.empty_like(leaf).stride())

    def _run_local_step(self, batch: Batch) -> None:
        try:
            self._backward(batch)
            if self._distributed.world_size > 1:
                torch._foreach_copy_(self._split_gradients(), [weight.grad for weight in self._weights])  # type: ignore[misc]
            else:
                self._update()
        finally:
            self._module.zero_grad()

    def _apply_averaged_gradients(self) -> None:
        try:
            for weight, gradient in zip(self._weights, self._split_gradients(), strict=True):
                weight.grad = gradient
            self._update()
        finally:
            self._module.zero_grad()

    def _split_gradients(self) -> list[Tensor]:
        """Return views of the flat buffer with the strides of their weights, as fused optimizers require."""
        parts = self._gradients.split([weight.numel() for weight in self._weights])
        return [part.as_strided(w.shape, w.stride()) for part, w in zip(parts, self._weights, strict=True)]

    def _iterate_state(self) -> Iterator[Tensor]:
        yield from (*self._weights, *self._module.buffers(), self._gradients)
        for state in self._optimizer.state.values():
            yield from filter(torch.is_tensor, state.values())
