"""Shared benchmark code: timing, dataset subsets and command execution."""

import io
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch

from sppcls.cli import main
from sppcls.data.sources.directory import list_image_files, list_subdirectories
from sppcls.runtime.hardware import preserve_torch_settings, release_memory

CHECKOUT = Path(__file__).parents[1]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"


@dataclass(frozen=True)
class BenchmarkContext:
    """The dataset directory, temporary directory and options of one benchmark run."""

    data: Path
    scratch: Path
    checkpoint: Path | None
    only: Sequence[str] = ()  # the methods or parts to run, if the benchmark has several
    in_process: bool = False  # train in this process, which saves the import time

    def make_directory(self) -> Path:
        """Create and return an empty directory under `scratch`."""
        return Path(mkdtemp(dir=self.scratch))

    def make_subset(self, **images_per_class: int) -> Path:
        """Return a dataset of symlinks to the first `images_per_class[split]` images of each class in each split."""
        root = self.folder()
        for split, count in images_per_class.items():
            for class_directory in list_subdirectories(self.data / split):
                (root / split / class_directory.name).mkdir(parents=True)
                for image in islice(list_image_files(class_directory), count):
                    (root / split / class_directory.name / image.name).symlink_to(image)
        return root

    def get_train_command(self, output_directory: Path, *overrides: object) -> list[str]:
        """Return the command line of `python train.py` with `overrides`."""
        arguments = [f"cache_dir={self.scratch}/cache", f"output_dir={output_directory}", *overrides]
        return [sys.executable, str(CHECKOUT / "train.py"), *map(str, arguments)]

    def run_training(self, *overrides: object) -> Path:
        """Run `python train.py` with `overrides`, and return its output directory."""
        output_directory = self.folder()
        if self.in_process:
            self.run_in_process(output_directory, "train", *overrides)
        else:
            run_process(self.get_train_command(output_directory, *overrides))
        return output_directory

    def run_in_process(self, output_directory: Path, *arguments: object) -> str:
        """Run the sppcls command `arguments` in this process, and return its stdout and stderr."""
        overrides = [f"cache_dir={self.scratch}/cache", f"output_dir={output_directory}", "logger=csv"]
        with redirect_stdout(io.StringIO()) as output, redirect_stderr(output), preserve_torch_settings():
            if main([*map(str, arguments), *overrides]):
                raise RuntimeError(output.getvalue())
        release_memory()
        return output.getvalue()

    def train(self, *overrides: object) -> dict[str, Any]:
        """Train with `overrides`, delete the checkpoints, and return the contents of metrics.json."""
        output_directory = self.run_training(*overrides)
        for path in output_directory.glob("*.ckpt"):
            path.unlink()
        return json.loads((output_directory / "metrics.json").read_text(encoding="utf-8"))

    def get_checkpoint(self) -> Path:
        """Return the path given as --checkpoint, or train one epoch and return the result."""
        if self.checkpoint:
            return self.checkpoint.absolute()
        return self.run_training(f"data.root={self.data}", "trainer.max_epochs=1") / "best.ckpt"


def run_process(command: Sequence[object]) -> str:
    """Run `command` in the checkout and return its stdout. Raises RuntimeError if it fails."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=CHECKOUT, check=False)
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{process.stderr}")
    return process.stdout


def compute_throughput(epochs: list[dict[str, Any]], warm_up_epochs: int) -> float:
    """Return the images per second over `epochs`, excluding the first `warm_up_epochs`."""
    timed_epochs = epochs[warm_up_epochs:]
    return sum(epoch["images"] for epoch in timed_epochs) / sum(epoch["seconds"] for epoch in timed_epochs)


def time_interleaved(*functions: Callable[[], object], repeat_count: int, warm_up: bool = True) -> list[float]:
    """Return each function's median time in seconds. Calls are interleaved, so that system load affects all equally."""
    all_durations: list[list[float]] = [[] for _ in functions]
    for _ in range(repeat_count + warm_up):
        for function, durations in zip(functions, all_durations, strict=True):
            start = time.perf_counter()
            function()
            if ON_GPU:
                torch.cuda.synchronize()
            durations.append(time.perf_counter() - start)
    return [statistics.median(durations[warm_up:]) for durations in all_durations]


def print_comparison(name: str, ours: float, baseline: float, *, unit: str) -> None:
    """Print `ours` and `baseline`, which are in `unit`, and the speedup."""
    ratio = ours / baseline if unit == "images/s" else baseline / ours
    number_format = "9,.3f" if unit == "ms" else "9,.1f"
    values = f"sppcls {ours:{number_format}}   baseline {baseline:{number_format}}"
    print(f"  {name:<58} {values} {unit:<9} {ratio:5.2f}x", flush=True)
