"""The `sppcls` command: selects the subcommand, and reports a UserError without a traceback."""

import atexit
import gc
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn, TextIO

from sppcls.errors import UserError
from sppcls.runtime.console import print_text
from sppcls.version import __version__

COMMANDS = {
    "train": "Train a classifier, then evaluate it on center crops and full images",
    "eval": "Evaluate a checkpoint: checkpoint=FILE data.root=DIRECTORY",
    "predict": "Run classification or detection on a file or a directory tree: checkpoint=FILE input=PATH",
    "audit": "Find label errors, near-duplicates and outliers: data.root=DIRECTORY",
    "prepare": "Validate a data set, and build its image cache or region proposals before a run",
    "probe": "Fit a linear probe (SVMs) on the frozen features of a checkpoint or a pretrained backbone",
    "train-detector": "Train an object detector on PASCAL VOC, COCO or YOLO annotations",
    "export": "Export a model to ONNX, in float32 or int8, for any image size: checkpoint=FILE",
    "ablate": "Run the paper's ablation (no pyramid, pyramid, multi-size) over several seeds",
    "cache": "List the image, proposal and feature caches, or remove them with clear=true",
}
USAGE = "\n".join(
    [
        "usage: sppcls COMMAND [key=value ...] [--multirun]\n",
        *(f"  {name:<16}{summary}" for name, summary in COMMANDS.items()),
        "\n`sppcls COMMAND --help` describes a command's keys. `sppcls --version` prints the version.",
    ]
)


def run_program(argv: Sequence[str] | None = None) -> NoReturn:
    """Run `main(argv)` as the whole process, and exit with its status."""
    # torch and timm import a million objects. Garbage collection over them, at import and exit, would take seconds.
    gc.set_threshold(2_000, 10, 1_000)
    atexit.register(gc.freeze)
    # Triton would then list its objects as leaks. The libraries register their handlers later, so those run first.
    atexit.register(_redirect_to_null, sys.stderr)
    sys.excepthook = lambda *error: print_text("".join(traceback.format_exception(*error)).rstrip(), sys.stderr)
    sys.exit(main(argv))


def _redirect_to_null(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments, and return the exit status."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE)
        return 0
    if command == "--version":
        print(f"sppcls {__version__}")
        return 0
    if command not in COMMANDS:
        print(f"sppcls: there is no command {command!r}.\n\n{USAGE}", file=sys.stderr)
        return 2

    from sppcls.jobs.launch import launch

    for stream in (sys.stdout, sys.stderr):  # the console's encoding may not cover a class name or a file name
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        launch(command, COMMANDS[command], arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`. Results are written before they are printed
        _redirect_to_null(sys.stdout)
    except (UserError, OSError) as error:
        print_text(f"sppcls {command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
