"""Formatting data summaries and tables of metrics as text."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sppcls.errors import format_truncated_list
from sppcls.runtime.console import escape_line
from sppcls.tasks import get_task_type

VIEW_NAMES = {"center": "center crop", "full": "full image", "ten_crop": "ten crops", "multi_view": "multi-view"}
PERCENT = ".1%"  # the format spec of a fraction
MAX_LISTED = 10  # entries of each kind; metrics.json has all of them


def describe_data(summary: dict[str, Any]) -> list[str]:
    """Return lines that describe `summary`, from `Dataset.summarize`."""
    data, classes = summary["data"], summary["classes"]
    description = get_task_type(data["task"]).description
    objects = {name: f" ({count:,} objects)" for name, count in data.get("objects", {}).items()}
    lines = [
        f"Task: {description}. {len(classes):,} classes: {format_truncated_list(classes, 20)}.",
        "Images: " + ", ".join(f"{n:,} in {name}{objects.get(name, '')}" for name, n in data["images"].items()) + ".",
    ]
    if groups := data.get("groups"):
        lines.append(
            f"Groups: {groups['count']:,}, by {groups['source']}. Each stays in one split, unless data.group=false."
        )
    for split, verb in (("training", "learned"), ("validation", "validated"), ("test", "tested")):
        if names := format_truncated_list(summary.get(f"classes_without_{split}", []), MAX_LISTED):
            lines.append(f"These classes have no {split} images, so they cannot be {verb}: {names}.")
    by_reason = defaultdict(list)
    for entry in summary["skipped"]:
        by_reason[entry["reason"]].append(entry["path"])
    lines += _truncate([f"Excluded {format_truncated_list(paths, 3)}: {reason}" for reason, paths in by_reason.items()])
    for verb, key in (("Dropped from", "dropped"), ("Checked against", "adjusted")):
        lines += _truncate([f"{verb} {entry['path']}: {entry['reason']}" for entry in summary.get(key, [])])
    return list(map(escape_line, lines))


def _truncate(lines: list[str]) -> list[str]:
    return lines if len(lines) <= MAX_LISTED else [*lines[:MAX_LISTED], "… and more, which metrics.json lists."]


def format_cell(value: float | None, format_spec: str) -> str:
    """Return `value` in `format_spec` without a percent sign, or "" for None."""
    return "" if value is None else format(value, format_spec).removesuffix("%")


def format_mean_std(statistics: dict[str, Any], format_spec: str = PERCENT) -> str:
    """Return "mean ± std" in `format_spec` for `statistics` from `compute_mean_std`, or the mean of a single run."""
    return " ± ".join(filter(None, (format_cell(statistics[key], format_spec) for key in ("mean", "std"))))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as text, with the first column left-aligned and the others right-aligned."""
    rows = [list(map(escape_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )
