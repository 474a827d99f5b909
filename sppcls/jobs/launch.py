"""Parsing a command's arguments and starting its jobs through Hydra. torch is not imported until a job starts."""

import argparse
import io
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sppcls.config.composition import (
    SEARCH_PATH,
    explain_hydra_error,
    get_config_directory,
    list_keys,
    register_auto_recipe,
    resolve_model_override,
)
from sppcls.config.help_text import format_help
from sppcls.config.overrides import create_output_dir_name, quote_override
from sppcls.errors import UserError, format_truncated_list
from sppcls.runtime.console import print_text

# A script may pass the same arguments to every command, so a command ignores those of these keys that it lacks.
_COMMON_KEYS = {"trainer", "logger", "seed", "data", "cache_dir", "output_dir"}
# sppcls creates its own directories and configures its own logging.
_HYDRA_OVERRIDES = (
    SEARCH_PATH,
    *("hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none"),
    "hydra.sweep.dir='${sweep_dir:${oc.select:output_dir,null}}'",
)
_SWEEP_CALLBACK = "+hydra.callbacks.table._target_=sppcls.jobs.sweep_table.SweepTable"
_HELP_FLAGS, _SWEEP_FLAGS = {"--help", "-h"}, {"--multirun", "-m"}


def launch(command: str, summary: str, arguments: Sequence[str]) -> None:
    """Run `command` with `arguments`, which are key=value overrides and Hydra's flags. `summary` heads its help."""
    # Hydra needs the overrides to be contiguous, and Lightning appends some when it starts the other ranks.
    flags = _normalize_flags([a for a in arguments if "=" not in a or a.startswith("-")])
    is_sweep = bool(_SWEEP_FLAGS & set(flags))
    overrides = [quote_override(a, is_sweep) for a in arguments if "=" in a and not a.startswith("-")]
    overrides = list(map(resolve_model_override, _drop_unused_overrides(command, overrides)))
    original_argv, sweep_dir = sys.argv, create_output_dir_name()
    errors: list[Exception] = []

    def run_job(composed: DictConfig) -> float | None:
        sys.argv = original_argv  # Lightning repeats this command line for the other ranks
        try:
            return _run_composed(command, composed, is_sweep)
        except (UserError, OSError) as error:
            if is_sweep:  # Hydra reports which job failed
                raise
            errors.append(error)
            return None

    OmegaConf.register_new_resolver("sweep_dir", lambda given: str(Path(given or sweep_dir).expanduser()), replace=True)
    try:
        if _HELP_FLAGS & set(flags):
            flags = [flag for flag in flags if flag not in _HELP_FLAGS | _SWEEP_FLAGS]
            with redirect_stdout(io.StringIO()) as output:
                _run_hydra(command, run_job, [*flags, "--cfg", "job", "--resolve"], overrides)
            settings = OmegaConf.to_container(OmegaConf.create(output.getvalue()))
            print_text(format_help(command, summary, settings))  # type: ignore[arg-type]
        else:
            _run_hydra(command, run_job, flags, [_SWEEP_CALLBACK] * is_sweep + overrides)
    finally:
        if all(path.is_dir() or path.name == "multirun.yaml" for path in sweep_dir.rglob("*")):
            shutil.rmtree(sweep_dir, ignore_errors=True)  # a rejected sweep leaves no files
    if errors:
        raise errors[0]


def _run_hydra(command: str, run_job: Callable[[DictConfig], object], flags: list[str], overrides: list[str]) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors instead of printing them
    register_auto_recipe()
    with ExitStack() as stack:
        stack.enter_context(patch.object(sys, "argv", [sys.argv[0], *flags, *_HYDRA_OVERRIDES, *overrides]))
        # argparse validates each help text as it is added, and rejects one of Hydra 1.3's, which is a lazy object.
        stack.enter_context(patch.object(argparse.ArgumentParser, "_check_help", create=True))
        if set(flags) <= _SWEEP_FLAGS and not any("hydra.mode" in override for override in overrides):
            # Hydra would compose the whole config once more only to read hydra.mode, which conf/ never sets.
            stack.enter_context(patch("hydra._internal.hydra.Hydra.get_mode", return_value=None))
        try:
            hydra.main(get_config_directory(command), command, version_base="1.3")(run_job)()
        except (HydraException, OmegaConfBaseException) as error:
            raise UserError(*explain_hydra_error(error, command).splitlines()) from error


def _normalize_flags(arguments: list[str]) -> list[str]:
    """Make --cfg print resolved values, and --config-path absolute: Hydra would take it relative to this module."""
    flags = [part for argument in arguments for part in argument.split("=", 1)]
    for index, flag in enumerate(flags[:-1]):
        if flag in ("--config-path", "-cp"):
            flags[index + 1] = str(Path(flags[index + 1]).expanduser().absolute())
    return flags + ["--resolve"] * bool({"--cfg", "-c"} & set(flags))


def _drop_unused_overrides(command: str, overrides: list[str]) -> list[str]:
    """Drop overrides of `_COMMON_KEYS` that `train` has and `command` lacks. `prepare` accepts all keys of `train`."""
    keys = [override.partition("=")[0] for override in overrides]
    candidates = {key for key in keys if command == "prepare" or key.partition(".")[0] in _COMMON_KEYS} - {"data.root"}
    if command == "train" or not candidates or not (candidates := candidates - _list_keys_and_groups(command)):
        return overrides
    if unused := candidates & _list_keys_and_groups("train"):
        print(f"`sppcls {command}` does not use {format_truncated_list(sorted(unused), 10)}.", file=sys.stderr)
    return [override for key, override in zip(keys, overrides, strict=True) if key not in unused]


def _list_keys_and_groups(command: str) -> set[str]:
    return {name for key in list_keys(command) for name in (key, key.partition(".")[0])}


def _run_composed(command: str, composed: DictConfig, is_sweep: bool) -> float | None:
    """Run one job and return its score, which is a sweeper's objective."""
    settings = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)

    from sppcls.jobs import dispatch

    config = dispatch.configure(command, settings)
    if not is_sweep:
        return dispatch.run(command, config).get("score")

    from sppcls.jobs.job_context import configure_sweep_job
    from sppcls.jobs.sweep_table import save_overrides

    hydra_config = HydraConfig.get()
    output_dir = Path(hydra_config.runtime.output_dir)
    metrics = dispatch.run(command, configure_sweep_job(config, output_dir))
    save_overrides(output_dir, hydra_config.overrides.task)
    return metrics.get("score")
