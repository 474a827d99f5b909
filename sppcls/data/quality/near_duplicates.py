"""Finds exact and near-duplicates among perceptual hashes.

An index proposes each image's nearest neighbors, and the best are aligned with it. A pair is a duplicate if its
residual is small, and smaller than that of the baseline: a more distant neighbor that is merely similar.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sppcls.data.quality import alignment
from sppcls.data.quality.perceptual_hash import FIELDS

NEIGHBOR_COUNT = 24
BASELINE_RANK = 19  # this neighbor's distance estimates that of a similar non-duplicate
PROBE_COUNT = 4  # cells of the inverted file that are searched
MAX_FAILED_NEIGHBORS = 2  # rejected candidates after which an image's search ends
BATCH_SIZE = 512
ALIGNMENT_STEPS = 4  # Gauss–Newton iterations, enough for a rotation of 10 degrees
PREFILTER_STEPS, PREFILTER_MAX_RMSE = 2, 0.3  # most pairs are rejected after these iterations, above this error

# A pair is aligned if its descriptors correlate well, or fairly and within this fraction of the baseline's distance.
GOOD_CORRELATION, FAIR_CORRELATION, BASELINE_FRACTION = 0.93, 0.65, 0.55
MIN_BASELINE_CORRELATION = 0.4  # below it, an image has no similar non-duplicates
MAX_RMSE = 0.18  # after alignment. Rotated duplicates leave about 0.07, and unrelated photographs seldom under 0.25
PEAK_RATIO = 8  # a local error this many times the limit is a difference in content
# If a channel's fraction of the mean color differs by this much, only this fraction of the error is allowed.
MAX_TINT_CHANGE, RECOLORED_ERROR_FRACTION = 0.025, 0.65
# A fixed camera neither rotates nor zooms, so images that differ by this warp may have this error for any baseline.
AUGMENTED_WARP, AUGMENTED_ERROR = 0.02, 0.08
# Any two discs or sevens on a plain background can be aligned. Between these percentages of flat tones the allowed
# error falls, and beyond them a duplicate must match without alignment.
FLAT_PERCENTAGES, FLAT_ERROR, FLAT_CORRELATION = (60, 85), 0.08, 0.999
# A component of over a quarter of the distinct images, clipped to these bounds, is a chain of non-duplicates.
MAX_COMPONENT_SIZE = (50, 200)

SAME_CORRELATION = 0.998
SAME_LEVELS, SAME_CONTRAST_FRACTION = 2.5, 0.05  # the largest local difference: gray levels, plus this of the contrast
SAME_BASELINE_RATIO = 100  # of the squared distances, since classes may differ only slightly


class DuplicatePairs(NamedTuple):
    """Pairs of indices, (P,) each: enough edges to connect each set of duplicates."""

    first: np.ndarray
    second: np.ndarray


def find_near_duplicates(signatures: np.ndarray) -> DuplicatePairs:
    """Return the duplicates among (N, SIGNATURE_BYTES) `signatures`, with `first` < `second`."""
    if len(signatures) == 0:
        return DuplicatePairs(np.empty(0, int), np.empty(0, int))
    fields = np.ascontiguousarray(signatures).view(FIELDS)[:, 0]
    # Sorted by digest, the images have a canonical order, in which any slice is a random sample.
    _, first_indices, inverse = np.unique(fields["digest"], return_index=True, return_inverse=True)
    search = _NeighborSearch(fields[first_indices])
    same = search.find_exact_pairs()
    near = search.find_aligned_pairs(same)
    identical = np.stack([first_indices[inverse], np.arange(len(fields))])
    identical = identical[:, identical[0] != identical[1]]
    pairs = np.sort(np.hstack([identical, first_indices[same], first_indices[near]]), axis=0)
    return DuplicatePairs(*np.unique(pairs, axis=1))


def find_connected_components(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    """Return the component label, from 0, of `count` nodes with the edges `first`–`second`."""
    from scipy.sparse import coo_array, csgraph  # it is slow to import, and prediction does not need it

    graph = coo_array((np.ones(len(first)), (first, second)), (count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def _find_nearest_neighbors(points: Tensor) -> Tensor:
    """Return (N, NEIGHBOR_COUNT) indices, or −1, for N unit vectors `points`, from an inverted file."""
    cell_count = math.isqrt(len(points)) if len(points) > 2000 else 1
    centroids, sample = points[:cell_count], points[: 32 * cell_count]
    for _ in range(4):  # k-means, to balance the cells
        centroids = F.normalize(centroids.index_add(0, (sample @ centroids.T).max(1).indices, sample))
    probes = torch.cat([(part @ centroids.T).topk(min(PROBE_COUNT, cell_count)).indices for part in points.split(1024)])
    scores = torch.full((probes.numel(), NEIGHBOR_COUNT), -1.0)
    indices = torch.full(scores.shape, -1, dtype=torch.int32)
    members_by_cell, queries_by_cell = (_group_by_cell(cells, cell_count) for cells in (probes[:, 0], probes.flatten()))
    for members, queries in zip(members_by_cell, queries_by_cell, strict=True):
        members = members[: 2000 + 8 * cell_count]  # only images that cannot be told apart overfill a cell
        count = min(NEIGHBOR_COUNT, len(members))
        for part in queries.split(1024):
            best = (points[part // probes.shape[1]] @ points[members].T).topk(count, sorted=False)
            scores[part, :count], indices[part, :count] = best.values, members.int()[best.indices]
    nearest = scores.view(len(points), -1).topk(NEIGHBOR_COUNT, sorted=False).indices
    return indices.view(len(points), -1).gather(1, nearest)


def _group_by_cell(cell: Tensor, cell_count: int) -> tuple[Tensor, ...]:
    return cell.argsort(stable=True).split(cell.bincount(minlength=cell_count).tolist())


class _NeighborSearch:
    """The hashes of N distinct images, with (N, NEIGHBOR_COUNT) tables of their neighbors, best first."""

    def __init__(self, fields: np.ndarray) -> None:
        self.fields = fields
        self.spectra = torch.from_numpy(fields["spectrum"].copy())
        descriptors = alignment.compute_descriptors(self.spectra)
        neighbors = _find_nearest_neighbors(alignment.compute_invariants(descriptors))
        correlation, orientation = torch.empty(neighbors.shape), torch.empty(neighbors.shape, dtype=torch.uint8)
        for rows in _slice_batches(len(fields)):
            others = F.embedding(neighbors[rows].clamp(min=0), descriptors)
            correlation[rows], orientation[rows] = alignment.correlate(descriptors[rows], others)
        correlation[(neighbors < 0) | (neighbors == torch.arange(len(fields))[:, None])] = -1
        order = correlation.argsort(dim=1, descending=True, stable=True)
        self.neighbors, self.correlation, self.orientation = (
            table.gather(1, order).numpy() for table in (neighbors, correlation, orientation)
        )
        self.flat = np.minimum(fields["flat"][:, None], fields["flat"][self.neighbors])
        self.tint = fields["color"] / (fields["color"].sum(1, keepdims=True) + 1)

    def find_exact_pairs(self) -> np.ndarray:
        """Return (2, P) indices of images that agree in mean color, and at every position without alignment."""
        distance = np.maximum(1 - self.correlation, 1e-6)
        is_near = (distance < 1 - SAME_CORRELATION) & (SAME_BASELINE_RATIO * distance < distance[:, [BASELINE_RANK]])
        rows, ranks = np.nonzero(is_near)
        pairs, same = np.stack([rows, self.neighbors[rows, ranks]]), np.empty(len(rows), bool)
        for part in _slice_batches(len(rows)):
            both = self.fields[pairs[:, part]]
            images = alignment.render_spectra(torch.from_numpy(both["spectrum"] * both["step"][..., None])).numpy()
            peaks, colors = np.ptp(images, axis=0).max(1), np.ptp(both["color"], axis=0).max(1)
            contrast = images.std(2).mean(0)
            max_peaks = np.minimum(SAME_LEVELS + SAME_CONTRAST_FRACTION * contrast, contrast)
            same[part] = (peaks < max_peaks) & (colors < SAME_LEVELS)
        return pairs[:, same]

    def find_aligned_pairs(self, known: np.ndarray) -> np.ndarray:
        """Return the (2, P) indices of the duplicates that, with the `known` pairs, connect each component."""
        count = len(self.fields)
        baseline_distance = 1 - self.correlation[:, [BASELINE_RANK]]
        min_correlation = np.clip(1 - BASELINE_FRACTION * baseline_distance, FAIR_CORRELATION, GOOD_CORRELATION)
        untried = self.correlation > np.where(self.flat < FLAT_PERCENTAGES[1], min_correlation, FLAT_CORRELATION)
        pairs, attempts_left, rows = known, np.full(count, MAX_FAILED_NEIGHBORS), np.arange(count)
        while True:  # as in Borůvka's algorithm, each image tries its best neighbor outside its component
            components = find_connected_components(pairs[0], pairs[1], count)
            untried[rows] &= components[self.neighbors[rows]] != components[rows, None]
            rows = rows[untried[rows].any(1) & (attempts_left[rows] > 0)]
            if len(rows) == 0:
                break
            ranks = untried[rows].argmax(1)
            untried[rows, ranks] = False
            is_duplicate = self._align(rows, ranks, PREFILTER_STEPS)[0] < PREFILTER_MAX_RMSE
            is_duplicate[is_duplicate] = self._confirm(rows[is_duplicate], ranks[is_duplicate])
            attempts_left[rows[~is_duplicate]] -= 1
            pairs = np.hstack([pairs, [rows[is_duplicate], self.neighbors[rows, ranks][is_duplicate]]])
        pairs = pairs[:, known.shape[1] :]
        return pairs[:, np.bincount(components)[components[pairs[0]]] <= np.clip(count // 4, *MAX_COMPONENT_SIZE)]

    def _confirm(self, rows: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Return whether each image in `rows` is a duplicate of its neighbor at `ranks`."""
        error, peak, _, warp = self._align(rows, ranks)
        error = np.maximum(error, peak / PEAK_RATIO)
        is_recolored = np.abs(self.tint[rows] - self.tint[self.neighbors[rows, ranks]]).max(1) > MAX_TINT_CHANGE
        allowed = np.interp(self.flat[rows, ranks], FLAT_PERCENTAGES, (MAX_RMSE, FLAT_ERROR))
        is_duplicate = error < allowed * np.where(is_recolored, RECOLORED_ERROR_FRACTION, 1)
        has_baseline = is_duplicate & (self.correlation[rows, BASELINE_RANK] > MIN_BASELINE_CORRELATION)
        # The median ignores small parts that differ, so it is near zero where the baseline shares a background.
        _, _, limit, baseline_warp = self._align(rows[has_baseline], np.full(has_baseline.sum(), BASELINE_RANK))
        augmented = np.maximum(warp[has_baseline], baseline_warp) > AUGMENTED_WARP
        is_duplicate[has_baseline] = error[has_baseline] < np.maximum(limit, AUGMENTED_ERROR * augmented)
        return is_duplicate

    def _align(self, rows: np.ndarray, ranks: np.ndarray, steps: int = ALIGNMENT_STEPS) -> np.ndarray:
        """Return the (4, P) `AlignmentResult` of each image in `rows` with its neighbor at `ranks`."""
        fits = np.empty((4, len(rows)))
        for part in _slice_batches(len(rows)):
            positions = rows[part], ranks[part]
            oriented = alignment.list_orientations(self.spectra[rows[part]])
            best = oriented[np.arange(len(oriented)), self.orientation[positions].astype(int)]
            fits[:, part] = torch.stack(
                alignment.align(best, self.spectra[self.neighbors[positions]].float(), steps)
            ).numpy()
        return fits


def _slice_batches(count: int) -> list[slice]:
    return [slice(start, start + BATCH_SIZE) for start in range(0, count, BATCH_SIZE)]
