"""Evaluation of test-time views on a split, with each image on exactly one rank."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from sppcls.data.decoding.resize import get_full_shape
from sppcls.data.split import Split
from sppcls.features.feature_cache import FeatureCache
from sppcls.inference.top_k import TopKPredictions
from sppcls.inference.views import ClassifierEnsemble, ResizedImages, Scores, View, get_chunk_size
from sppcls.runtime.distributed import DistributedContext
from sppcls.runtime.memory import get_device_budget
from sppcls.runtime.prefetch import prefetch_map


class EvaluationInterrupted(Exception):
    """`should_stop` ended the evaluation early."""


def chunk_by_shape(split: Split, chunk_size: int) -> list[np.ndarray]:
    """Return the indices of `split` in chunks of `chunk_size`, sorted by aspect ratio so that each has few shapes.

    The most elongated images come first, so that later batches reuse their memory.
    """
    height, width = split.original_shapes.T
    order = np.lexsort([width > height, np.minimum(height, width) / np.maximum(height, width)])
    return [order[start : start + chunk_size] for start in range(0, len(order), chunk_size)]


def load_chunks(
    split: Split, chunks: Sequence[np.ndarray], short_sides: Iterable[int], title: str | None
) -> Iterator[list[ResizedImages]]:
    """Yield each of `chunks` of `split` as images at `short_sides`, prefetched. `title` labels a progress bar."""

    def load_image(index: int) -> ResizedImages:
        return {short_side: split.read_full(index, short_side) for short_side in short_sides}

    indices = [index for chunk in chunks for index in chunk]
    images = prefetch_map(load_image, indices, ahead=max(map(len, chunks), default=1))
    with tqdm(desc=title, total=len(indices), leave=False, disable=None if title else True) as bar:
        for chunk in chunks:
            yield list(islice(images, len(chunk)))
            bar.update(len(chunk))


class Evaluator:
    """Scores every image of `split` under each of `views`, with the current weights of `ensemble` at each call.

    Ranks take whole chunks, so each image is in the same batch as in a single process. The host synchronizes with the
    device once, at the end.
    """

    def __init__(
        self,
        ensemble: ClassifierEnsemble,
        split: Split,
        views: Sequence[View],
        distributed: DistributedContext,
        repeated: bool = False,
        feature_cache: FeatureCache | None = None,
    ) -> None:
        """With `repeated`, input batches stay on a CUDA device between calls if they fit the memory budget.

        `feature_cache`, which belongs to a single network, is used if the only view is "full".
        """
        self._feature_cache = feature_cache if list(views) == ["full"] else None
        self._ensemble, self._split, self._views, self._distributed = ensemble, split, views, distributed
        self._chunks = chunk_by_shape(split, get_chunk_size(views, ensemble.device))
        self._local_chunks = self._chunks[distributed.rank :: distributed.world_size]
        self._title = "Scoring" if distributed.is_rank_zero else None
        self._cached_batches: list[Any] = []
        self._caches_batches = repeated and ensemble.device.type == "cuda" and self._do_batches_fit()

    def _do_batches_fit(self) -> bool:
        short_side = max(self._ensemble.get_short_sides(self._views))
        shapes = map(tuple, self._split.original_shapes.tolist())
        byte_count = 3 * len(self._views) * sum(math.prod(get_full_shape(shape, short_side)) for shape in shapes)
        return byte_count / self._distributed.world_size < get_device_budget(self._ensemble.device)

    def _iterate_batches(self) -> Iterator[list[Any]]:
        """Yield the input batches of each view, for each of this rank's chunks."""
        uncached = self._local_chunks[len(self._cached_batches) :]
        yield from self._cached_batches
        short_sides = self._ensemble.get_short_sides(self._views)
        for images in load_chunks(self._split, uncached, short_sides, self._title) if uncached else []:
            batches = [self._ensemble.prepare_batches(images, view) for view in self._views]
            if self._caches_batches:
                self._cached_batches.append(batches)
            yield batches

    def _iterate_scores(self) -> Iterator[list[Scores]]:
        """Yield the scores of each view, for each of this rank's chunks."""
        if self._feature_cache is None:
            yield from (list(map(self._ensemble.compute_scores, batches)) for batches in self._iterate_batches())
            return
        (inference,) = self._ensemble.members
        for chunk in tqdm(self._local_chunks, self._title, leave=False, disable=None if self._title else True):
            self._feature_cache.fill(self._split.select(chunk))
            pooled = inference.pool_cached(self._feature_cache, self._split, chunk.tolist())
            yield [inference.classify_pooled(pooled[:, None])]

    def predict_top_k(self, should_stop: Callable[[], bool] = lambda: False) -> dict[str, TopKPredictions]:
        """Return the predictions by view. If `should_stop` is true on any rank, all raise `EvaluationInterrupted`."""
        ensemble, task, top_k = self._ensemble, self._ensemble.task, []
        with ensemble.members[0].enter_inference_mode():  # autocast caches its converted weights within this block
            stream = self._iterate_scores()
            while not should_stop() and (scores := next(stream, None)):
                top_k.append(torch.stack([task.select_top_k(*view) for view in scores], dim=1))
        local_result = self._local_chunks[: len(top_k)], [torch.cat(top_k).cpu()] if top_k else []
        chunks, parts = (list(chain(*x)) for x in zip(*self._distributed.gather(local_result), strict=True))
        if len(chunks) < len(self._chunks):
            raise EvaluationInterrupted
        by_view = torch.cat(parts)[np.concatenate(chunks).argsort()].unbind(1)
        return dict(zip(self._views, map(TopKPredictions.from_tensor, by_view), strict=True))
