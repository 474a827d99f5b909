"""Run some or all benchmarks: python -m benchmarks --data IMAGENETTE [NAME ...], or python -m benchmarks gpu"""

import argparse
import os
import platform
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.harness import CHECKOUT, DEVICE, BenchmarkContext
from sppcls.runtime.resources import get_cpu_count

DEFAULTS = ["training", "shapes", "accuracy", "pooling", "evaluation", "multi_view", "predict", "footprint", "kills"]
ON_OTHER_DATA = ["rcnn", "paper_table", "copies", "time_to_accuracy", "audit", "new_class", "sizes"]
SELF_CONTAINED = ["gpu", "matching", "heat_maps"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "names",
    nargs="*",
    metavar="NAME",
    help=f"any of {', '.join(DEFAULTS)}; all by default. Also: {', '.join(ON_OTHER_DATA + SELF_CONTAINED)}",
)
parser.add_argument(
    "--data",
    type=Path,
    help="Imagenette-320; for rcnn and paper_table, VOC 2007; for copies, any photographs; "
    "for time_to_accuracy, a directory of datasets; for audit, class directories; for new_class, train/ and val/",
)
parser.add_argument(
    "--checkpoint", type=Path, help="a ZF-5 checkpoint (default: train one epoch); for rcnn, a detector"
)
parser.add_argument(
    "--only", action="append", default=[], help="a method of time_to_accuracy, or a part of gpu; repeatable"
)
options = parser.parse_args()
if unknown_names := set(options.names) - {*DEFAULTS, *ON_OTHER_DATA, *SELF_CONTAINED}:
    parser.error(f"no benchmark named {', '.join(unknown_names)}")
if not options.data and set(options.names or DEFAULTS) - set(SELF_CONTAINED):
    parser.error("--data is required")

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", TRITON_INTERPRET=str(int(DEVICE.type == "cpu")))
if len(options.names) == 1:
    device_name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else platform.machine()
    print(f"\n{options.names[0]}: {device_name}, {get_cpu_count()} cores, torch {torch.__version__}", flush=True)
    with TemporaryDirectory() as scratch:
        context = BenchmarkContext(
            (options.data or Path(scratch)).absolute(), Path(scratch), options.checkpoint, options.only
        )
        import_module(f"benchmarks.{options.names[0]}").run(context)
else:  # one process each, so that none inherits another's allocator settings or autotuned kernels
    path_options = [f"--{key}={path.absolute()}" for key, path in vars(options).items() if isinstance(path, Path)]
    commands = [[sys.executable, "-m", "benchmarks", name, *path_options] for name in options.names or DEFAULTS]
    sys.exit(max(subprocess.run(command, cwd=CHECKOUT, check=False).returncode for command in commands))
