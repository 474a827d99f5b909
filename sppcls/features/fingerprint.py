"""A hash of what a backbone's frozen layers compute, which is the key of their cached features."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version
from inspect import unwrap
from types import CodeType, FunctionType
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sppcls.models.backbones.base import eval_mode
from sppcls.models.sppnet import SPPBase

_SCALAR_TYPES = (bool, int, float, str, type(None))


def compute_fingerprint(network: SPPBase, short_side: int, depth: int) -> str:
    """Return a hash of the function that `network` applies below its last `depth` blocks, at `short_side`.

    A built-in architecture is identified by its name. A custom backbone is arbitrary code, so its hash covers the
    operators of one forward pass and, for branches that this pass does not take, its modules' code and attributes.
    """
    backbone, spec, hasher = network.backbone, network.spec, xxhash.xxh3_64()
    architecture = (spec.family, spec.name, spec.norm, backbone.channels, backbone.hooked_blocks, depth)
    hasher.update(repr((architecture, version("timm") if spec.family == "timm" else None)).encode())
    trainable_ids = {
        id(tensor) for block in backbone.get_top_blocks(depth) for tensor in block.state_dict(keep_vars=True).values()
    }
    for tensor in (network.mean, network.std, *backbone.state_dict(keep_vars=True).values()):
        if id(tensor) not in trainable_ids:
            hasher.update(_hash_tensor(tensor).encode())
    if spec.family == "own":
        hasher.update(repr([list(_describe_module(module)) for module in backbone.modules()]).encode())
        hasher.update(repr(_trace_operators(network, short_side, depth)).encode())
    return hasher.hexdigest()


def _hash_tensor(tensor: Tensor) -> str:
    values = tensor.detach().to_dense().to("cpu", copy=True, memory_format=torch.contiguous_format).flatten()
    return f"{tensor.dtype}{list(tensor.shape)}{xxhash.xxh3_64_hexdigest(values.view(torch.uint8).numpy())}"


def _describe_module(module: nn.Module) -> Iterator[object]:
    """Yield the scalar attributes of `module`, and the bytecode of its methods that are not from torch or sppcls."""
    functions = [value for value in vars(module).values() if isinstance(value, FunctionType)]
    for module_type in type(module).__mro__:
        yield module_type.__name__
        if module_type.__module__.partition(".")[0] not in ("torch", "sppcls"):
            functions += [unwrap(value) for value in vars(module_type).values() if callable(value)]
    yield [_describe_code(function.__code__) for function in functions if isinstance(function, FunctionType)]
    for name, value in sorted(vars(module).items()):
        if name != "training" and all(isinstance(leaf, _SCALAR_TYPES) for leaf in tree_leaves(value)):
            yield name, tree_leaves(value)


def _describe_code(constant: object) -> object:
    """Return `constant`, or a code object's content, in a form whose repr is the same in every process."""
    if isinstance(constant, CodeType):
        return constant.co_code, constant.co_names, list(map(_describe_code, constant.co_consts))
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _trace_operators(network: SPPBase, short_side: int, depth: int) -> list[str]:
    """Return the operators that `forward_frozen` calls for a fixed random image, with their arguments."""
    shape, device = (1, 3, short_side, short_side * 4 // 3), network.device
    with (
        torch.inference_mode(False),  # the caller's modes would change which operators are dispatched
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        eval_mode(network.backbone),
    ):
        images = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
        with (recorder := _OperatorRecorder()):
            features = network.backbone.forward_frozen(images, depth)
        return [*recorder.calls, *map(recorder.identify_tensor, features)]


class _OperatorRecorder(TorchDispatchMode):
    """Records operator calls. Their results are identified by position, so rounding does not affect the record."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []
        self._results: dict[int, tuple[Tensor, str]] = {}  # by id; the reference keeps the id from being reused

    def identify_tensor(self, tensor: Tensor) -> str:
        """Return the position of the call that produced `tensor`, or else a hash of its values."""
        return self._results[id(tensor)][1] if id(tensor) in self._results else _hash_tensor(tensor)

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.calls.append(f"{operator}{tree_map_only(Tensor, self.identify_tensor, (args, kwargs))}")
        result = operator(*args, **(kwargs or {}))
        for index, leaf in enumerate(tree_leaves(result)):
            if isinstance(leaf, Tensor):
                self._results[id(leaf)] = leaf, f"%{len(self.calls)}.{index}"
        return result
