"""Imagenette from scratch in 20 epochs: accuracy, training time and total wall time."""

import statistics
import time

from benchmarks.harness import ON_GPU, BenchmarkContext


def run(context: BenchmarkContext) -> None:
    if not ON_GPU:
        print("  not measured: a GPU is required")
        return
    rows = []
    for seed in range(3):
        start = time.perf_counter()
        metrics = context.train(f"data.root={context.data}", f"seed={seed}", f"cache_dir={context.make_directory()}")
        total_seconds = time.perf_counter() - start
        training_seconds, views = sum(epoch["seconds"] for epoch in metrics["epochs"]), metrics["views"]
        rows.append((views["center"]["top1"], views["full"]["top1"], training_seconds, total_seconds))
    template = "  {}: center {:.1%}, full {:.1%}, {:.1f} s of training, {:.1f} s with a cold cache"
    for name, row in [*enumerate(rows), ("mean", map(statistics.mean, zip(*rows, strict=True)))]:
        print(template.format(name, *row))
