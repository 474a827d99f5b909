"""Correctness checks of the GPU path on generated images. Without a GPU they run on the CPU, with small inputs."""

import json
import platform
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.harness import DEVICE, ON_GPU, BenchmarkContext, run_process
from benchmarks.synthetic_images import write_synthetic_images
from sppcls.data.demo import write_demo
from sppcls.errors import Interrupted
from sppcls.ops import crop, kernels, max_pool, pyramid
from sppcls.ops.bins import get_roi_bins
from sppcls.runtime.hardware import has_bf16, release_memory
from sppcls.tasks.classification.module import ClassificationModule

ASPECT_RATIO_COUNT = 40
DETERMINISTIC = ["trainer.deterministic=true", "trainer.max_epochs=6" if ON_GPU else "trainer.max_epochs=1"]
CPU_OVERRIDES = [] if ON_GPU else ["sampler.sizes=[48]", "model.hidden=[32]", "spp.levels=[1,2]"]
MIN_TRAINED_MAP = 0.2  # an untrained detector scores 0.02
TOLERANCE = 1e-3  # maximum relative L2 distance between the weights of two runs

Result = tuple[bool, str]


def run(context: BenchmarkContext) -> None:
    """Print a Markdown table of the checks. Raises RuntimeError if any fails."""
    failed = False
    print(f"\n| Check | Result | Details |\n|---|---|---|\n| Machine | | {_describe_machine()} |", flush=True)
    for name, check in _iterate_checks(context):
        try:
            passed, details = check()
        except Exception as error:  # the remaining checks are independent of this one
            passed, details = False, f"{type(error).__name__}: {str(error).strip().splitlines()[-1:]}"
        failed |= not passed
        print(f"| {name} | {'ok' if passed else 'FAILED'} | {details.replace('|', '/')} |", flush=True)
        release_memory()
    if failed:
        raise RuntimeError("at least one check failed")


def _describe_machine() -> str:
    versions = [f"Python {platform.python_version()}"]
    for package in ("sppcls", "torch", "triton", "pytorch-lightning", "timm"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    gpu = f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}" if ON_GPU else None
    return f"{gpu or 'No GPU'}; {platform.system()} {platform.machine()}; {', '.join(versions)}"


def _iterate_checks(context: BenchmarkContext) -> Iterator[tuple[str, Callable[[], Result]]]:
    for kernel, cases in _build_kernel_cases().items():
        yield f"Kernel {kernel.name}", partial(_check_kernel, kernel, cases)

    image_counts = {"train": 400 if ON_GPU else 24, "val": 10}
    two_size_root = write_synthetic_images(context.make_directory(), image_counts, [(320, 240), (240, 300)])
    zf = ["model=zf", f"data.root={two_size_root}", *DETERMINISTIC, *CPU_OVERRIDES]
    yield "ZF-5, CUDA graphs against eager", partial(_check_cuda_graphs, context, zf)
    max_aspect, image_count = (14, 410) if ON_GPU else (1.4, ASPECT_RATIO_COUNT)
    ratios = np.geomspace(1 / max_aspect, max_aspect, ASPECT_RATIO_COUNT)
    sizes = [(round(160 * ratio**0.5), round(160 / ratio**0.5)) for ratio in ratios]
    multi_aspect_root = write_synthetic_images(context.make_directory(), {"train": image_count, "val": 10}, sizes)
    model = ["model=timm", f"model.name={'resnet18' if ON_GPU else 'test_resnet'}", "model.pretrained=false"]
    finetune = [*model, "recipe=finetune", f"data.root={multi_aspect_root}", *DETERMINISTIC, *CPU_OVERRIDES]
    title = f"Fine-tuning on {ASPECT_RATIO_COUNT} aspect ratios, CUDA graphs against eager"
    yield title, partial(_check_cuda_graphs, context, finetune)
    yield "Resumed against uninterrupted run", partial(_check_resume, context, zf)
    if torch.cuda.device_count() > 1:
        yield "Two GPUs, CUDA graphs against DDP", partial(_check_two_gpus, context, zf)
    yield "Detector training", partial(_check_detector, context)


def _build_kernel_cases() -> dict[kernels.Kernel, list[tuple]]:
    dtypes = [torch.float32, torch.float16, *[torch.bfloat16] * has_bf16(DEVICE)] if ON_GPU else [torch.float32]
    shape = (2, 96, 27, 26) if ON_GPU else (1, 3, 6, 5)
    feature_maps = [torch.empty(shape, dtype=dtype, device=DEVICE) for dtype in dtypes]
    levels, pools = (1, 2, 3, 6) if ON_GPU else (1, 2), ("max", "avg")
    bins = get_roi_bins(torch.tensor([[0, 0, 5, 6], [1, 2, 4, 3]], device=DEVICE), levels, "adaptive")
    colors, pixels, layout = [[1.2, 0.1, 0, -0.1]], np.arange(9 * 31 * 3, dtype=np.uint8), [[0, 9, 31]]
    crop_arguments = [colors, pixels, layout, [[0, 3.5, 8]], [[30, 7.25]]]
    return {
        crop.sample: [tuple(torch.tensor(argument, device=DEVICE) for argument in crop_arguments)],
        max_pool.max_pool: [(x, *window) for x in feature_maps for window in ((3, 2, 0, True), (3, 2, 1, False))],
        pyramid.pool_maps: [(x, levels, pool, "adaptive") for x in feature_maps for pool in pools],
        pyramid.pool_bins: [(x, torch.arange(2, device=DEVICE), bins, pool) for x in feature_maps for pool in pools],
    }


def _check_kernel(kernel: kernels.Kernel, cases: list[tuple]) -> Result:
    verify = next(filter(None, (kernel.verify(*case) for case in cases)), None)
    return not verify, verify or f"{len(cases)} variant(s) match PyTorch{'' if ON_GPU else ', interpreted'}"


def _compare_weights(first: Path, second: Path) -> Result:
    """Compare the final weights of the runs in directories `first` and `second`, and delete their checkpoints."""
    actual, expected = (
        torch.cat([x.flatten() for x in torch.load(run / "last.ckpt")["state_dict"].values() if x.is_floating_point()])
        for run in (first, second)
    )
    for checkpoint in (*first.glob("*.ckpt"), *second.glob("*.ckpt")):
        checkpoint.unlink()
    distance = float((actual - expected).norm() / expected.norm())
    return distance <= TOLERANCE, f"relative weight distance {distance:.1e}" if distance else "identical weights"


def _check_cuda_graphs(context: BenchmarkContext, arguments: list[str]) -> Result:
    eager, captured = context.make_directory(), context.make_directory()
    context.run_in_process(eager, "train", *arguments, "trainer.cuda_graphs=false")
    output = context.run_in_process(captured, "train", *arguments)
    mode = re.findall("The step runs with (.*)\\.", output)[-1] if ON_GPU else "no CUDA graphs without a GPU"
    is_close, details = _compare_weights(captured, eager)
    return is_close and (not ON_GPU or mode.endswith("and CUDA graphs")), f"{details}; {mode}"


def _check_resume(context: BenchmarkContext, arguments: list[str]) -> Result:
    uninterrupted, resumed, training_step = (
        context.make_directory(),
        context.make_directory(),
        ClassificationModule.training_step,
    )

    def interrupt_step(module: ClassificationModule, *batch: Any) -> object:
        if module.global_step == (20 if ON_GPU else 1):
            signal.raise_signal(signal.SIGTERM)
        return training_step(module, *batch)

    context.run_in_process(uninterrupted, "train", *arguments)
    with patch.object(ClassificationModule, "training_step", interrupt_step), suppress(Interrupted):
        context.run_in_process(resumed, "train", *arguments)
    position = re.findall("Resuming (.*)\\.", context.run_in_process(resumed, "train", *arguments, "resume=true"))[0]
    is_close, details = _compare_weights(resumed, uninterrupted)
    return is_close, f"{details}, resumed {position}"


def _check_two_gpus(context: BenchmarkContext, arguments: list[str]) -> Result:
    directories = {use_graphs: context.make_directory() for use_graphs in (True, False)}
    for use_graphs, output_directory in directories.items():
        overrides = [*arguments, "trainer.devices=2", f"trainer.cuda_graphs={use_graphs}"]
        run_process(context.get_train_command(output_directory, *overrides))
    return _compare_weights(*directories.values())


def _check_detector(context: BenchmarkContext) -> Result:
    root, output_directory = context.make_directory(), context.make_directory()
    write_demo(root, {"train": 20, "val": 4} if ON_GPU else {"train": 2, "val": 1})
    network = ["model=zf", "model.hidden=[64]", f"scales=[{224 if ON_GPU else 96}]"]
    overrides = [*network, f"data.root={root}", f"recipe.min_steps={200 if ON_GPU else 60}"]
    context.run_in_process(output_directory, "train-detector", *overrides)
    mean_ap = json.loads((output_directory / "metrics.json").read_bytes())["map"]  # not the loss: its targets rise too
    return mean_ap > MIN_TRAINED_MAP, f"mAP {mean_ap:.1%} on a random backbone"
