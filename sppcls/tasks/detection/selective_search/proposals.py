"""Selective search over a split, in parallel and cached, and the choice of its density."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from sppcls.data.dataset import Dataset
from sppcls.data.decoding.pixel_range import PixelRange
from sppcls.data.split import Split
from sppcls.data.tensor_cache import TensorCache
from sppcls.runtime.prefetch import prefetch_map
from sppcls.tasks.base import Metrics
from sppcls.tasks.detection.feature_dataset import select_images_with_objects
from sppcls.tasks.detection.proposal_method import ProposalSource
from sppcls.tasks.detection.proposal_recall import MIN_RECALL, match_proposals, summarize_recall
from sppcls.tasks.detection.selective_search.search import SEARCHES, propose
from sppcls.tasks.detection.task import DetectionTask

log = logging.getLogger(__name__)

RECALL_SAMPLE_SIZE = 500  # images


class ProposalCache(ProposalSource):
    """The proposals at `density` of images decoded with `pixel_range`, cached in `cache_dir`."""

    def __init__(self, density: int, cache_dir: Path, pixel_range: PixelRange) -> None:
        self.density, self._search = density, SEARCHES[density]
        parameters = (self._search.thresholds, pixel_range)
        self._cache = TensorCache(cache_dir, "proposals", self._search.short_side, "selective search", parameters)

    def load(self, split: Split, index: int) -> Tensor:
        search = self._search
        return self._cache.get(
            split.get_digest(index),
            lambda: propose(split.read_full(index, search.short_side), split.get_original_shape(index), search),
            lambda: not split.image_cache.has_changed(split.rows[index]),
        )

    def iterate(self, split: Split) -> Iterator[Tensor]:
        proposals = prefetch_map(lambda index: self.load(split, index), range(len(split)))
        yield from tqdm(proposals, "Proposals", len(split), leave=False, disable=None)

    def measure_recall(self, split: Split, classes: Sequence[str]) -> Metrics:
        """Search every image of `split`, and return the proposal recall of `classes`."""
        images = zip(self.iterate(split), DetectionTask(tuple(classes)).get_targets(split), strict=True)
        return summarize_recall([match_proposals(*image) for image in images], classes, self.density)


def choose_density(requested: int | str, data: Dataset, cache_dir: Path) -> int:
    """Return `requested`, or for "auto" the lowest density with MIN_RECALL on `data.train`, or else the best one."""
    if isinstance(requested, int):
        return requested
    sample, recalls = select_images_with_objects(data.train, RECALL_SAMPLE_SIZE), []
    for density in range(len(SEARCHES)):
        cache = ProposalCache(density, cache_dir, data.pixel_range)
        recalls.append(cache.measure_recall(sample, data.classes)["recall"])
        if recalls[-1] >= MIN_RECALL:
            return density
        log.info(f"At proposals.density={density}, the proposal recall on the training set is only {recalls[-1]:.0%}.")
    return recalls.index(max(recalls))
