"""The GPU time of each kernel in the training step of ZF-5, at 224 px and batch size 256."""

from typing import Any
from unittest.mock import patch

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness import ON_GPU, BenchmarkContext
from sppcls.tasks.classification.module import ClassificationModule

FIRST_STEP, STEP_COUNT = 10, 20
ROW_COUNT = 40
# The values that a default 20-epoch run on Imagenette resolves to. A one-epoch run would disable both.
REGULARIZATION = ["recipe.mix=0.33", "augment.saturation=0.2"]


def run(context: BenchmarkContext) -> None:
    if not ON_GPU:
        print("  not measured: a GPU is required")
        return
    profiler, training_step = profile(activities=[ProfilerActivity.CUDA]), ClassificationModule.training_step

    def run_profiled_step(module: ClassificationModule, *arguments: Any) -> object:
        if module.global_step in (FIRST_STEP, FIRST_STEP + STEP_COUNT):
            torch.cuda.synchronize()
            (profiler.start if module.global_step == FIRST_STEP else profiler.stop)()
        return training_step(module, *arguments)

    overrides = ["model=zf", "data.batch_size=256", "sampler.sizes=[224]", "trainer.max_epochs=1", *REGULARIZATION]
    with patch.object(ClassificationModule, "training_step", run_profiled_step):
        context.train(*overrides, f"data.root={context.data}")
    intervals = [event.time_range for event in profiler.events() if event.device_type == DeviceType.CUDA]
    elapsed = max(interval.end for interval in intervals) - min(interval.start for interval in intervals)
    kernel_time = sum(interval.elapsed_us() for interval in intervals)
    print(
        f"  Per step: {elapsed / STEP_COUNT:,.0f} µs elapsed, {kernel_time / STEP_COUNT:,.0f} µs in "
        f"{len(intervals) / STEP_COUNT:.0f} kernels\n\n      µs  calls  kernel"
    )
    for row in sorted(profiler.key_averages(), key=lambda row: -row.device_time_total)[:ROW_COUNT]:
        name = row.key.removeprefix("void ").replace("at::native::", "").replace("(anonymous namespace)::", "")
        print(f"  {row.device_time_total / STEP_COUNT:6.0f} {row.count / STEP_COUNT:6.1f}  {name[:130]}")
