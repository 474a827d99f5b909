"""Finding the scored images that duplicate a training image.

The perceptual hash only proposes a pair. It is a leak if its pixels are identical, or if its annotations agree,
resemblance predicts the annotations in this data set, and `pixel_check` finds no difference.
"""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from sppcls.data.decoding.decoder import UnreadableImage, decode
from sppcls.data.decoding.pixel_range import PixelRange, is_mapped
from sppcls.data.image_cache import ImageCache
from sppcls.data.quality import pixel_check
from sppcls.data.quality.alignment import compute_descriptors, correlate
from sppcls.data.quality.near_duplicates import DuplicatePairs, find_connected_components
from sppcls.data.quality.perceptual_hash import FIELDS
from sppcls.data.sources import locate_file
from sppcls.data.sources.base import ImageSource, SourceFile
from sppcls.data.split import Split
from sppcls.data.tensor_cache import TensorCache
from sppcls.runtime.prefetch import prefetch_map

log = logging.getLogger(__name__)

# Resemblance is uninformative if this many pairs of similar images differ in their annotations, and affect this
# fraction of some class. Fewer may be labeling errors.
MIN_CONFLICTS, MIN_CONFLICT_FRACTION = 3, 0.2
MAX_BOX_SHIFT = 0.1  # of the image's side, as far as a crop or a slight rotation moves a box
MAX_RANKED, MAX_VERIFIED = 1_000, 3  # training images for each scored image


class ImageRecord(NamedTuple):
    """The defaults stand for an image of which only the perceptual hash is known."""

    directory: str = ""
    file: str = ""  # the key in the source whose root is `directory`
    digest: int = 0  # of the file's bytes
    # Each label, with its box's center as fractions of the image's width and height, measured from the middle.
    annotations: Sequence[Sequence] | None = None

    def find_file(self, fallback: ImageSource) -> SourceFile | None:
        """Return the unchanged file, from the source at `directory` or else from `fallback`."""
        files = (locate_file(Path(self.directory, self.file)), SourceFile(fallback, self.file)) if self.file else ()
        return next((file for file in files if file.compute_digest() == self.digest), None)


def describe_images(split: Split) -> list[ImageRecord]:
    """Return a record for each image of `split`."""
    directory, records = str(split.image_cache.directory), []
    for index, sample in enumerate(split.samples):
        height, width = split.get_original_shape(index)
        boxes = ((a.label, a.box or (0, 0, width, height)) for a in sample.annotations)
        centers = [
            [x, round((b[0] + b[2]) / width / 2 - 0.5, 3), round((b[1] + b[3]) / height / 2 - 0.5, 3)] for x, b in boxes
        ]
        records.append(ImageRecord(directory, sample.file, split.get_digest(index), centers))
    return records


@dataclass(frozen=True)
class LeakDetector:
    records: Sequence[ImageRecord]  # N images
    signatures: np.ndarray  # (N, SIGNATURE_BYTES)
    pairs: DuplicatePairs  # the near-duplicates among them
    image_cache: ImageCache  # of the scored images. Its source is searched for a file that has left its own
    cache_dir: Path
    _content_digests: dict[int, int | None] = field(default_factory=dict, init=False)

    def find_leaks(self, training: np.ndarray, scored: np.ndarray) -> dict[int, int]:
        """Return, for each index in `scored` that duplicates an image, that image's index in `training`."""
        components = find_connected_components(self.pairs.first, self.pairs.second, len(self.records))
        candidates = defaultdict(list)
        for index in training[np.isin(components[training], components[scored])].tolist():
            candidates[components[index]].append(index)
        queries = [index for index in scored.tolist() if components[index] in candidates]
        is_informative = not queries or self._is_resemblance_informative(components)
        root, pixel_range = str(self.image_cache.directory), self.image_cache.pixel_range
        cache = TensorCache(self.cache_dir, "leaks", pixel_check.MAX_SHORT_SIDE, root, pixel_range)
        sources = prefetch_map(
            lambda i: self._find_source(i, candidates[components[i]], is_informative, cache), queries
        )
        leaks = {index: source for index, source in zip(queries, sources, strict=True) if source is not None}
        if kept_count := len(queries) - len(leaks):
            cause = "pixels or labels differ" if is_informative else "similar images often differ in their labels here"
            log.info(f"Keeping {kept_count:,} scored image(s) that only resemble a training image: {cause}.")
        return leaks

    def _is_resemblance_informative(self, components: np.ndarray) -> bool:
        """Return whether images that look alike usually have the same annotations."""
        pairs = zip(self.pairs.first.tolist(), self.pairs.second.tolist(), strict=True)
        conflicts = [first for first, second in pairs if not self._have_same_annotations(first, second)]
        if len(conflicts) < MIN_CONFLICTS:
            return True
        sizes, affected = Counter[str](), Counter[str]()
        for record, is_affected in zip(self.records, np.isin(components, components[conflicts]).tolist(), strict=True):
            labels = {label for label, _, _ in record.annotations or ()}
            sizes.update(labels)
            affected.update(labels if is_affected else ())
        return all(count < max(MIN_CONFLICTS, MIN_CONFLICT_FRACTION * sizes[x]) for x, count in affected.items())

    def _have_same_annotations(self, *indices: int) -> bool:
        """Return whether two images have the same labels, with box centers that match under some flip or rotation."""
        first, second = (self.records[index].annotations for index in indices)
        if first is None or second is None or first == second:
            return True
        if sorted(label for label, _, _ in first) != sorted(label for label, _, _ in second):
            return False
        centers, others = (np.array([annotation[1:] for annotation in part]) for part in (first, second))
        is_same_label = np.array([[a[0] == b[0] for b in second] for a in first])
        return any(
            ((np.abs((transposed * signs)[:, None] - others).max(2) <= MAX_BOX_SHIFT) & is_same_label).any(1).all()
            for transposed in (centers, centers[:, ::-1])
            for signs in ((1, 1), (1, -1), (-1, 1), (-1, -1))
        )

    def _find_source(self, index: int, candidates: list[int], is_informative: bool, cache: TensorCache) -> int | None:
        """Return the one of `candidates` that the image `index` duplicates."""
        fields = self.signatures.view(FIELDS)[:, 0]
        identical = np.array(candidates)[fields["digest"][candidates] == fields["digest"][index]].tolist()
        for other in identical[:MAX_RANKED]:
            if self.records[other].digest == self.records[index].digest:
                return other
            # None: its file is gone, so the cached resolution decides.
            if self._get_content_digest(other) in (None, self._get_content_digest(index)):
                return other
        matching = [x for x in candidates[:MAX_RANKED] if is_informative and self._have_same_annotations(x, index)]
        if not matching:
            return None
        descriptors = compute_descriptors(torch.from_numpy(fields["spectrum"][[index, *matching]]))
        correlations, orientations = (part[0] for part in correlate(descriptors[:1], descriptors[None, 1:]))
        for rank in correlations.argsort(descending=True, stable=True)[:MAX_VERIFIED].tolist():
            if self._verify_pair(index, matching[rank], int(orientations[rank]), cache):
                return matching[rank]
        return None

    def _get_content_digest(self, index: int) -> int | None:
        if index not in self._content_digests:
            record = self.records[index]
            file = record.find_file(self.image_cache.source)
            digest = compute_content_digest(file, record.digest, self.image_cache.pixel_range) if file else None
            self._content_digests[index] = digest
        return self._content_digests[index]

    def _verify_pair(self, index: int, source_index: int, orientation: int, cache: TensorCache) -> bool:
        """Compare two files, after the flips and the transposition of `list_orientations`."""
        target, source = self.records[index], self.records[source_index]
        if (source_file := source.find_file(self.image_cache.source)) is None:
            return True  # a checkpoint's training file is gone, so its thumbnail is all that can be compared

        def compare() -> torch.Tensor:
            pixel_range = self.image_cache.pixel_range
            files = (source_file, SourceFile(self.image_cache.source, target.file))
            original, edited = (decode(file, pixel_check.MAX_SHORT_SIDE, pixel_range).pixels for file in files)
            edited = edited.swapaxes(0, 1) if orientation & 4 else edited
            edited = np.flip(edited, [axis for axis, bit in ((0, 2), (1, 1)) if orientation & bit])
            return torch.tensor([pixel_check.is_edited_duplicate(original, edited)])

        key = xxhash.xxh3_64_intdigest(os.fsencode(f"{source.digest} {target.digest} {orientation}"))
        try:
            return bool(cache.get(key, compare, lambda: target.find_file(self.image_cache.source) is not None))
        except UnreadableImage:
            return False


def compute_content_digest(file: SourceFile, file_digest: int, pixel_range: PixelRange) -> int:
    """Return a hash of the pixels of `file` at full resolution, since downscaling can erase a small defect.

    So can mapping 16-bit or transparent pixels to 8 bits. For such an image, `file_digest` is returned.
    """
    image = decode(file, None, pixel_range)
    if is_mapped(image.levels[None])[0]:
        return file_digest
    return xxhash.xxh3_64_intdigest(image.pixels.tobytes(), seed=image.original[1])
