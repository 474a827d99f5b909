"""The cache of a frozen backbone's features of full images."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from tqdm import tqdm

from sppcls.data.decoding.resize import Shape, get_full_shape
from sppcls.data.split import Split
from sppcls.data.tensor_cache import TensorCache
from sppcls.features.fingerprint import compute_fingerprint
from sppcls.models.backbones.base import Features, eval_mode
from sppcls.models.sppnet import SPPBase
from sppcls.runtime import hardware
from sppcls.runtime.prefetch import prefetch_map

MAX_BATCH_PIXELS = 8 * 256**2  # per forward pass; more would exceed a CPU's cache. CUDA takes eight times as many


def compute_frozen_features(network: SPPBase, images: Sequence[np.ndarray], precision: str, depth: int = 0) -> Features:
    """Return `forward_frozen` at `depth`, in bfloat16, of `images`: (H, W, 3) uint8, all of one padded shape.

    `network` runs under `precision`.
    """
    height, width = network.backbone.get_padded_shape(images[0].shape[:2])
    padded = []
    for pixels in images:
        image = hardware.to_device(torch.tensor(pixels), network.device)[None].permute(0, 3, 1, 2) / 255
        padded.append(F.pad(network.normalize_images(image), (0, width - pixels.shape[1], 0, height - pixels.shape[0])))
    with hardware.enter_inference_mode(precision, network.device), eval_mode(network.backbone):
        return network.backbone.forward_frozen(torch.cat(padded), depth).to_bfloat16()


class FeatureCache:
    """Cached features at `short_side`, below the last `depth` blocks. Networks of the same fingerprint share them."""

    def __init__(self, network: SPPBase, precision: str, short_side: int, cache_dir: Path, depth: int = 0) -> None:
        self.network, self.precision, self.short_side, self.depth = network, precision, short_side, depth
        cache_key = (compute_fingerprint(network, short_side, depth), precision, network.spec.pixel_range)
        self._cache = TensorCache(cache_dir, "maps", short_side, network.spec.name, cache_key)

    def get_features(self, split: Split, index: int) -> Features:
        """Return the features of image `index` of `split`, on the CPU. They are computed on a cache miss."""

        def compute() -> tuple[torch.Tensor, ...]:
            return tuple(self._compute_features([split.read_full(index, self.short_side)]))

        def is_unchanged() -> bool:
            return not split.image_cache.has_changed(split.rows[index])

        return Features(*self._cache.get(split.get_digest(index), compute, is_unchanged))

    def refresh_index(self) -> None:
        """Memory-map the features that other processes have written, so that reading them opens no file."""
        self._cache.refresh_index()

    def iterate_batches(self, split: Split, indices: Sequence[int]) -> Iterator[tuple[list[int], Features]]:
        """Yield (batch indices, features on the network's device) for the images of `split` at `indices`."""
        for group in self._group_by_shape(split, indices):
            parts = zip(*(self.get_features(split, index) for index in group), strict=True)
            yield group, Features(*map(torch.cat, parts)).to(self.network.device)

    def fill(self, split: Split, should_stop: Callable[[], bool] = bool) -> None:
        """Compute the missing features of `split`, until the cache is full or `should_stop` returns True."""
        missing = [index for index in range(len(split)) if not self._cache.contains(split.get_digest(index))]
        groups = self._group_by_shape(split, missing)
        order = [index for group in groups for index in group]
        images = prefetch_map(lambda index: split.read_full(index, self.short_side), order, ahead=32)

        def iterate_entries() -> Iterator[tuple[int, tuple[torch.Tensor, ...]]]:
            for group in groups:
                if self._cache.is_full or should_stop():
                    return
                batch = [part.cpu().split(1) for part in self._compute_features(list(islice(images, len(group))))]
                for index, features in zip(group, zip(*batch, strict=True), strict=True):
                    if not split.image_cache.has_changed(split.rows[index]):
                        yield split.get_digest(index), features

        written = prefetch_map(lambda item: self._cache.put(*item), iterate_entries(), workers=1, ahead=64)
        for _ in tqdm(written, f"Feature maps, {self.short_side} px", len(missing), leave=False, disable=None):
            pass

    def _compute_features(self, images: Sequence[np.ndarray]) -> Features:
        return compute_frozen_features(self.network, images, self.precision, self.depth)

    def _group_by_shape(self, split: Split, indices: Sequence[int]) -> list[list[int]]:
        """Return batches of `indices` with one padded shape each, largest first so that the others reuse its memory."""

        def get_sort_key(index: int) -> tuple[int, Shape]:
            full_shape = get_full_shape(split.get_original_shape(index), self.short_side)
            shape = self.network.backbone.get_padded_shape(full_shape)
            return math.prod(shape), shape

        groups, max_pixels = [], MAX_BATCH_PIXELS * (8 if self.network.device.type == "cuda" else 1)
        for (pixel_count, _), members in groupby(sorted(indices, key=get_sort_key, reverse=True), get_sort_key):
            while group := list(islice(members, max(1, max_pixels // pixel_count))):
                groups.append(group)
        return groups
