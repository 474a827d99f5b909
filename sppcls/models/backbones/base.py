"""The backbone interface: feature maps at any image size, in one pass or split into frozen and trainable blocks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sppcls.data.decoding.resize import Shape
from sppcls.ops.projection import FeatureAxis

DUMMY_INPUT_SHAPE = (128, 128)

# The block statistics of the current forward pass. A context variable, so that threads can share a network.
_block_statistics: ContextVar[list[Tensor] | None] = ContextVar("block_statistics", default=None)


class Features(NamedTuple):
    """The output of a backbone, or of its frozen blocks, for N images."""

    maps: Tensor  # (N, C, h, w)
    tokens: Tensor  # (N, P, C): a transformer's class and register tokens. For other networks P is 0
    block_statistics: Tensor  # (N, T): per-channel mean and std after each hooked block so far

    def to_bfloat16(self) -> "Features":
        """Return `maps` and `tokens` in bfloat16. Detectors always do, since other rounding changes NMS's result."""
        return Features(self.maps.bfloat16(), self.tokens.bfloat16(), self.block_statistics)

    def to(self, device: torch.device) -> "Features":
        """Return the features on `device`, in float32."""
        return Features(*(part.to(device, non_blocking=device.type == "cuda").float() for part in self))


class Backbone(nn.Module, ABC):
    """Maps normalized images (N, 3, H, W) of any size to feature maps (N, `channels`, h, w)."""

    name: str  # of its architecture
    channels: int
    patch: int | None = None  # a transformer's patch size, in pixels
    has_class_token = False  # whether its pretrained head reads a class token
    mean: tuple[float, ...]  # the input normalization that its weights expect, of RGB in [0, 1]
    std: tuple[float, ...]
    hooked_blocks: tuple[int, ...] = ()
    statistics_width = 0

    @property
    def pooled_norm(self) -> nn.LayerNorm | None:
        """The LayerNorm that followed global pooling in pretraining, if any."""
        return None

    @abstractmethod
    def forward_features(self, images: Tensor) -> Tensor:
        """Return the last block's output for normalized `images`, in the model's native layout (see `unpack`)."""

    def get_axis(self, pixel_count: int, location_count: int) -> FeatureAxis:
        """Return the geometry of `location_count` map locations along `pixel_count` pixels: by default, a tiling."""
        return FeatureAxis(location_count, pixel_count / location_count, (pixel_count / location_count - 1) / 2)

    def get_padded_shape(self, shape: Shape) -> Shape:
        """Return the (H, W) to which a normalized image of `shape` is zero-padded. Equal results can share a batch."""
        return shape

    def get_grid_shape(self, shape: Sequence[int]) -> Sequence[int]:
        """Return a transformer's patch grid (rows, columns) for an image of `shape` (H, W). Empty for other models."""
        return ()

    def unpack(self, output: Tensor, grid: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Split a block's `output` into maps (N, C, h, w) and tokens (N, P, C). An empty `grid` gives a single row."""
        return output, output.new_empty(output.shape[0], 0, output.shape[1])

    def pack(self, feature_maps: Tensor, tokens: Tensor) -> Tensor:
        """Return `feature_maps` and `tokens` in the native layout: the inverse of `unpack`."""
        return feature_maps

    def forward(self, images: Tensor) -> Tensor:
        return self.unpack(self.forward_features(images), self.get_grid_shape(images.shape[2:]))[0]

    @cached_property
    def blocks(self) -> list[nn.Sequential]:
        """The units that can run independently: each layer with weight matrices, plus its norms and activations."""
        blocks: list[nn.Sequential] = []
        for layer in _find_sequential_layers(self):
            if any(parameter.ndim > 1 for parameter in layer.parameters()):
                blocks.append(nn.Sequential())
            if blocks:
                blocks[-1].append(layer)
        return blocks

    def get_top_blocks(self, depth: int) -> list[nn.Sequential]:
        """Return the last `depth` of `blocks`."""
        return self.blocks[-depth:] if depth else []

    def freeze_below(self, depth: int) -> None:
        """Disable the gradients of all parameters outside the last `depth` blocks."""
        trainable = {parameter for block in self.get_top_blocks(depth) for parameter in block.parameters()}
        for parameter in set(self.parameters()) - trainable:
            parameter.requires_grad_(False)

    def register_feature_hooks(self, block_indices: tuple[int, ...]) -> None:
        """Record `Features.block_statistics` after the blocks with the zero-based `block_indices` in later passes."""
        if block_indices != self.hooked_blocks:
            assert not self.hooked_blocks
            for index in block_indices:
                self.blocks[index][-1].register_forward_hook(self._record_statistics)
            self.hooked_blocks = block_indices
            with eval_mode(self), torch.no_grad():
                features = self.forward_frozen(self.make_dummy_input(DUMMY_INPUT_SHAPE))
            self.statistics_width = features.block_statistics.shape[1]

    def make_dummy_input(self, shape: Shape) -> Tensor:
        """Return a zero image (1, 3, H, W) of `shape`, on the backbone's device."""
        return next(self.parameters()).new_zeros(1, 3, *shape)

    def forward_frozen(self, images: Tensor, depth: int = 0) -> Features:
        """Return the input of the last `depth` blocks for normalized `images`, or the final output if `depth` is 0."""

        def exit_early(_: nn.Module, inputs: tuple[Tensor]) -> None:
            raise _EarlyExit(inputs[0])

        with ExitStack() as stack:
            statistics = stack.enter_context(self._collect_statistics(images.new_empty(images.shape[0], 0)))
            if depth:
                stack.enter_context(self.blocks[-depth][0].register_forward_pre_hook(exit_early))
            try:
                output = self.forward_features(images)
            except _EarlyExit as early_exit:
                output = early_exit.args[0]
        return Features(*self.unpack(output, self.get_grid_shape(images.shape[2:])), torch.cat(statistics, dim=1))

    def forward_trainable(self, features: Features, depth: int) -> Features:
        """Apply the last `depth` blocks to `features`, which come from `forward_frozen` with the same `depth`."""
        if not depth:
            return features
        with self._collect_statistics(features.block_statistics) as statistics:
            output = self.pack(features.maps, features.tokens)
            for block in self.get_top_blocks(depth):
                output = block(output)
        return Features(*self.unpack(output, features.maps.shape[2:]), torch.cat(statistics, dim=1))

    @contextmanager
    def _collect_statistics(self, initial_statistics: Tensor) -> Iterator[list[Tensor]]:
        statistics = [initial_statistics]
        token = _block_statistics.set(statistics) if self.hooked_blocks else None
        try:
            yield statistics
        finally:
            if token:
                _block_statistics.reset(token)

    def _record_statistics(self, _: nn.Module, __: object, output: Tensor) -> None:
        if (statistics := _block_statistics.get()) is not None:
            activations = self.unpack(output, ())[0].flatten(2).mT.float()
            activations = F.layer_norm(activations, activations.shape[2:])
            mean = activations.mean(dim=1)
            statistics += [mean, ((activations - mean[:, None]).square().mean(dim=1) + 1e-6).sqrt()]


@contextmanager
def eval_mode(network: nn.Module) -> Iterator[None]:
    """Put `network` in eval mode, and restore each submodule's mode on exit."""
    modes = {module: module.training for module in network.modules()}
    try:
        network.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


class _EarlyExit(Exception):
    """Ends a forward pass early. Its argument is the activation at that point."""


def _find_sequential_layers(backbone: Backbone) -> list[nn.Module]:
    """Return the longest suffix of `backbone`'s layers in which each takes only the previous layer's output.

    It is found by tracing a forward pass, since timm's families share no interface for starting at an inner layer.
    """

    def iterate_layers(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_container = isinstance(child, nn.Sequential | nn.ModuleList) or module is backbone
            yield from iterate_layers(child) if is_container else [child]

    def record_call(layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], output: object) -> None:
        calls.append((layer, [*args, *kwargs.values()], output))

    calls: list[tuple[nn.Module, list[object], object]] = []
    with ExitStack() as stack, eval_mode(backbone), torch.no_grad():
        for layer in iterate_layers(backbone):
            stack.enter_context(layer.register_forward_hook(record_call, with_kwargs=True))
        expected: object = backbone.forward_features(backbone.make_dummy_input(DUMMY_INPUT_SHAPE))
    layers: list[nn.Module] = []
    for layer, (layer_input, *extra_inputs), output in reversed(calls):
        if output is not expected or any(extra is not None and extra is not False for extra in extra_inputs):
            break
        layers.insert(0, layer)
        expected = layer_input
    return layers
