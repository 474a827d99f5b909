"""The text of `sppcls COMMAND --help`. A key's description is its trailing comment in conf/."""

import re
from pathlib import Path
from typing import Any

import yaml

from sppcls.config.composition import CONF, flatten, get_config_directory, list_group_files

_KEY_LINE = re.compile(r"(?P<indent> *)(?P<key>\w+):.*?(?:  # (?P<comment>.*))?")
_ASSIGNMENT_WIDTH = 34  # characters before the description column


def format_help(command: str, summary: str, settings: dict[str, Any]) -> str:
    """Return the usage, `summary` and config groups of `command`, and a line for each key of `settings`."""
    lines = [f"usage: sppcls {command} [key=value ...] [--multirun]", "", f"{summary}.", ""]
    for group in sorted(settings.keys() - {"trainer"}):
        if len(options := sorted({path.stem for path in list_group_files(command, group)})) > 1:
            lines.append(f"{group}={'|'.join(options)}" + ", or any timm model name" * (group == "model"))
    lines += ["", "Keys, with their current values (??? is required, null is unset):", ""]
    descriptions = read_descriptions(command, Path(get_config_directory(command), f"{command}.yaml"))
    for key, value in sorted(flatten(settings).items(), key=lambda item: item[0].rpartition(".")[0]):
        assignment = f"{key}={_format_value(value)}"
        lines.append(f"  {assignment:<{_ASSIGNMENT_WIDTH}}  {descriptions.get(key, '')}".rstrip())
    return "\n".join(lines)


def read_descriptions(command: str, path: Path) -> dict[str, str]:
    """Return the descriptions by dotted key in the config at `path`, its includes and all options of its groups."""
    descriptions: dict[str, str] = {}
    for entry in yaml.safe_load(path.read_bytes()).get("defaults", []):
        if isinstance(entry, dict):
            (group,) = entry
            for option_path in list_group_files(command, group):
                descriptions |= read_comments(option_path, group)
        elif entry != "_self_":
            descriptions |= read_descriptions(command, CONF / f"{entry}.yaml")
    return descriptions | read_comments(path)


def read_comments(path: Path, group: str | None = None) -> dict[str, str]:
    """Return the trailing comments by dotted key of the YAML file at `path`, which is an option of `group` if given."""
    text = path.read_text(encoding="utf-8")
    package = [group] if group and "@package _global_" not in text else []
    comments, key_parts = {}, list[str]()
    for match in filter(None, map(_KEY_LINE.fullmatch, text.splitlines())):
        key_parts[len(match["indent"]) // 2 :] = [match["key"]]
        if match["comment"]:
            comments[".".join([*package, *key_parts])] = match["comment"]
    return comments


def _format_value(value: Any) -> str:
    """Return `value` in the syntax of an override."""
    if isinstance(value, list):
        return f"[{','.join(map(_format_value, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
