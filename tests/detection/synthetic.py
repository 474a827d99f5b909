"""Synthetic images of colored rectangles, with their boxes in VOC and COCO format."""

import json

import numpy as np
from PIL import Image, ImageDraw

CATEGORIES = {"blue": 3, "red": 17}
TINY_DETECTOR = [
    "model=zf",
    "scales=[128]",
    "spp.levels=[1,3]",
    "model.hidden=[48]",
    "recipe.context=[2]",
    "recipe.lr=2e-3",
    "recipe.images=4",
    "trainer.accelerator=cpu",
    "logger=csv",
]


def draw_image(seed):
    """Return the image for `seed` and its (label, box) pairs. Every eighth image has no objects."""
    rng = np.random.default_rng(seed)
    image, objects = Image.new("RGB", (160, 120), tuple(rng.integers(200, 240, 3).tolist())), []
    for left, label in zip((0, 80), rng.permutation(list(CATEGORIES)).tolist() * bool(seed % 8), strict=False):
        x, y, width, height = rng.integers([4, 4, 36, 36], [20, 44, 56, 70]).tolist()
        objects.append((label, [left + x, y, left + x + width, y + height]))
        ImageDraw.Draw(image).rectangle((left + x, y, left + x + width - 1, y + height - 1), label)
    return image, objects


def format_voc_xml(objects, size=(160, 120), filename="stale.jpg", extra=""):
    elements = "".join(
        f"<object><name>{label}</name>{extra}<bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for label, (x1, y1, x2, y2) in objects
    )
    header = f"<filename>{filename}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{header}{elements}</annotation>"


def write_voc(root, seeds, **splits):
    for directory in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (root / directory).mkdir(parents=True)
    for seed in seeds:
        image, objects = draw_image(seed)
        image.save(root / "JPEGImages" / f"{seed:03}.png")
        (root / "Annotations" / f"{seed:03}.xml").write_text(format_voc_xml(objects))
    for name, split_seeds in splits.items():
        (root / "ImageSets/Main" / f"{name}.txt").write_text("".join(f"{seed:03}\n" for seed in split_seeds))
    return root


def write_coco(path, directory, seeds, prefix=""):
    """Write the images of `seeds` to `directory` and their annotations to `path`, and return that file's content."""
    content = {"info": {}, "images": [], "annotations": []}
    content["categories"] = [{"id": 0, "name": "things"}, *({"id": i, "name": name} for name, i in CATEGORIES.items())]
    for parent in (directory, path.parent):
        parent.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds):
        image, objects = draw_image(seed)
        image.save(directory / f"{index}.png")
        content["images"].append({"id": 5 * seed, "file_name": f"{prefix}{index}.png", "width": 160, "height": 120})
        for label, (x1, y1, x2, y2) in objects:
            ids = {"id": len(content["annotations"]) + 1, "image_id": 5 * seed, "category_id": CATEGORIES[label]}
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            content["annotations"].append(ids | box)
    path.write_text(json.dumps(content))
    return content
