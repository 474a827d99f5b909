"""Synthetic images: the demo's scenes with added noise, so that they cost as much to decode as photographs."""

from collections.abc import Sequence
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image

from sppcls.data.demo import SHAPES, draw_scene
from sppcls.runtime.prefetch import prefetch_map


def write_synthetic_images(root: Path, counts: dict[str, int], sizes: Sequence[tuple[int, int]]) -> Path:
    """Write `counts[split]` images to `root`/SPLIT/CLASS/*.jpg, cycling through `sizes` (width, height)."""
    classes = list(SHAPES)
    noise = np.random.default_rng(0).normal(0, 9, 3 * max(map(np.prod, sizes)) + 1000).astype(np.int16)

    def write_image(job: tuple[str, int]) -> None:
        split, index = job
        name, rng = classes[(index + index // len(sizes)) % len(classes)], Random(f"{split} {index}")
        pixels = np.asarray(draw_scene(name, rng)[0].resize(sizes[index % len(sizes)]))
        pixels = pixels + noise[rng.randrange(1000) :][: pixels.size].reshape(pixels.shape)
        (root / split / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / split / name / f"{index}.jpg", quality=90)

    list(prefetch_map(write_image, [(split, index) for split, count in counts.items() for index in range(count)]))
    return root
