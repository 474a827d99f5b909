"""`sppcls predict` on a directory of mixed image sizes, against a plain PIL and PyTorch loop, including startup."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import sppcls
from benchmarks.harness import DEVICE, BenchmarkContext, print_comparison, run_process, time_interleaved


def run(context: BenchmarkContext) -> None:
    checkpoint = context.get_checkpoint()
    for images_per_class in (100, 1):
        directory = context.make_subset(val=images_per_class)

        def run_predict(directory: Path = directory) -> None:
            arguments = [f"checkpoint={checkpoint}", f"input={directory}", f"output_dir={context.make_directory()}"]
            run_process([sys.executable, "-m", "sppcls", "predict", *arguments])

        baseline = partial(run_process, [sys.executable, "-m", "benchmarks.predict", checkpoint, directory])
        durations = time_interleaved(run_predict, baseline, repeat_count=1, warm_up=False)
        print_comparison(f"{10 * images_per_class:,} images", *durations, unit="s")


def predict_unbatched(checkpoint: str, directory: str) -> None:
    model = sppcls.load(checkpoint, DEVICE)
    for path in sorted(Path(directory).rglob("*.*")):
        image = Image.open(path).convert("RGB")
        image = image.resize([round(side * 256 / min(image.size)) for side in image.size], Image.Resampling.BILINEAR)
        with torch.inference_mode():
            pixels = torch.from_numpy(np.array(image)).to(DEVICE).permute(2, 0, 1)[None] / 255
            print(path, model.classes[model(pixels).argmax()])


if __name__ == "__main__":
    predict_unbatched(*sys.argv[1:])
