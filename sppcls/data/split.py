"""A subset of the rows of an image cache, with their annotations."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sppcls.data.annotations.records import Sample
from sppcls.data.decoding.resize import Shape
from sppcls.data.image_cache import ImageCache


@dataclass(frozen=True)
class Split:
    image_cache: ImageCache
    rows: np.ndarray
    samples: Sequence[Sample]  # one for each of `rows`
    group_ids: np.ndarray  # uint64, equal for near-duplicates and for the members of a group

    @classmethod
    def from_rows(cls, image_cache: ImageCache, rows: Sequence[int], samples: Sequence[Sample]) -> "Split":
        """Return the split of `rows` and their `samples`, with one group id for each distinct file content."""
        return cls(image_cache, np.array(rows, int), samples, image_cache.records["digest"][np.array(rows, int)])

    def __len__(self) -> int:
        return len(self.rows)

    def __add__(self, other: "Split") -> "Split":
        rows, group_ids = np.concatenate([self.rows, other.rows]), np.concatenate([self.group_ids, other.group_ids])
        return Split(self.image_cache, rows, [*self.samples, *other.samples], group_ids)

    def select(self, selection: np.ndarray) -> "Split":
        """Return the images in `selection`, a boolean mask or an array of indices."""
        indices = np.arange(len(self))[selection]
        samples = [self.samples[index] for index in indices.tolist()]
        return Split(self.image_cache, self.rows[indices], samples, self.group_ids[indices])

    def subsample_evenly(self, count: int) -> "Split":
        """Return up to `count` evenly spaced images."""
        return self.select(np.linspace(0, len(self) - 1, min(count, len(self)), dtype=int))

    @property
    def digests(self) -> np.ndarray:
        return self.image_cache.records["digest"][self.rows]

    @property
    def signatures(self) -> np.ndarray:
        """(N, SIGNATURE_BYTES) uint8 perceptual hashes."""
        return self.image_cache.records["signature"][self.rows]

    @property
    def original_shapes(self) -> np.ndarray:
        """(N, 2): the height and width of each upright image in its file."""
        return self.image_cache.records["original"][self.rows]

    def get_digest(self, index: int) -> int:
        return int(self.image_cache.records["digest"][self.rows[index]])

    def get_original_shape(self, index: int) -> Shape:
        return tuple(self.image_cache.records["original"][self.rows[index]].tolist())

    def get_path(self, index: int) -> Path:
        """Return the path that reports show for `index`. `decode` accepts it, even if the source is no directory."""
        return self.image_cache.directory / self.samples[index].file

    def read_full(self, index: int, short_side: int) -> np.ndarray:
        """Return the whole image `index` at `short_side`, as (H, W, 3) uint8."""
        return self.image_cache.read_full(self.rows[index], short_side)
