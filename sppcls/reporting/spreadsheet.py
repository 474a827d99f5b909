"""Writing CSV files that spreadsheets open safely, with the correct encoding."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sppcls.runtime.atomic import open_atomic

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


@contextmanager
def open_csv(path: Path, header: Iterable[str]) -> Iterator[Callable[[Iterable[object]], object]]:
    """Write `header` to `path` and yield a function that writes a row. A byte order mark tells Excel it is UTF-8."""
    with open_atomic(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
        writer = csv.writer(text)
        try:
            writer.writerow(map(_format_cell, header))
            yield lambda row: writer.writerow(map(_format_cell, row))
        finally:
            text.detach()  # which flushes it, and leaves the file open


def _format_cell(value: object) -> object:
    """Prefix text that starts like a formula with an apostrophe, so that it is not evaluated. Round floats."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip(" ").startswith(FORMULA_STARTS) else value
    return round(value, 6) if isinstance(value, float) else value
