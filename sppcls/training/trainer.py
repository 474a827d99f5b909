"""Lightning's Trainer, configured for exact resuming."""

import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
from lightning_fabric.utilities.exceptions import MisconfigurationException

from sppcls.errors import UserError
from sppcls.training.checkpointing import AtomicIO

_RESERVED_ARGUMENTS = {"self", "logger", "plugins", "enable_checkpointing", "val_check_interval"}
# Warnings about intended behavior, or behavior that a user cannot change.
_IGNORED_WARNINGS = (
    "You're resuming from a checkpoint that ended",
    "The number of training batches",
    "The `srun` command is available",
    "It is recommended to use `self.log",  # the logged values already cover all ranks
    ".*LeafSpec",
    "Synchronization debug mode is a prototype",  # which the warm-up of a capture uses
    r"Found \d+ module\(s\) in eval mode",
)


def build_trainer(user_arguments: dict[str, Any], environment: Any, **run_arguments: Any) -> pl.Trainer:
    """Return a Trainer in the cluster `environment`. `run_arguments` override `user_arguments`."""
    if unknown := user_arguments.keys() - (
        inspect.signature(pl.Trainer.__init__).parameters.keys() - _RESERVED_ARGUMENTS
    ):
        raise UserError(f"There is no key trainer.{min(unknown)}.")
    try:
        return pl.Trainer(
            **{"enable_model_summary": False, **user_arguments, **run_arguments}, plugins=[AtomicIO(), environment]
        )
    except (TypeError, ValueError) as error:
        raise UserError(f"trainer: {error}") from error


@contextmanager
def translate_lightning_messages() -> Iterator[None]:
    """Raise Lightning's configuration errors as UserError, and suppress its informational messages."""
    lightning_log = logging.getLogger("pytorch_lightning")
    level = lightning_log.level
    lightning_log.setLevel(logging.WARNING)
    with warnings.catch_warnings():
        for pattern in _IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        try:
            yield
        except MisconfigurationException as error:
            raise UserError(f"trainer: {error}") from error
        finally:
            lightning_log.setLevel(level)
