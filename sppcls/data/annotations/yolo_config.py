"""YOLO's data.yaml: the class names, the keypoint shape and the directory of the data set."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from sppcls.data.sources import locate_file
from sppcls.data.sources.base import SourceFile
from sppcls.errors import UserError

log = logging.getLogger(__name__)

YAML_SUFFIXES = (".yaml", ".yml")


def load_config(file: SourceFile) -> dict[str, Any] | None:
    """Return the content of `file` with `names` filled in from `nc`, or None if it describes no YOLO data set."""
    try:
        config = yaml.load(file.read_bytes(), yaml.BaseLoader)  # which keeps "no" and "007" as text
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        return None
    if not config.get("names") and "train" in config and str(config.get("nc")).isdecimal():
        config["names"] = [f"class_{index}" for index in range(int(config["nc"]))]
    return config if isinstance(config.get("names"), list | dict) else None


def count_keypoint_values(config: dict[str, Any], path: Path) -> int:
    """Return how many values follow the box in each row, by `kpt_shape` in `config`, the content of `path`."""
    match config.get("kpt_shape"):
        case None | "" | "null":
            return 0
        case [str(count), "2" | "3" as dimensions] if count.isdecimal():
            return int(count) * int(dimensions)
        case shape:
            raise UserError(f"{path} has kpt_shape={shape}. Expected [keypoint count, 2 or 3].")


def find_redirect(root: Path) -> tuple[Path, Path] | None:
    """Return the data.yaml at or in `root` and the directory that its `path` names, if that is another directory.

    A relative `path` starts at the file's directory, at its parent, or at the working directory.
    """
    configs = {}
    for file in [root] if root.is_file() else root.glob("*.y*ml"):
        with suppress(UserError):  # the YOLO reader reports it
            if file.suffix.lower() in YAML_SUFFIXES and (config := load_config(locate_file(file))):
                configs[file.absolute()] = config
    if len(configs) != 1:
        return None
    ((file, config),) = configs.items()
    if not isinstance(path := config.get("path"), str) or path in ("", "null", "~"):
        return None
    entry = config.get("train") or ""
    entry = str(entry[0] if isinstance(entry, list) else entry).removeprefix("../")
    for start in (file.parent, file.parent.parent, Path.cwd()):
        directory = (start / Path(path).expanduser()).resolve()
        if directory.is_dir() and (directory / entry).exists():
            return None if directory == file.parent.resolve() else (file, directory)
    log.warning(f"{file} has path: {path}, which holds no {entry}. Reading {file.parent} instead.")
    return None
