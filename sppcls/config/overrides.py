"""Quoting command-line arguments for Hydra's override grammar, and naming default output directories."""

import os
import secrets
import time
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from sppcls.errors import UserError

PATH_KEYS = {
    "data.root",
    "data.labels",
    "model.weights",
    "output_dir",
    "cache_dir",
    "checkpoint",
    "init",
    "input",
    "hydra.sweep.dir",
}
TEXT_KEYS = {
    "data.group",
    "data.label_pattern",
    "data.label_separator",
    "logger.name",
    "logger.group",
    "logger.project",
}
COLUMN_KEYS = {"data.image_column", "data.label_columns"}


def quote_override(argument: str, is_sweep: bool) -> str:
    """Quote the value of `argument` if it is a path, a pattern or a column name, which may hold any character.

    With `is_sweep`, commas in a path that does not exist separate the values of a sweep.
    """
    key, _, value = argument.partition("=")
    name = key.lstrip("+")
    if name in COLUMN_KEYS and not is_sweep and value not in ("", "null") and not {"'", '"'} & set(value):
        columns = [part.strip() for part in value[1:-1].split(",")] if value[0] + value[-1] == "[]" else None
        text = ",".join(part if part.isdecimal() else quote(part) for part in columns or [value])
        return f"{key}=[{text}]" if columns else f"{key}={text}"
    if (
        name not in PATH_KEYS | TEXT_KEYS
        or value in ("", "null", "false")
        or (len(value) > 1 and value[0] == value[-1] in "'\"")
    ):
        return argument
    if name in PATH_KEYS and not _is_existing_path(value):
        if name in ("checkpoint", "data.labels") and value[0] + value[-1] == "[]":
            return f"{key}=[{_quote_each(value[1:-1])}]"
        if is_sweep and name != "output_dir":
            return f"{key}={_quote_each(value)}"
    return f"{key}={quote(value)}"


def create_output_dir_name() -> Path:
    """Return a new, timestamped path under outputs/. The directory is not created."""
    return Path("outputs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}").absolute()


def get_slurm_output_dir() -> Path:
    """Return an output directory that stays the same when the SLURM job is requeued."""
    if "SLURM_JOB_ID" not in os.environ:
        raise UserError("resume=true needs output_dir=…, the directory of the run to resume or to start.")
    return Path("outputs", f"slurm-{os.environ['SLURM_JOB_ID']}").absolute()


def _is_existing_path(value: str) -> bool:
    try:
        return Path(value).expanduser().exists()
    except OSError:  # a list of paths can exceed the maximum file name length
        return False


def _quote_each(values: str) -> str:
    return ",".join(quote(value.strip().strip("'\"")) for value in values.split(","))


def quote(text: str) -> str:
    """Return `text` as a quoted string in Hydra's grammar, with interpolation syntax escaped."""
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()
