"""Directories in which a tool has written edited copies of the class directories beside them."""

import re

import numpy as np
from PIL import Image

from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.annotations.layout import Directory
from sppcls.data.annotations.matching import get_base_stem
from sppcls.data.decoding.decoder import UnreadableImage, decode
from sppcls.data.decoding.pixel_range import PixelRange
from sppcls.data.sources.base import SourceFile

SAMPLED_PAIRS = 16
MIN_CORRELATION = 0.8  # between the thumbnails of a copy and its original
THUMBNAIL_SIZE = 12


def repeats_classes(directory: Directory, siblings: dict[str, Directory]) -> bool:
    """Return whether `directory` holds only subdirectories named after `siblings`, which hold images directly.

    Classes that all have numbered sessions as subdirectories do not qualify.
    """
    if directory.direct_files or len(directory.children) < 2:
        return False
    return all(name in siblings and siblings[name].children.keys().isdisjoint(siblings) for name in directory.children)


def is_derived(source: DatasetDirectory, directory: Directory, siblings: dict[str, Directory]) -> bool:
    """Return whether each image of `directory` is named after one in `siblings`, and most of a sample show it."""
    pairs = []
    for name, child in directory.children.items():
        originals = {get_base_stem(file): file for file in siblings[name].files}
        for file in child.files:
            if (original := _find_original(get_base_stem(file), originals)) is None:
                return False
            pairs.append((file, original))
    sampled = pairs[:: -(-len(pairs) // SAMPLED_PAIRS)]
    similar_count = sum(_correlate(*map(source.get_file, pair)) >= MIN_CORRELATION for pair in sampled)
    return similar_count > len(sampled) / 2


def _find_original(stem: str, originals: dict[str, str]) -> str | None:
    """Return the file of the longest key of `originals` that `stem` contains between word boundaries."""
    separators = [match.start() for match in re.finditer(r"[\W_]", stem)]
    parts = [stem[start + 1 : end] for start in [-1, *separators] for end in [*separators, len(stem)] if start < end]
    return next((originals[part] for part in sorted(parts, key=len, reverse=True) if part in originals), None)


def _correlate(first_file: SourceFile, second_file: SourceFile) -> float:
    """Return the highest correlation of the two images' thumbnails under flips and right-angle rotations."""
    try:
        first, second = _read_thumbnail(first_file), _read_thumbnail(second_file)
    except UnreadableImage:
        return 0
    return max(float((np.rot90(flipped, turns) * second).sum()) for flipped in (first, first.T) for turns in range(4))


def _read_thumbnail(file: SourceFile) -> np.ndarray:
    """Return a grayscale thumbnail of `file` with zero mean and unit norm."""
    image = Image.fromarray(decode(file, None, PixelRange()).pixels).convert("F")
    values = np.asarray(image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX))
    centered = values - values.mean()
    return centered / max(float(np.linalg.norm(centered)), 1e-6)
