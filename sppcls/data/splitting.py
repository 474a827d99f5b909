"""Stratified hold-out splits and folds that keep the images of a group together."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from unicodedata import normalize

import numpy as np
from xxhash import xxh3_64_intdigest as _hash

from sppcls.data.annotations.records import Sample
from sppcls.data.quality.near_duplicates import find_connected_components
from sppcls.data.split import Split


def get_strata(samples: Sequence[Sample], classes: Sequence[str]) -> np.ndarray:
    """Return the index in `classes` of the rarest class of each of `samples`, or −1 for an image without any."""
    class_indices = {name: index for index, name in enumerate(classes)}
    labels = [[class_indices[a.label] for a in sample.annotations if not a.crowd] for sample in samples]
    counts = Counter(label for image_labels in labels for label in image_labels)
    return np.array([min(image_labels, key=counts.__getitem__, default=-1) for image_labels in labels])


def draw_balanced_sample(split: Split, classes: Sequence[str], size: int) -> np.ndarray:
    """Return the sorted indices of up to `size` images of `split`, as balanced over `classes` as possible."""
    strata = get_strata(split.samples, classes)
    order = np.lexsort([split.digests, strata])
    rank_in_class = np.arange(len(order)) - strata[order].searchsorted(strata[order])
    return np.sort(order[rank_in_class.argsort(kind="stable")[:size]])


def compute_group_ids(
    digests: np.ndarray, groups: Sequence[str | None], duplicates: Iterable[tuple[int, int]] = ()
) -> np.ndarray:
    """Return an (N,) uint64 hash, equal for images that `groups`, equal `digests` or pairs of `duplicates` connect."""
    # The nodes are the group names' hashes and then the digests, each sorted. A component's first node is its id.
    name_hashes = np.array([_hash(os.fsencode(normalize("NFC", name))) for name in groups if name], np.uint64)
    name_hashes, name_nodes = np.unique(name_hashes, return_inverse=True)
    hashes = np.concatenate([name_hashes, np.unique(digests)])
    nodes = len(name_hashes) + np.unique(digests, return_inverse=True)[1]
    first, second = nodes[np.array(list(duplicates), int).reshape(-1, 2).T]
    members = nodes[np.array([bool(name) for name in groups], bool)]
    components = find_connected_components(np.r_[first, name_nodes], np.r_[second, members], len(hashes))
    ids = hashes[np.unique(components, return_index=True)[1]]
    # The minimum of many hashes is small, which would send large components to validation. So it is hashed again.
    for component in np.unique(components[first[first != second]]):
        ids[component] = _hash(int(ids[component]).to_bytes(8))
    return ids[components[nodes]]


def hold_out(group_ids: np.ndarray, strata: np.ndarray, fraction: float) -> np.ndarray:
    """Return an (N,) mask of the validation images, about `fraction` of each of the `strata`.

    An image's side follows from its hash in `group_ids`, so it is stable when other images are added or removed. Only a
    class that has no image on one side gets its nearest group moved there.
    """
    held = group_ids < np.uint64(fraction * 2**64)
    order = strata.argsort(kind="stable")
    classes = np.split(order, np.flatnonzero(np.diff(strata[order])) + 1)
    for members in classes:
        if not held[members].any() and len(set(group_ids[members])) > 1:
            held[group_ids == group_ids[members].min()] = True
    for members in classes:  # second, because a class needs training images more
        if held[members].all():
            held[group_ids == group_ids[members].max()] = False
    return held


def rebalance_hold_out(held: np.ndarray, group_ids: np.ndarray, strata: np.ndarray, fraction: float) -> np.ndarray:
    """Return the mask `held`, with groups moved until each class holds out 0.5 to 1.5 times `fraction`.

    With few large groups, chance alone may hold out most of a class. No class loses its last group on either side, so
    the range may not be reached.
    """
    hashes, first, group_indices = np.unique(group_ids, return_index=True, return_inverse=True)
    (pair_groups, classes), counts = np.unique([group_indices, strata + 1], axis=1, return_counts=True)
    sizes, is_held = np.maximum(np.bincount(strata + 1), 1), held[first]
    held_counts, starts = np.bincount(strata + 1, held), pair_groups.searchsorted(np.arange(len(hashes) + 1))

    def compute_cost(held_counts: np.ndarray, sizes: np.ndarray) -> float:
        excess = np.maximum(np.abs(held_counts / sizes - fraction) - fraction / 2, 0)
        return float((excess + (held_counts == 0) + 1e6 * (held_counts == sizes)).sum())

    for index in np.abs(hashes / 2**64 - fraction).argsort(kind="stable").tolist():  # nearest to the threshold first
        group_classes, change = (array[starts[index] : starts[index + 1]] for array in (classes, counts))
        moved = held_counts[group_classes] + (-change if is_held[index] else change)
        cost = compute_cost(held_counts[group_classes], sizes[group_classes])
        if cost and compute_cost(moved, sizes[group_classes]) < cost:
            held_counts[group_classes], is_held[index] = moved, not is_held[index]
    return is_held[group_indices]


def assign_folds(group_ids: np.ndarray, strata: np.ndarray, fold_count: int, seed: int = 0) -> np.ndarray:
    """Return each image's fold. Groups are assigned, largest first, to the fold with the fewest of their class."""
    _, first, inverse, sizes = np.unique(group_ids, return_index=True, return_inverse=True, return_counts=True)
    by_class, totals = defaultdict(lambda: [0] * fold_count), [0] * fold_count  # type: ignore[var-annotated]
    folds, order = np.empty(len(sizes), int), np.random.default_rng(seed).permutation(len(sizes))
    for group in order[np.argsort(-sizes[order], kind="stable")].tolist():
        fold_sizes = by_class[strata[first[group]]]
        folds[group] = fold = min(zip(fold_sizes, totals, range(fold_count), strict=True))[2]
        fold_sizes[fold] += sizes[group]
        totals[fold] += sizes[group]
    return folds[inverse]
