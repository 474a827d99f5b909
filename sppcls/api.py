"""The Python API. It runs the commands' code, which it imports lazily, and raises where a command would exit."""

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sppcls.errors import Interrupted, UserError
from sppcls.inference.model import Model
from sppcls.models import checkpoint as checkpoints
from sppcls.models.backbones.custom import CustomBackbone

PathLike = str | os.PathLike[str]


def load(checkpoint: PathLike, device: str | torch.device = "cpu", backbone: nn.Module | None = None) -> Model:
    """Return the model in the file `checkpoint`, in eval mode on `device`. It is offline and runs no stored code.

    A model with a custom backbone therefore needs `backbone`, a module of the same architecture.
    """
    content = checkpoints.read(Path(checkpoint).expanduser())
    network = checkpoints.restore(content, backbone=None if backbone is None else CustomBackbone(backbone))
    return Model(network).requires_grad_(False).eval().to(device)


@dataclass(frozen=True)
class Run:
    """A finished training run."""

    metrics: dict[str, Any] = field(repr=False)  # as in its metrics.json
    output_dir: Path
    backbone: nn.Module | None = field(default=None, repr=False)  # the custom backbone that was passed to `train`

    @cached_property
    def model(self) -> Model:
        """The model of best.ckpt, on the CPU."""
        if "folds" in self.metrics:
            raise UserError(f"A cross-validation has a model for each fold, such as {self.output_dir}/0/best.ckpt.")
        return load(self.output_dir / "best.ckpt", backbone=self.backbone)


def train(data: PathLike | None = None, /, *, callbacks: Sequence[Any] = (), **keys: Any) -> Run:
    """Run `sppcls train` on the images in the directory `data`.

    Args:
        callbacks: Lightning callback instances.
        keys: config keys. `trainer={"max_epochs": 3}` is `trainer.max_epochs=3`. `model` may also be the name
            of a timm model, or a module that maps normalized images (N, 3, H, W) to feature maps (N, C, h, w).
    """
    from sppcls.config import keywords, overrides

    backbone = keys.pop("model") if isinstance(keys.get("model"), nn.Module) else None
    if isinstance(keys.get("trainer"), dict):
        keys["trainer"] = dict(keys["trainer"])
        callbacks = [*keys["trainer"].pop("callbacks", ()), *callbacks]
    if not (keys.get("output_dir") or keys.get("resume")):
        keys["output_dir"] = overrides.create_output_dir_name()
    if backbone is not None:
        keys |= {"model": "timm", "model.name": type(backbone).__name__}
    settings = keywords.compose_from_keywords("train", keys | ({} if data is None else {"data.root": data}))
    settings["trainer"]["callbacks"] = list(callbacks)
    if backbone is not None:
        settings["model"] |= {"family": "own", "module": backbone}
    config, metrics = _run_command("train", settings)
    return Run(metrics, config.output_dir or overrides.get_slurm_output_dir(), backbone)


def evaluate(
    checkpoint: PathLike | Sequence[PathLike], data: PathLike, /, *, backbone: nn.Module | None = None, **keys: Any
) -> dict[str, Any]:
    """Run `sppcls eval`: return the metrics of `checkpoint`, or of an ensemble, on the images in the directory `data`.

    `keys` are config keys, as in `train`, and `backbone` is as in `load`.
    """
    from sppcls.config import keywords

    settings = keywords.compose_from_keywords("eval", keys | {"checkpoint": checkpoint, "data.root": data})
    return _run_command("eval", settings | {"backbone": backbone})[1]


def _run_command(command: str, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    from sppcls.jobs import dispatch
    from sppcls.runtime import hardware

    config = dispatch.configure(command, settings)
    try:
        with hardware.preserve_torch_settings():
            return config, dispatch.run(command, config)
    except Interrupted as interruption:
        if interruption.signal == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise InterruptedError(f"{signal.Signals(interruption.signal).name} ended the job.") from None
    finally:
        hardware.release_memory()
