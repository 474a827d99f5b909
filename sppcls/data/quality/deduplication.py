"""Near-duplicates within a data set: the components that they form, and identical images with conflicting labels."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from sppcls.data.quality.leaks import compute_content_digest
from sppcls.data.quality.near_duplicates import DuplicatePairs, find_connected_components, find_near_duplicates
from sppcls.data.quality.perceptual_hash import FIELDS
from sppcls.data.split import Split
from sppcls.data.tensor_cache import TensorCache

MULTI_LABEL_FRACTION = 0.2  # of the distinct images: if so many occur under several labels, the task is multi-label
MIN_CACHED_IMAGES = 5_000  # images; fewer are searched in under a second
MIN_SCENE_SIZE = 10  # images; a smaller component with several labels may be one mislabeled image and its duplicates


class LabelConflicts(NamedTuple):
    sets: list[list[int]]  # the indices of identical images with different labels. The first two differ
    is_common: bool


def find_duplicate_pairs(split: Split, cache_dir: Path) -> DuplicatePairs:
    """Return the near-duplicates in `split`. The result for a large one is cached in `cache_dir`."""
    signatures = split.signatures
    if len(split) < MIN_CACHED_IMAGES:
        return find_near_duplicates(signatures)
    root = str(split.image_cache.directory.resolve())
    cache = TensorCache(cache_dir, "copies", split.image_cache.short_side, root, ())
    key = xxhash.xxh3_64_intdigest(signatures.tobytes())
    return DuplicatePairs(*cache.get(key, lambda: torch.from_numpy(np.stack(find_near_duplicates(signatures)))).numpy())


def select_grouping_pairs(pairs: DuplicatePairs, split: Split, strata: np.ndarray) -> list[tuple[int, int]]:
    """Return the `pairs` that keep images on one side of a split. `strata` is each image's class index.

    A component of several classes that holds most of a class is a fixed camera's scene, and grouping it would leave
    that class without validation images. Only its identical images stay together.
    """
    components = find_connected_components(pairs.first, pairs.second, len(split))
    (pair_components, classes), counts = np.unique([components, strata + 1], axis=1, return_counts=True)
    is_scene = (np.bincount(pair_components) > 1) & (np.bincount(components) >= MIN_SCENE_SIZE)
    is_scene &= np.bincount(pair_components, (2 * counts > np.bincount(strata + 1)[classes]) & (counts > 1)) > 0
    digests = _get_pixel_digests(split)
    is_kept = ~is_scene[components[pairs.first]] | (digests[pairs.first] == digests[pairs.second])
    return list(zip(pairs.first[is_kept].tolist(), pairs.second[is_kept].tolist(), strict=True))


def find_label_conflicts(split: Split, is_test: np.ndarray) -> LabelConflicts:
    """Find identical images with different labels. Those in the `is_test` mask are only compared with each other."""
    keys = 2 * np.unique(_get_pixel_digests(split), return_inverse=True)[1] + is_test
    cache, conflicts, repeated = split.image_cache, [], np.flatnonzero(np.bincount(keys)[keys] > 1).tolist()
    for candidates in _find_mixed_sets(split, repeated, keys[repeated].tolist()):
        digests = split.digests[candidates].tolist()
        if len(rows := dict(zip(digests, split.rows[candidates].tolist(), strict=True))) > 1:
            contents = {x: compute_content_digest(cache.get_file(row), x, cache.pixel_range) for x, row in rows.items()}
            digests = [contents[digest] for digest in digests]
        conflicts += _find_mixed_sets(split, candidates, digests)
    count = sum(not is_test[members[0]] for members in conflicts)
    return LabelConflicts(conflicts, count >= max(2, MULTI_LABEL_FRACTION * len(np.unique(keys[~is_test]))))


def _find_mixed_sets(split: Split, indices: list[int], keys: list[int]) -> list[list[int]]:
    """Return the sets of `indices` that have equal `keys` and different labels. The first two of each differ."""
    members, samples = defaultdict(list), split.samples
    for index, key in zip(indices, keys, strict=True):
        members[key].append(index)
    return [
        [first, *sorted(others, key=lambda index: samples[index].annotations == samples[first].annotations)]
        for first, *others in members.values()
        if any(samples[index].annotations != samples[first].annotations for index in others)
    ]


def merge_labels(split: Split, conflicts: LabelConflicts) -> tuple[Split, dict[int, str]]:
    """Give the first image of each conflict all its labels. Return the new split, and the others' reasons."""
    samples, reasons = list(split.samples), dict[int, str]()
    for first, *others in conflicts.sets:
        merged = sorted({annotation for index in (first, *others) for annotation in samples[index].annotations})
        samples[first] = samples[first]._replace(annotations=tuple(merged))
        reason = f"it is identical to {samples[first].file}, which takes its labels (data.screen=false keeps both)"
        reasons |= dict.fromkeys(others, reason)
    return replace(split, samples=samples), reasons


def describe_conflicts(split: Split, conflicts: LabelConflicts) -> dict[int, str]:
    """Return the reason to exclude each index that is in a conflict."""
    samples, reasons = split.samples, {}
    for members in conflicts.sets:
        for index in members:
            other = next(samples[i] for i in members[:2] if samples[i].annotations != samples[index].annotations)
            reasons[index] = (
                f"it is identical to {other.file}, which has other labels "
                "(data.screen=false keeps both, and data.task=multi_label merges their labels)"
            )
    return reasons


def _get_pixel_digests(split: Split) -> np.ndarray:
    return split.signatures.view(FIELDS)["digest"][:, 0]
