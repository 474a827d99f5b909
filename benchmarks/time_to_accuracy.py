"""Wall time and accuracy of complete commands with cold caches, against fastai.

`--data` contains datasets, each with train/ and val/. Every method inherits this process's CPU affinity,
so `taskset` controls the core count. Weights are downloaded before timing starts.
"""

import statistics
import sys
import time
from pathlib import Path

import timm

from benchmarks.harness import BenchmarkContext, run_process
from sppcls.data.sources.directory import list_subdirectories

BASELINES = {"fastai": "resnet18.tv_in1k", "fastai-convnext": "convnext_tiny.fb_in22k_ft_in1k"}
PRESETS = {
    "pretrained": ["model=pretrained"],
    "quick": ["model=pretrained", "recipe=quick"],
    "resnet18": ["model=timm", "model.name=resnet18.a1_in1k"],
}
WEIGHT_NAMES = [*BASELINES.values(), "resnet18.a1_in1k", "vit_small_patch14_reg4_dinov2.lvd142m"]


def run(context: BenchmarkContext) -> None:
    for name in WEIGHT_NAMES:
        timm.create_model(name, pretrained=True)
    datasets, reference = list_subdirectories(context.data), None
    for method in context.only or [*BASELINES, *PRESETS]:
        rows = []
        for root in datasets:
            start = time.perf_counter()
            top1, note = _measure_top1(context, method, root)
            rows.append((1 - top1, time.perf_counter() - start))
            print(f"  {method:<16} {root.name:<12} top-1 {top1:6.1%} {rows[-1][1]:7.0f} s {note}", flush=True)
        error, seconds = map(statistics.mean, zip(*rows, strict=True))
        reference = reference or (method, seconds)
        relative_time = f"{seconds / reference[1]:.2f} of {reference[0]}'s time"
        print(f"  {method:<16} {'mean':<12} error {error:6.1%} {seconds:7.0f} s  {relative_time}\n", flush=True)


def _measure_top1(context: BenchmarkContext, method: str, root: Path) -> tuple[float, str]:
    """Return the top-1 accuracy of the last weights, so that validation selects nothing, and a note to print."""
    if method in BASELINES:
        output = run_process([sys.executable, "-m", "benchmarks.fastai_baseline", root, BASELINES[method]])
        return float(output.split()[-1]), ""
    metrics = context.train(*PRESETS[method], f"data.root={root}", f"cache_dir={context.make_directory()}")["views"][
        "full"
    ]
    return metrics["top1"], f" on {metrics['images']} images, calibration error {metrics['ece']:.3f}"
