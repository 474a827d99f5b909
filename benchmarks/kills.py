"""Kill a run 20 times at random times, resume it each time, and compare it with an uninterrupted run."""

import random
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import torch

from benchmarks.harness import BenchmarkContext, run_process

KILL_COUNT = 20


def run(context: BenchmarkContext) -> None:
    overrides = ["model.hidden=[256]", "sampler.sizes=[48,64]", "data.batch_size=16", "trainer.max_epochs=40"]
    overrides += [f"data.root={context.make_subset(train=32, val=8)}", "trainer.accelerator=cpu"]
    overrides += ["trainer.deterministic=true"]
    overrides += ["resume=true", "save_every=0.2"]  # so that many kills interrupt a save
    killed, uninterrupted, rng = context.make_directory(), context.make_directory(), random.Random(0)
    command = context.get_train_command(killed, *overrides, f"cache_dir={context.make_directory()}")
    signal_counts: Counter[str] = Counter()
    positions = []
    for _ in range(KILL_COUNT):
        signal_number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=_reset_sigint) as process:
            # Skip the imports: wait until the dataset is built or, usually, until training starts.
            marker = "Task:" if rng.random() < 0.2 else "W&B is offline"
            next(line for line in process.stderr or [] if marker in line)
            time.sleep(rng.uniform(0, 2.5))
            process.send_signal(signal_number)
            process.communicate()
        if process.returncode not in (-signal_number, 128 + signal_number):
            raise RuntimeError(f"{signal_number.name} gave exit status {process.returncode}")
        signal_counts[signal_number.name] += 1
        positions.append(_read_saved_position(killed))
    run_process(command)
    run_process(context.get_train_command(uninterrupted, *overrides))
    for name in ("last.ckpt", "best.ckpt"):
        state_dicts = [torch.load(directory / name)["state_dict"] for directory in (killed, uninterrupted)]
        torch.testing.assert_close(*state_dicts, rtol=0, atol=0)
    print(f"  {dict(signal_counts)}\n  saved at (epoch, batch): {positions}")
    print("  last.ckpt and best.ckpt are bitwise identical")


def _reset_sigint() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # background jobs of a shell inherit SIG_IGN


def _read_saved_position(directory: Path) -> tuple[int, int] | None:
    """Return the (epoch, batch) of last.ckpt in `directory`, or None if it does not exist."""
    if not (directory / "last.ckpt").exists():
        return None
    progress = torch.load(directory / "last.ckpt")["progress"]
    return progress["epoch"], progress["batch"]
