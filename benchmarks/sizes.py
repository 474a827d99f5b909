"""Robustness to image size: the three ablation variants, evaluated on full images at sizes unseen in training."""

import sys
from typing import Any

import sppcls
from benchmarks.harness import ON_GPU, BenchmarkContext, run_process
from sppcls.tasks.classification.ablation import VARIANTS

SHORT_SIDES = (128, 192, 256, 320, 448)


def run(context: BenchmarkContext) -> None:
    root, epochs = (context.data, 20) if ON_GPU else (context.make_subset(train=250, val=80), 4)
    output_directory, cache_directory = context.make_directory(), context.scratch / "cache"
    overrides = [f"data.root={root}", f"output_dir={output_directory}", f"cache_dir={cache_directory}", "logger=csv"]
    overrides += [f"trainer.max_epochs={epochs}", f"trainer.check_val_every_n_epoch={epochs}"]
    run_process([sys.executable, "-m", "sppcls", "ablate", *overrides, "seeds=[0]", "views=[full]"])
    options: dict[str, Any] = {"views": ["full"], "cache_dir": cache_directory, "logger": "csv"}
    for variant in VARIANTS:
        checkpoint = output_directory / variant / "0/last.ckpt"
        metrics = {
            short_side: sppcls.evaluate(
                checkpoint, root, short_side=short_side, output_dir=context.make_directory(), **options
            )
            for short_side in SHORT_SIDES
        }
        print(f"  {variant:<12}", *(f"{size} px {x['views']['full']['top1']:.1%} " for size, x in metrics.items()))
