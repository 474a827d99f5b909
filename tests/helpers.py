"""Synthetic data sets, and functions that run commands in process or as subprocesses."""

import contextlib
import io
import json
import re
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageColor, ImageDraw

from sppcls.cli import main
from sppcls.data.builder import build_dataset
from sppcls.data.decoding.pixel_range import PixelRange
from sppcls.data.image_cache_builder import ImageCacheBuilder
from sppcls.data.options import DataOptions

CHECKOUT = Path(__file__).parents[1]
TRAIN_PY = [sys.executable, str(CHECKOUT / "train.py")]
SMALL = ["sampler.sizes=[48,64]", "trainer.accelerator=cpu", "trainer.max_epochs=1"]
TINY_ZF = [*SMALL, "model.hidden=[32]", "spp.levels=[1,2]", "logger=csv"]
TINY_RESNET = [
    *SMALL,
    "model=timm",
    "model.name=shallow_resnet",
    "model.pretrained=false",
    "logger=csv",
]  # faster than TINY_ZF's ZF-5
WITH_DROPOUT = [*TINY_RESNET, "model.hidden=[32]", "spp.levels=[1,2]"]


def make_noise(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), dtype=np.uint8)


def make_classes(directory, counts, shapes=((80, 80), (80, 120), (130, 90), (60, 75))):
    """Write `counts[name]` distinct noise images per class, tinted by the color that the class is named after."""
    for name, count in counts.items():
        (directory / name).mkdir(parents=True, exist_ok=True)
        tint = ImageColor.getrgb(name if name in ImageColor.colormap else "grey")
        for i in range(count):
            pixels = make_noise(shapes[i % len(shapes)], zlib.crc32(f"{directory.name}/{name}/{i}".encode()))
            Image.fromarray((0.5 * pixels + 0.5 * np.array(tint)).astype(np.uint8)).save(directory / name / f"{i}.png")
    return directory


def build_test_dataset(root, use="train", short_side=32, boxes=False, classes=None, **options):
    cache = ImageCacheBuilder(root.parent / "cache", short_side)
    return build_dataset(
        DataOptions(root, **options), cache, use, boxes=boxes, classes=classes, mapping=classes and PixelRange()
    )


def _call_main(arguments):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as error:
            status = error.code
    return status, output.getvalue()


def run_command(*arguments, status=0):
    """Run a command in this process, check its exit status, and return what it printed."""
    actual_status, output = _call_main(arguments)
    assert actual_status == status, output
    return output


def run_expecting_error(*arguments):
    """Run a command that must exit with status 2, and return its last line of output."""
    return run_command(*arguments, status=2).splitlines()[-1]


def run_process(command, status=0, **options):
    process = subprocess.run([str(part) for part in command], capture_output=True, text=True, timeout=300, **options)
    assert process.returncode == status, process.stdout + process.stderr
    return process.stdout + process.stderr


def read_code_blocks(page, language):
    """Return the code blocks in `language` of a `page` of the manual."""
    return re.findall(f"```{language}\n(.*?)```", (CHECKOUT / page).read_text(encoding="utf-8"), re.S)


def load_metrics(directory):
    return json.loads((directory / "metrics.json").read_text(encoding="utf-8"))


def load_predictions(directory):
    return [json.loads(line) for line in (directory / "predictions.jsonl").read_text(encoding="utf-8").splitlines()]


def assert_same_weights(first, second):
    weights = [torch.load(path, weights_only=True)["state_dict"] for path in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def draw_shape_image(seed, shape="disc"):
    """Return a white disc, square or arrow on a smooth background that is unique to `seed` and `shape`."""
    random = np.random.default_rng(zlib.crc32(f"{seed} {shape}".encode()))
    image = Image.fromarray(random.integers(0, 128, (6, 6, 3), dtype=np.uint8)).resize((96, 96), Image.BICUBIC)
    canvas, (x, y), radius = ImageDraw.Draw(image), random.integers(30, 66, 2).tolist(), int(random.integers(18, 27))
    if shape in ("left", "right"):
        step = radius if shape == "right" else -radius
        canvas.line((x - step, y, x, y), "white", 9)
        canvas.polygon([(x, y - 20), (x + step, y), (x, y + 20)], "white")
    else:
        (canvas.ellipse if shape == "disc" else canvas.rectangle)(
            (x - radius, y - radius, x + radius, y + radius), "white"
        )
    return image


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def make_shape_classes(directory, count=6, classes=("disc", "square")):
    for name in classes:
        for index in range(count):
            save_image(
                draw_shape_image(f"{directory.parent.name}/{directory.name}/{index}", name),
                directory / name / f"{name}{index}.jpg",
            )
    return directory


def get_labels(data, *names):
    """Return the labels by file of the splits `names` of `data`, by default of all splits."""
    samples = [sample for name in names or data.splits for sample in data.splits[name].samples]
    return {sample.file: [a.label for a in sample.annotations] for sample in samples}
