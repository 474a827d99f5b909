"""Training batches of cached features, for a network whose lower blocks are frozen."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sppcls.data.decoding.resize import Shape
from sppcls.data.sampler import MultiSizeSampler
from sppcls.data.split import Split
from sppcls.features.feature_cache import FeatureCache
from sppcls.models.backbones.base import Features
from sppcls.runtime import hardware


class CachedFeatureLoader:
    """Samples `keep_fraction` of each feature map's locations (patch dropout): a cheaper step, and its augmentation."""

    def __init__(
        self, split: Split, targets: np.ndarray, sampler: MultiSizeSampler, cache: FeatureCache, keep_fraction: float
    ) -> None:
        self.split, self.targets, self.sampler = split, targets, sampler
        self.cache, self.keep_fraction = cache, keep_fraction
        cache.refresh_index()

    def iterate_epoch(self, epoch: int, start: int = 0) -> Iterator[tuple[Features, Tensor]]:
        """Yield features and their targets, on the device, from batch index `start` of `epoch` on."""
        device = self.cache.network.device
        subsample = sample_stratified_locations if self.cache.network.backbone.patch else crop_random_window
        for step, (indices, _) in list(enumerate(self.sampler.plan_batches(epoch)))[start:]:
            generator = np.random.default_rng([self.sampler.seed, epoch, step, self.sampler.rank, 1])
            cached = [self.cache.get_features(self.split, index) for index in indices.tolist()]
            height, width = (
                math.ceil(min(x.maps.shape[axis] for x in cached) * math.sqrt(self.keep_fraction)) for axis in (2, 3)
            )
            sampled = [x._replace(maps=subsample(x.maps, (height, width), generator)) for x in cached]
            features = Features(*(hardware.to_device(torch.cat(x), device) for x in zip(*sampled, strict=True)))
            yield features.to(device), hardware.to_device(torch.from_numpy(self.targets[indices]), device)


def sample_stratified_locations(feature_maps: Tensor, shape: Shape, generator: np.random.Generator) -> Tensor:
    """Return (N, C, *shape): one random location of (N, C, h, w) `feature_maps` per bin of a grid of `shape`.

    A transformer accepts any subset, since its patch tokens encode their positions.
    """
    positions = np.indices(shape) + generator.random((2, *shape))
    rows, columns = (
        torch.from_numpy((positions[axis] * feature_maps.shape[2 + axis] / shape[axis]).astype(int)) for axis in (0, 1)
    )
    return feature_maps[:, :, rows, columns]


def crop_random_window(feature_maps: Tensor, shape: Shape, generator: np.random.Generator) -> Tensor:
    """Return a random (N, C, *shape) crop of (N, C, h, w) `feature_maps`. A convolution needs adjacent locations."""
    top, left = (int(generator.integers(feature_maps.shape[2 + axis] - shape[axis] + 1)) for axis in (0, 1))
    return feature_maps[:, :, top : top + shape[0], left : left + shape[1]]
