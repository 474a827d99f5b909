"""Add a dataset's last class with `init=` to a ResNet-18 trained on the others, against a new run on all classes."""

import json
import shutil

import torch

from benchmarks.harness import BenchmarkContext
from sppcls.data.sources.directory import list_subdirectories

MODEL = ["model=timm", "model.name=resnet18.a1_in1k"]
EPOCHS = 4  # the default for a new run


def run(context: BenchmarkContext) -> None:
    new_class = list_subdirectories(context.data / "train")[-1].name
    reduced_root, data_override = context.make_directory(), f"data.root={context.data}"
    shutil.copytree(context.data, reduced_root, ignore=shutil.ignore_patterns(new_class), dirs_exist_ok=True)
    source_run = context.run_training(*MODEL, f"data.root={reduced_root}")
    fresh_run = context.run_training(*MODEL, data_override, f"trainer.max_epochs={EPOCHS}")
    steps = torch.load(fresh_run / "last.ckpt")["global_step"]
    init_run = context.run_training(f"init={source_run}/last.ckpt", data_override, f"trainer.max_steps={steps // 3}")
    for name, directory, step_count in (("fresh", fresh_run, steps), ("init", init_run, steps // 3)):
        metrics = json.loads((directory / "metrics.json").read_bytes())["views"]["full"]
        recall = metrics["per_class"][new_class]["recall"]
        print(f"  {name:<6} {step_count:4} steps: top-1 {metrics['top1']:.1%}, recall of {new_class} {recall:.1%}")
