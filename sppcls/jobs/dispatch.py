"""Validating a command's settings and running it, for both the command line and the Python API."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from tqdm.contrib.logging import logging_redirect_tqdm

from sppcls.config.schema import validate_config
from sppcls.runtime.console import EscapingFormatter


def configure(command: str, settings: Any) -> Any:
    """Return `settings`, a nested dict, validated as the `Config` of `command`."""
    return validate_config(_import_command(command).Config, settings)


def run(command: str, config: Any) -> dict[str, Any]:
    """Run `command` with the validated `config`, on every fold if it asks for that, and return its metrics."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    with _log_to_stderr():
        if getattr(config, "cross_validates", False) and config.data.folds and config.data.fold is None:
            from sppcls.jobs.cross_validation import cross_validate

            return cross_validate(config, _import_command(command).run)
        return _import_command(command).run(config) or {}


def _import_command(command: str) -> ModuleType:
    return import_module(f"sppcls.commands.{command.replace('-', '_')}")


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Send the `sppcls` logger's records to stderr, at INFO unless the caller has set its level."""
    log, handler = logging.getLogger("sppcls"), logging.StreamHandler()
    level, propagates = log.level, log.propagate
    handler.setFormatter(EscapingFormatter())
    log.addHandler(handler)
    log.setLevel(level or logging.INFO)
    log.propagate = False
    try:
        with logging_redirect_tqdm([log]):
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagates
