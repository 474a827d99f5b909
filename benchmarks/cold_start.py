"""The wall time of `python train.py` from process start to exit, with an empty cache_dir."""

import time

import timm
import torch
import yaml

from benchmarks.harness import CHECKOUT, BenchmarkContext


def run(context: BenchmarkContext) -> None:
    """`model=pretrained` gets random weights, so that no download is needed."""
    backbone_name = yaml.safe_load((CHECKOUT / "conf/model/pretrained.yaml").read_bytes())["name"]
    weights_path = context.make_directory() / "weights.pt"
    torch.save(timm.create_model(backbone_name).state_dict(), weights_path)
    for overrides in (["model=zf"], ["model=pretrained", f"model.weights={weights_path}"]):
        start_time = time.perf_counter()
        metrics = context.train(*overrides, f"data.root={context.data}", f"cache_dir={context.make_directory()}")
        total_seconds, epochs = time.perf_counter() - start_time, metrics["epochs"]
        training_seconds, warm_up_seconds = (sum(row[key] for row in epochs) for key in ("seconds", "warm_up_seconds"))
        print(
            f"  {overrides[0]}, {len(epochs)} epochs: {total_seconds:.1f} s in total, {training_seconds:.1f} s of "
            f"training, of which {warm_up_seconds:.1f} s are warm-up",
            flush=True,
        )
