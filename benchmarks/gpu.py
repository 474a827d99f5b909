"""Run every GPU benchmark on generated images. Without a GPU, only the correctness checks run by default."""

import sys
import time
import traceback
from dataclasses import replace

from benchmarks import cold_start, evaluation, gpu_checks, pooling, shapes, step_profile, training
from benchmarks.harness import ON_GPU, BenchmarkContext
from benchmarks.synthetic_images import write_synthetic_images
from sppcls.runtime.hardware import preserve_torch_settings, release_memory

PARTS = {
    "pooling": pooling.run,
    "training": training.run,
    "evaluation": evaluation.run,
    "shapes": shapes.run,
    "cold_start": cold_start.run,
    "checks": gpu_checks.run,
    "profile": step_profile.run,  # last, because the profiler slows later kernel launches in its process
}
PARTS_WITHOUT_DATASET = {"pooling", "checks"}
PARTS_WITH_SUBPROCESSES = {"training", "cold_start"}  # they measure `python train.py` itself
# The image counts of Imagenette-320, and its short side with 200 aspect ratios.
IMAGE_COUNTS = {"train": 9469, "val": 3925} if ON_GPU else {"train": 40, "val": 10}
IMAGE_SIZES = [size for long_side in range(330, 530, 2) for size in ((long_side, 320), (320, long_side))]


def run(context: BenchmarkContext) -> None:
    """Run the parts named in `context.only`, or all. Exits with status 1 if any part fails."""
    if unknown_parts := set(context.only) - set(PARTS):
        sys.exit(f"--only={min(unknown_parts)} is not a part of gpu. Choose from {', '.join(PARTS)}.")
    selected_parts = context.only or (list(PARTS) if ON_GPU else ["checks"])
    start_time, failed = time.perf_counter(), False
    if set(selected_parts) - PARTS_WITHOUT_DATASET and context.data == context.scratch:
        context = replace(context, data=write_synthetic_images(context.make_directory(), IMAGE_COUNTS, IMAGE_SIZES))
    for name in filter(selected_parts.__contains__, PARTS):
        print(f"\n{name} (started at {time.perf_counter() - start_time:.0f} s)", flush=True)
        try:
            with preserve_torch_settings():
                PARTS[name](replace(context, in_process=name not in PARTS_WITH_SUBPROCESSES))
        except Exception:  # the remaining parts are independent of this one
            traceback.print_exc()
            failed = True
        release_memory()
    print(f"\nTotal time: {time.perf_counter() - start_time:.0f} s")
    sys.exit(int(failed))
