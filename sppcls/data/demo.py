"""The built-in demo data set: synthetic scenes, written as class directories with COCO boxes beside them."""

import colorsys
import math
import shutil
from pathlib import Path
from random import Random

from filelock import FileLock
from PIL import Image, ImageDraw

from sppcls.data.packed import explain_cache_errors
from sppcls.runtime.atomic import write_json

Polygon = list[tuple[float, float]]
Color = tuple[int, ...]

VERSION = 1  # part of the directory's name: increase it when the scenes change
SCENES_PER_CLASS = {"train": 128, "val": 30}


def _make_star(x: float, y: float, radii: list[float], vertex_count: int) -> Polygon:
    """Return a polygon around `x`, `y` whose vertices cycle through `radii`. One radius gives a circle."""
    angles = [2 * math.pi * i / vertex_count for i in range(vertex_count)]
    vertex_radii = radii * (vertex_count // len(radii))
    return [(x + r * math.sin(a), y - r * math.cos(a)) for r, a in zip(vertex_radii, angles, strict=True)]


def _make_box(x1: float, y1: float, x2: float, y2: float) -> Polygon:
    return [(x1, y1), (x2, y1), (x2, y2), (x1, y2)]


# Each class is a list of polygons in the unit square. Colors are random, so only shape tells them apart.
SHAPES: dict[str, list[Polygon]] = {
    "fence": [*(_make_box(x / 11, 0.1, (x + 1) / 11, 0.9) for x in range(0, 11, 2)), _make_box(0, 0.45, 1, 0.53)],
    "house": [
        _make_box(0.1, 0.4, 0.9, 1),
        [(0, 0.4), (0.5, 0), (1, 0.4)],
        *(_make_box(x, y, x + 0.2, y + 0.17) for x in (0.22, 0.58) for y in (0.48, 0.74)),
    ],
    "star": [_make_star(0.5, 0.5, [0.5, 0.17], 16)],
    "target": [_make_star(0.5, 0.5, [radius], 40) for radius in (0.5, 0.37, 0.24, 0.11)],
    "tree": [
        _make_box(0.44, 0.8, 0.56, 1),
        *(
            [(0.5 - half, y + 0.36), (0.5, y), (0.5 + half, y + 0.36)]
            for y, half in ((0.48, 0.48), (0.24, 0.36), (0, 0.24))
        ),
    ],
}


def ensure_demo(cache_dir: Path) -> Path:
    """Return the demo's directory in `cache_dir`, and generate it if it is missing."""
    root = cache_dir / f"demo-{VERSION}"
    with explain_cache_errors(cache_dir), FileLock(cache_dir / "demo.lock"):
        if not root.exists():
            partial = cache_dir / ".demo.partial"
            shutil.rmtree(partial, ignore_errors=True)
            write_demo(partial, SCENES_PER_CLASS)
            partial.rename(root)
    return root


def write_demo(root: Path, scenes_per_class: dict[str, int]) -> None:
    """Write `scenes_per_class[SPLIT]` images into each `root`/SPLIT/CLASS, and their boxes to `root`/SPLIT.json."""
    for split, count in scenes_per_class.items():
        images: list[dict[str, object]] = []
        annotations: list[dict[str, object]] = []
        for category, name in enumerate(SHAPES, start=1):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                file = f"{split}/{name}/{index:03}.jpg"
                image, boxes = draw_scene(name, Random(file))
                image.save(root / file, quality=90)
                images.append({"id": len(images) + 1, "file_name": file, "width": image.width, "height": image.height})
                for box in boxes:
                    ids = {"id": len(annotations) + 1, "image_id": len(images), "category_id": category}
                    annotations.append({**ids, "bbox": box, "area": box[2] * box[3], "iscrowd": 0})
        categories = [{"id": category, "name": name} for category, name in enumerate(SHAPES, start=1)]
        write_json(root / f"{split}.json", {"images": images, "annotations": annotations, "categories": categories})


def draw_scene(name: str, random: Random) -> tuple[Image.Image, list[list[float]]]:
    """Return a landscape with a row of objects of the class `name`, and their boxes as x, y, width, height."""
    short, aspect = random.randint(200, 360), random.choice([1, 5 / 4, 4 / 3, 3 / 2, 16 / 9, 2])
    width, height = (round(short * aspect), short) if random.random() < 0.7 else (short, round(short * aspect))
    image = Image.new("RGB", (width, height), _sample_color(random, 0.75, 0.9))
    canvas = ImageDraw.Draw(image)
    horizon = [(x, height * random.uniform(0.5, 0.8)) for x in (0, width / 2, width)]
    canvas.polygon([*horizon, (width, height), (0, height)], _sample_color(random, 0.65, 0.8))
    for _ in range(random.randint(3, 8)):
        distractor = _make_star(random.uniform(0, width), random.uniform(0, height), [random.uniform(2, 9)], 12)
        canvas.polygon(distractor, _sample_color(random, 0.5, 0.95))
    count = random.choice([1, 2]) if aspect > 1.7 else 1
    cell_width, cell_height = (width / count, height) if width > height else (width, height / count)
    boxes = []
    for cell in range(count):
        side = min(cell_width, cell_height) * random.uniform(0.5, 0.85)
        left = (cell * cell_width) % width + (cell_width - side) * random.uniform(0.2, 0.8)
        top = (cell * cell_height) % height + (cell_height - side) * random.uniform(0.2, 0.8)
        parts = [[(left + side * x, top + side * y) for x, y in part] for part in SHAPES[name]]
        for part in parts:
            canvas.polygon(part, _sample_color(random, 0.25, 0.6), outline="black", width=2)
        xs, ys = zip(*(point for part in parts for point in part), strict=True)
        boxes.append([round(value, 1) for value in (min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))])
    return image, boxes


def _sample_color(random: Random, min_lightness: float, max_lightness: float) -> Color:
    rgb = colorsys.hls_to_rgb(random.random(), random.uniform(min_lightness, max_lightness), random.uniform(0.3, 0.8))
    return tuple(round(255 * channel) for channel in rgb)
