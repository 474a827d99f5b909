"""End-to-end training throughput of `python train.py model=zf`, against the stock Lightning baseline."""

import json
import sys

from benchmarks.harness import ON_GPU, BenchmarkContext, compute_throughput, print_comparison, run_process

BF16 = ["--precision=bf16-mixed", "--channels-last"]


def run(context: BenchmarkContext) -> None:
    if ON_GPU:
        root, batch_size, epochs, warm_up_epochs = context.data, 256, 6, 2
        baselines = {"stock Lightning, bf16": BF16, "timm's loader, bf16": [*BF16, "--timm-loader"]}
    else:
        root, batch_size, epochs, warm_up_epochs = context.make_subset(train=64, val=1), 128, 3, 1
        baselines = {"stock Lightning, float32": [], "stock Lightning, bf16 and channels-last": BF16}
    arguments = ["model=zf", f"data.root={root}", f"data.batch_size={batch_size}", f"trainer.max_epochs={epochs}"]
    ours = compute_throughput(context.train(*arguments)["epochs"], warm_up_epochs)
    baseline_command = [sys.executable, "-m", "benchmarks.stock", root / "train"]
    baseline_command += [f"--epochs={epochs}", f"--batch-size={batch_size}"]
    for name, flags in baselines.items():
        baseline_epochs = json.loads(run_process([*baseline_command, *flags]).splitlines()[-1])
        print_comparison(name, ours, compute_throughput(baseline_epochs, warm_up_epochs), unit="images/s")
    compressed = compute_throughput(context.train(*arguments, "data.store=jpeg")["epochs"], warm_up_epochs)
    print_comparison("data.store=jpeg, against the raw image cache", compressed, ours, unit="images/s")
