"""Detects classes that a horizontal flip turns into each other.

Features split into an even part, which mirroring keeps, and an odd part, whose sign it changes. Flips teach a
model to disregard the odd part. So two classes swap if the odd part tells them apart and the even part hardly
does. A class that merely has a usual orientation differs from the others in both.
"""

import functools
import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sppcls.data.decoding.resize import resize

THUMBNAIL_SIZE = 64
MAX_SAMPLED_IMAGES = 1200  # from which candidate pairs of classes are selected
MIN_CLASS_SIZE, MAX_CLASS_SIZE = 6, 80  # images of a class that are tested
CANDIDATE_PAIR_COUNT = 4
FALSE_POSITIVE_RATE = 1e-3  # the probability that any pair passes by chance
MIN_RECALL = 0.7  # of each of the two classes, by the odd part
MARGIN, FACTOR = 0.21, 1.4  # the even part's error rate must exceed this multiple of the odd part's by this margin
MAX_DISTANCE_RATIO = 0.07  # or the classes' squared distance in the even part is under this fraction of the odd part's
RIDGE = 1.0


def find_flip_sensitive_classes(read_pixels: Callable[[int], np.ndarray], labels: np.ndarray) -> tuple[int, int] | None:
    """Return two class indices that a horizontal flip swaps, or None if a sample shows none.

    `read_pixels(i)` returns image i as (H, W, 3) uint8, and `labels` is (N, classes) bool.
    """
    # Of too many classes, consecutive ones are taken, since names such as x_left and x_right sort together.
    classes = np.flatnonzero(labels.sum(0) >= MIN_CLASS_SIZE)[: MAX_SAMPLED_IMAGES // MIN_CLASS_SIZE]
    if len(classes) < 2:
        return None
    generator = np.random.default_rng(0)
    members = [generator.permutation(np.flatnonzero(labels[:, label])) for label in classes]
    get_thumbnail = functools.cache(lambda row: resize(read_pixels(row), (THUMBNAIL_SIZE, THUMBNAIL_SIZE)))

    def extract_parts(rows: np.ndarray) -> list[Tensor]:
        thumbnails = np.stack([get_thumbnail(row) for row in rows.tolist()])
        return _split_even_odd(torch.from_numpy(thumbnails).permute(0, 3, 1, 2))

    samples = [rows[: min(MAX_SAMPLED_IMAGES // len(classes), MAX_CLASS_SIZE)] for rows in members]
    feature_sets = _normalize_features(extract_parts(np.concatenate(samples)))
    z_threshold = -NormalDist().inv_cdf(FALSE_POSITIVE_RATE / (math.comb(len(classes), 2) * len(feature_sets)))
    for a, b in _select_candidate_pairs(feature_sets, [len(rows) for rows in samples]):
        first, second = members[a][~labels[members[a], classes[b]]], members[b][~labels[members[b], classes[a]]]
        count = min(len(first), len(second), MAX_CLASS_SIZE)
        rows = np.concatenate([first[:count], second[:count]])
        if 2 * count > z_threshold**2 and _are_mirror_classes(extract_parts(rows), z_threshold):
            return int(classes[a]), int(classes[b])
    return None


def _extract_features(images: Tensor) -> list[Tensor]:
    """Return four (N, D) features of (N, 3, H, W) `images`: color layout, edge layout, fine and coarse shapes."""
    dy, dx = images.diff(dim=2), images.diff(dim=3)
    dy, dx = dy[..., 1:] + dy[..., :-1], dx[..., 1:, :] + dx[..., :-1, :]
    # The structure tensor gives the energy in four directions, whether edges are dark on light or light on dark.
    axial, diagonal = (dx**2 - dy**2).sum(1), (2 * dx * dy).sum(1)
    edges = F.avg_pool2d(torch.stack([axial, diagonal, -axial, -diagonal], 1).relu(), 3, 2, padding=1)
    fine, middle, coarse = (_compute_co_occurrences(F.avg_pool2d(edges, scale)) for scale in (1, 2, 4))
    layout = F.normalize(F.avg_pool2d(edges, 8).sqrt().flatten(1))
    return [F.avg_pool2d(images, 16).flatten(1), layout, fine, torch.cat([middle, coarse], 1)]


def _compute_co_occurrences(edges: Tensor) -> Tensor:
    """Return (N, 144): the co-occurrence of the directions in (N, 4, H, W) `edges`, at nine offsets."""
    return F.normalize((edges.flatten(2) @ F.unfold(edges, 3, dilation=2, padding=2).mT).sqrt().flatten(1))


def _split_even_odd(images: Tensor) -> list[Tensor]:
    """Return the (2, N, D) even and odd part of each feature of (N, 3, H, W) uint8 `images`."""
    batches = [_extract_features(torch.cat([batch, batch.flip(3)]).float().contiguous()) for batch in images.split(16)]
    parts = []
    for kind in zip(*batches, strict=True):
        original, mirrored = torch.cat([batch.unflatten(0, (2, -1)) for batch in kind], 1)
        even = original + mirrored
        parts.append(torch.stack([even - even.mean(0), original - mirrored]))
    return parts


def _normalize_features(parts: list[Tensor]) -> list[Tensor]:
    """Return each of `parts`, and then their concatenation, standardized and as unit vectors."""
    stds = [part.square().mean(1, keepdim=True).sqrt() for part in parts]
    floors = [0.2 * std.mean(2, keepdim=True) + 1e-4 for std in stds]
    feature_sets = [F.normalize(p / (std + floor), dim=2) for p, std, floor in zip(parts, stds, floors, strict=True)]
    return [*feature_sets, F.normalize(torch.cat(feature_sets, 2), dim=2)]


def _select_candidate_pairs(feature_sets: list[Tensor], sizes: list[int]) -> list[list[int]]:
    """Return the class pairs whose mean odd parts are most opposed, and whose mean even parts are near."""
    means = [torch.stack([part.mean(1) for part in features.split(sizes, 1)], 1) for features in feature_sets]
    opposition = torch.stack([-odd @ odd.T for _, odd in means]).amax(0)
    score = opposition - torch.cdist(means[-1][0], means[-1][0]) ** 2 / 4
    pairs = torch.triu_indices(len(sizes), len(sizes), 1)
    return pairs[:, score[*pairs].argsort(descending=True, stable=True)[:CANDIDATE_PAIR_COUNT]].T.tolist()


def _are_mirror_classes(parts: list[Tensor], z_threshold: float) -> bool:
    """Return whether a flip swaps the two halves of `parts`, by leave-one-out kernel ridge regression.

    The odd part's accuracy must be `z_threshold` standard errors above chance.
    """
    count = parts[0].shape[1]
    target = torch.tensor([1.0, -1.0]).repeat_interleave(count // 2)
    gram = torch.stack([x @ x.mT for x in _normalize_features(parts)], 1)  # (even and odd, feature set, N, N)
    kernel = gram + gram**3  # odd powers, so that the odd part's predictions change sign with mirroring
    # Not `linalg.inv`: MKL's batched LU fails on large matrices once `torch.set_num_threads` has been called.
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel + RIDGE * torch.eye(count)))
    held_out = target - inverse @ target / inverse.diagonal(dim1=2, dim2=3)
    even, odd = (held_out * target > 0).float().unflatten(2, (2, -1)).mean(3)  # (feature set, class) recalls
    recalls = odd[odd.mean(1).argmax()]
    odd_error, even_error = 1 - recalls.mean(), 1 - even.mean(1).max()
    if (1 - 2 * odd_error) * math.sqrt(count) <= z_threshold or recalls.min() < MIN_RECALL:
        return False
    # In clean drawings a mere serif lets the even part tell b from d, so how far edges differ counts too.
    even_distance, odd_distance = (target @ torch.cat(parts[1:], 2)).square().sum(1)
    return bool(even_error > FACTOR * odd_error + MARGIN or even_distance < MAX_DISTANCE_RATIO * odd_distance)
