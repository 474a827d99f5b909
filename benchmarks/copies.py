"""Near-duplicate detection: recall on edited copies, their exclusion from validation, and false merges."""

import io
import shutil
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from benchmarks.harness import BenchmarkContext
from sppcls.data.builder import build_dataset
from sppcls.data.decoding.decoder import decode
from sppcls.data.decoding.pixel_range import PixelRange
from sppcls.data.image_cache_builder import ImageCacheBuilder
from sppcls.data.options import DataOptions
from sppcls.data.quality.near_duplicates import find_connected_components, find_near_duplicates
from sppcls.data.quality.perceptual_hash import compute_perceptual_hash
from sppcls.data.sources.directory import list_image_files

SHORT_SIDE = 256

# Each edit, and the JPEG quality at which its result is saved.
Edits = dict[str, tuple[Callable[[Image.Image], Image.Image], int]]
EDITS: Edits = {
    "re-encoded": (lambda image: image, 60),
    "resized": (lambda image: ImageOps.scale(image, 0.4), 85),
    "flipped": (ImageOps.mirror, 85),
    "rotated and brightened": (lambda image: ImageEnhance.Brightness(image.rotate(5)).enhance(1.15), 85),
}
STRONG_EDITS: Edits = {
    "cropped by 9%": (lambda image: ImageOps.fit(image, image.size, bleed=0.045), 85),
    "rotated by 10°": (lambda image: image.rotate(10), 85),
    "shifted by 4%": (lambda image: image.rotate(0, translate=(0.04 * image.width, 0)), 85),
}


def run(context: BenchmarkContext, count: int = 500) -> None:
    """Edit `count` of the photographs under --data, and search all variants for near-duplicates."""
    files = sorted(list_image_files(context.data))
    sources = Random(0).sample(files, min(count, len(files)))
    for edits in (EDITS, STRONG_EDITS):
        measure_search(sources, edits)
        measure_exclusions(sources, edits)


def measure_search(sources: list[Path], edits: Edits) -> None:
    """Print the recall of each of `edits`, the falsely merged `sources`, and the search time."""
    hashes = np.stack([compute_perceptual_hash(pixels) for file in sources for pixels in decode_variants(file, edits)])
    start = time.process_time()
    first, second = find_near_duplicates(hashes)
    seconds = time.process_time() - start
    components = find_connected_components(first, second, len(hashes)).reshape(len(sources), -1)  # (source, variant)
    is_detected = components[:, 1:] == components[:, :1]
    for name, fraction in zip([*edits, "all copies"], [*is_detected.mean(0), is_detected.mean()], strict=True):
        print(f"{name}: {fraction:.1%} found")
    merged_count = (np.bincount(components[:, 0])[components[:, 0]] > 1).sum()
    print(f"{merged_count} of {len(sources)} photographs are grouped with another photograph")
    print(f"The search took {seconds:.2f} CPU-seconds for {len(hashes):,} images")


def measure_exclusions(sources: list[Path], edits: Edits) -> None:
    """Print the fraction of each edit that is excluded from validation when its original is a training image."""
    with TemporaryDirectory() as directory:
        root = Path(directory, "data")
        for index, file in enumerate(sources):
            original, class_name = Image.open(file).convert("RGB"), file.parent.name
            for split in ("train", "val"):
                (root / split / class_name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, root / "train" / class_name / f"{index}{file.suffix}")
            for name, (edit, quality) in edits.items():
                edit(original).save(root / "val" / class_name / f"{name}.{index}.jpg", quality=quality)
        start = time.process_time()
        cache_builder = ImageCacheBuilder(Path(directory, "cache"), SHORT_SIDE)
        data = build_dataset(DataOptions(root, max_skipped=1), cache_builder, "train")
        seconds = time.process_time() - start
    counts = Counter(Path(file).name.partition(".")[0] for _, file in data.duplicates)
    for name in edits:
        print(f"{name}: {counts[name] / len(sources):.1%} excluded from validation")
    print(f"all copies: {counts.total() / len(sources) / len(edits):.1%} excluded, in {seconds:.0f} CPU-seconds")


def decode_variants(file: Path, edits: Edits) -> list[np.ndarray]:
    """Return the image in `file` and the result of each of `edits`, as the image cache would store them."""
    original = Image.fromarray(decode(file, None, PixelRange()).pixels)
    images = [original]
    for edit, quality in edits.values():
        buffer = io.BytesIO()
        edit(original).save(buffer, "JPEG", quality=quality)
        images.append(Image.open(buffer))
    return [decode(image, SHORT_SIDE, PixelRange()).pixels for image in images]
