"""Linear probes on a network's frozen features (sections 3.2 and 3.3 of the paper)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from sppcls.data.split import Split
from sppcls.data.splitting import assign_folds, get_strata
from sppcls.errors import UserError, format_truncated_list
from sppcls.features.feature_cache import FeatureCache
from sppcls.features.linear_solver import ROW_CHUNK_SIZE, allocate_matrix
from sppcls.features.svm import fit_svms
from sppcls.inference.evaluator import chunk_by_shape, load_chunks
from sppcls.inference.views import MultiViewInference, get_chunk_size
from sppcls.models.backbones.base import eval_mode
from sppcls.models.sppnet import FEATURE_NORM, SPPNet
from sppcls.runtime.memory import get_device_budget
from sppcls.tasks.classification.calibration import (
    draw_prototype_sample,
    fit_prototypes,
    predict_uncalibrated,
    set_calibration,
)
from sppcls.tasks.classification.task import TopKPredictions

FOLD_COUNT = 3  # of the cross-validation that selects C
MAX_STATISTICS_IMAGES = 4_000  # for the standardization and for the OOD threshold
CALTECH_TRAIN, CALTECH_TEST = 30, 50  # images per class


@dataclass(frozen=True)
class FeatureExtractor:
    """Extracts features of full images to the CPU, memory-mapped in `cache_dir` if they exceed the memory."""

    inference: MultiViewInference
    cache_dir: Path
    feature_cache: FeatureCache | None = None

    @property
    def network(self) -> SPPNet:
        return self.inference.network

    def extract_pooled(self, split: Split) -> Tensor:
        """Return the (N, D) pooled features of the images of `split`."""
        inference, chunks = self.inference, chunk_by_shape(split, get_chunk_size(["full"], self.network.device))
        pooled = allocate_matrix(len(split), sum(self.network.branch_widths), self.cache_dir)
        if self.feature_cache:
            self.feature_cache.fill(split)
            bar = tqdm(chunks, "Features", leave=False, disable=None)
            parts: Iterator[Tensor] = (
                inference.pool_cached(self.feature_cache, split, chunk.tolist()) for chunk in bar
            )
        else:
            parts = map(inference.pool_full, load_chunks(split, chunks, [inference.short_side], "Features"))
        with eval_mode(self.network):
            for chunk, part in zip(chunks, parts, strict=True):
                pooled[chunk] = part.float().cpu()
        return pooled

    def fit_standardization(self, pooled: Tensor) -> None:
        """Fit the network's feature standardization, if it has one, to (N, D) `pooled` features."""
        if self.network.spec.standardise:
            sample = pooled[:: 1 + len(pooled) // MAX_STATISTICS_IMAGES]
            self.network.fit_standardization(sample.to(self.network.device))

    def extract_pre_logits(self, pooled: Tensor) -> Tensor:
        """Return the (N, F) inputs of the last layer, for (N, D) `pooled` features."""
        network = self.network
        pre_logits = allocate_matrix(len(pooled), network.classifier.in_features, self.cache_dir)
        with eval_mode(network), self.inference.enter_inference_mode():
            for rows, out in zip(pooled.split(ROW_CHUNK_SIZE), pre_logits.split(ROW_CHUNK_SIZE), strict=True):
                out.copy_(network.forward_pre_logits(rows.to(network.device)))
        return pre_logits

    def predict_top_k(self, pooled: Tensor) -> TopKPredictions:
        """Return the network's predictions for (N, D) `pooled` features."""
        network, parts = self.network, pooled[:, None].split(ROW_CHUNK_SIZE)
        return TopKPredictions.from_tensor(
            torch.cat([network.task.select_top_k(*self.inference.classify_pooled(x.to(network.device))) for x in parts])
        )

    def to_solver_device(self, features: Tensor) -> Tensor:
        """Move `features` to a CUDA device if they fit its memory budget. MPS has no float64."""
        return (
            features.to(self.network.device) if features.nbytes < get_device_budget(self.network.device) else features
        )


@torch.no_grad()
def fit_probe(
    extractor: FeatureExtractor, pooled: Tensor, split: Split, candidates: Sequence[float], seed: int
) -> float:
    """Fit SVMs on the (N, D) `pooled` features of `split`, as the last layer of `extractor.network`.

    Held-out folds of `split`, drawn with `seed`, select C among `candidates` and fit the calibration. Returns C.
    """
    network, task = extractor.network, extractor.network.task
    folds = assign_folds(split.group_ids, get_strata(split.samples, network.classes), FOLD_COUNT, seed)
    fitting_indices = np.flatnonzero(folds > 0) if folds.any() else np.arange(len(split))
    sample = draw_prototype_sample(split.select(fitting_indices), network.classes)
    fit_prototypes(extractor, pooled[fitting_indices[sample]])
    held_out = np.flatnonzero(folds == 0)
    held_out = held_out[:: 1 + len(held_out) // MAX_STATISTICS_IMAGES]
    cosines = predict_uncalibrated(network, lambda: extractor.predict_top_k(pooled[held_out])).ood_margin
    features = extractor.to_solver_device(extractor.extract_pre_logits(pooled).div_(FEATURE_NORM))
    model = fit_svms(features, task.get_targets(split), task, candidates, folds, extractor.cache_dir)
    network.classifier.weight.copy_(model.weight / FEATURE_NORM)
    network.classifier.bias.copy_(model.bias)
    set_calibration(network, cosines, thresholds=model.thresholds, temperature=model.temperature)
    return model.c


def draw_caltech_splits(
    split: Split, is_trained_on: np.ndarray, classes: list[str], count: int, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Return the training and test indices of `count` random partitions of `split`, drawn with `seed`.

    No test image is in the group of a training image, or in the (N,) mask `is_trained_on` of the backbone.
    Raises UserError, before any partition is drawn, if one of `classes` is too small.
    """
    labels = get_strata(split.samples, classes)
    class_indices = [np.flatnonzero(labels == label) for label in range(len(classes))]
    if too_small := [name for name, x in zip(classes, class_indices, strict=True) if len(x) <= CALTECH_TRAIN]:
        raise UserError(
            f"protocol=caltech101 needs more than {CALTECH_TRAIN} images per class. "
            f"These have fewer: {format_truncated_list(too_small)}."
        )

    def draw_partition(index: int) -> tuple[np.ndarray, np.ndarray]:
        shuffled = list(map(np.random.default_rng([seed, index]).permutation, class_indices))
        train = np.concatenate([indices[:CALTECH_TRAIN] for indices in shuffled])
        is_unseen = ~is_trained_on & ~np.isin(split.group_ids, split.group_ids[train])
        test = np.concatenate([indices[is_unseen[indices]][:CALTECH_TEST] for indices in shuffled])
        if len(test) == 0:
            raise UserError("No test image is left: all were trained on, or are duplicates of training images.")
        return train, test

    return map(draw_partition, range(count))
