"""Images, tables and box data sets that the tests of `sppcls.data` share."""

import csv
import io

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from sppcls.data import annotations
from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.options import DataOptions
from tests.detection.synthetic import draw_image
from tests.helpers import build_test_dataset, draw_shape_image


def draw_scene(seed, size=(128, 96)):
    """Return smooth noise with detail at several scales, as in a photograph."""
    random = np.random.default_rng(seed)
    layers = [Image.fromarray(random.integers(20, 220, (n, n, 3), np.uint8)) for n in (4, 8, 16)]
    return Image.fromarray(np.mean([layer.resize(size, Image.BICUBIC) for layer in layers], 0).astype(np.uint8))


def compress_jpeg(image, quality=75):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def rotate_image(image, angle, brightness=1.0, fill="black"):
    return ImageEnhance.Brightness(image.rotate(angle, fillcolor=fill)).enhance(brightness)


EDITS = {
    "reencoded": compress_jpeg,
    "shrunk": lambda image: image.resize((85, 64)),
    "enlarged": lambda image: image.resize((683, 512)),
    "stretched": lambda image: image.resize((100, 100)),
    "mirrored": ImageOps.mirror,
    "upside down": ImageOps.flip,
    "rotated 90 degrees": lambda image: image.rotate(90, expand=True),
    "rotated": lambda image: rotate_image(image, 5, 1.15),
    "rotated on white": lambda image: rotate_image(image, -5, 0.85, "white"),
    "brightened": lambda image: rotate_image(image, 0, 1.1),
    "gray": lambda image: image.convert("L").convert("RGB"),
    "cropped": lambda image: image.crop((5, 2, 126, 92)),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
}


def create_empty_files(root, *files):
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).touch()


def format_csv(rows, **dialect):
    csv.writer(buffer := io.StringIO(), **dialect).writerows(rows)
    return buffer.getvalue()


def read_labels(root, content=None, name="labels.csv", **options):
    if content is not None:
        content = content if isinstance(content, str | bytes) else format_csv(content)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return annotations.read_labels(DatasetDirectory(DataOptions(root, **options)))


def get_split_labels(manifest):
    return {
        name: {s.file: [a.label for a in s.annotations] for s in samples} for name, samples in manifest.splits.items()
    }


def get_classes(manifest):
    return sorted({a.label for samples in manifest.splits.values() for sample in samples for a in sample.annotations})


def count_images(data):
    return data.summarize()["data"]["images"]


def make_mask(seed):
    return draw_shape_image(seed).convert("L").point(lambda value: 255 * (value > 250))


BOX_CLASSES = ["blue", "red"]


def build_scored_boxes(root, split=None):
    return build_test_dataset(root, "score", boxes=True, classes=BOX_CLASSES, split=split, max_skipped=0.5)


def build_training_boxes(root, split=None):
    return build_test_dataset(root, "fit", boxes=True, split=split, val_fraction=0.3, max_skipped=0.5)


def get_objects(data, name=None):
    samples = data.splits[name or data.scored_name].samples
    return [[(a.label, list(a.box)) for a in sample.annotations if not a.crowd] for sample in samples]


def get_drawn_objects(numbers):
    return [draw_image(number)[1] for number in numbers]


def format_reasons(data, key):
    return " | ".join(f"{entry['path']}: {entry['reason']}" for entry in data.summarize()[key])


def round_boxes(images):
    return [[(label, [round(edge, 3) for edge in box]) for label, box in objects] for objects in images]


def get_targets(data):
    from sppcls.tasks.detection.task import DetectionTask  # it imports torchvision, which is slow

    return DetectionTask(tuple(BOX_CLASSES)).get_targets(data.scored)
