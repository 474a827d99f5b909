"""Startup time, and peak host memory as a function of the image count."""

import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import psutil

from benchmarks.harness import BenchmarkContext, run_process, time_interleaved

STARTUP_COMMANDS = {
    "sppcls --help": ["-m", "sppcls", "--help"],
    "sppcls train --help": ["-m", "sppcls", "train", "--help"],
    "import torch": ["-c", "import torch"],
    "import sppcls": ["-c", "import sppcls"],
    "from sppcls import *": ["-c", "from sppcls import *"],
}


def run(context: BenchmarkContext) -> None:
    functions = [partial(run_process, [sys.executable, *arguments]) for arguments in STARTUP_COMMANDS.values()]
    durations = time_interleaved(*functions, repeat_count=3)
    for name, seconds in zip(STARTUP_COMMANDS, durations, strict=True):
        print(f"  {name:<22} {seconds:.2f} s")
    for images_per_class in (85, 850):
        # A small batch and head, so that the network's memory does not mask the data's.
        arguments = ["data.batch_size=16", "model.hidden=[64]", "trainer.max_epochs=1", "trainer.max_steps=10"]
        root = context.make_subset(train=images_per_class, val=1)
        command = context.get_train_command(context.make_directory(), f"data.root={root}", *arguments)
        megabytes = measure_peak_private_memory(command) / 1e6
        print(f"  {10 * images_per_class:>5,} images, cold cache: {megabytes:,.0f} MB peak, excluding the page cache")


def measure_peak_private_memory(command: list[str]) -> int:
    """Run `command`, and return its peak resident bytes without memory-mapped files."""
    peak_bytes = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                peak_bytes = max(peak_bytes, memory.rss - memory.shared)  # `shared` counts mapped files, on Linux
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return peak_bytes
