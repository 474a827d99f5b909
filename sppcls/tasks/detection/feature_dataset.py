"""A split's cached features and proposals for one detector, and statistics of its objects."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_area
from tqdm import tqdm

from sppcls.data.dataset import Dataset
from sppcls.data.split import Split
from sppcls.features.feature_cache import FeatureCache
from sppcls.runtime.distributed import DistributedContext
from sppcls.tasks.detection.network import Detector
from sppcls.tasks.detection.proposal_method import DetectionInputs
from sppcls.tasks.detection.task import DetectionTask

SCALES = (224, 448, 672)  # the short sides that `choose_scale` selects from
MIN_OBJECT_SIZE = 32  # pixels: two feature map locations
STATISTICS_SAMPLE_SIZE = 100  # images


class DetectionFeatureDataset:
    """The inputs and targets of `split` for `network` at `scales`, or else at its spec's, cached in `cache_dir`."""

    def __init__(
        self, network: Detector, split: Split, precision: str, cache_dir: Path, scales: Sequence[int] | None = None
    ) -> None:
        self.network, self.split, self.precision = network, split, precision
        self.targets, spec = network.task.get_targets(split), network.spec
        self._proposals = spec.method.open_source(spec, cache_dir)
        self._features = {x: FeatureCache(network, precision, x, cache_dir, spec.blocks) for x in scales or spec.scales}

    def __len__(self) -> int:
        return len(self.split)

    def get_inputs(self, index: int) -> DetectionInputs:
        """Return the inputs of image `index`. Its features are loaded on demand."""
        get_features = cache(lambda short_side: self._features[short_side].get_features(self.split, index))
        proposals = self._proposals.load(self.split, index)
        return DetectionInputs(self.split.get_original_shape(index), get_features, proposals)

    def iterate_indices(self, title: str, distributed: DistributedContext | None = None) -> Iterator[int]:
        """Yield all image indices, or this rank's shard of `distributed`, with a progress bar named `title`."""
        rank, world_size = (distributed.rank, distributed.world_size) if distributed else (0, 1)
        yield from tqdm(range(rank, len(self), world_size), title, leave=False, disable=bool(rank) or None)

    def fill_caches(self, distributed: DistributedContext, should_stop: Callable[[], bool] = bool) -> None:
        """Compute the missing proposals and features of this rank's shard of `distributed`, until `should_stop`."""
        shard = self.split.select(np.arange(distributed.rank, len(self), distributed.world_size))
        if not any(should_stop() for _ in self._proposals.iterate(shard)):
            for feature_cache in self._features.values():
                feature_cache.fill(shard, should_stop)

    @torch.no_grad()
    def compute_channel_statistics(self) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation of each feature map channel, both (C, 1, 1)."""
        images, network = select_images_with_objects(self.split, STATISTICS_SAMPLE_SIZE), self.network
        cached = (x.get_features(images, index) for x in self._features.values() for index in range(len(images)))
        samples = (network.backbone.forward_trainable(x.to(network.device), network.spec.blocks).maps for x in cached)
        moments = [torch.stack(torch.var_mean(sample, dim=(0, 2, 3), correction=0)) for sample in samples]
        variances, means = torch.stack(moments).unbind(1)
        std = (variances.mean(dim=0) + means.var(dim=0, correction=0)).sqrt()
        min_std = max(0.1 * float(std.mean()), 1e-12)  # avoids amplifying a nearly constant channel
        return means.mean(dim=0).view(-1, 1, 1), std.clamp(min=min_std).view(-1, 1, 1)


def select_images_with_objects(split: Split, max_count: int) -> Split:
    """Return up to `max_count` evenly spaced images of `split` that have a box other than a crowd region."""
    has_objects = np.array([any(not a.crowd for a in sample.annotations) for sample in split.samples])
    return split.select(has_objects).subsample_evenly(max_count)


def count_max_objects(split: Split) -> int:
    """Return the maximum number of objects in an image of `split`, without crowd regions."""
    return max(sum(not a.crowd for a in sample.annotations) for sample in split.samples)


def choose_scale(data: Dataset) -> int:
    """Return the smallest of SCALES at which 90% of `data.train`'s objects and half per class span MIN_OBJECT_SIZE."""
    truths = DetectionTask(tuple(data.classes)).get_targets(data.train)
    sizes = torch.cat([box_area(x.boxes).sqrt() / min(data.train.get_original_shape(i)) for i, x in enumerate(truths)])
    labels, is_counted = torch.cat([x.labels for x in truths]), ~torch.cat([x.difficult for x in truths])
    sizes, labels = sizes[is_counted], labels[is_counted]  # as fractions of the short side
    small_size = min(sizes.quantile(0.1), *(sizes[labels == label].median() for label in labels.unique()))
    return next((scale for scale in SCALES if scale * small_size >= MIN_OBJECT_SIZE), SCALES[-1])
