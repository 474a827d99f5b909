"""Parsing of delimited text, text lists, JSON Lines, JSON split lists and workbooks into cells of text."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from sppcls.data.annotations.splits import find_split_word, parse_split_name
from sppcls.data.decoding.image_types import SUFFIXES
from sppcls.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

    from sppcls.data.annotations.dataset_directory import DatasetDirectory

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *JSON_LINES_SUFFIXES, *WORKBOOK_SUFFIXES)
SAMPLED_ROWS = 2_000  # that choose the separator and the image column
MAX_COLUMNS = 20_000
_PREAMBLE_ROWS = 2  # of a text list, such as a row count and a header
_FIRST_FIELD = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, SUFFIXES))})|\S+)(?:\s+|$)", re.I)
_QUOTED_FIELD = re.compile(r'(?<![^\n\t,;|]) *"[^"]*(?:""[^"]*)*"')

Rows = list[list[str]]


class UnreadableTable(UserError):
    pass


class Sheet(NamedTuple):
    file: str
    name: str  # empty unless `file` is a workbook
    cells: pd.DataFrame  # stripped, without empty rows, indexed by row number from 1
    field_counts: pd.Series  # of each row in the file, before padding
    is_space_separated: bool


def read_sheets(source: DatasetDirectory, file: str) -> list[Sheet]:
    """Return the sheets of `file`, which is relative to `source.root`. Raises UnreadableTable."""
    import pandas as pd  # it is slow to import, and most data sets have no table

    is_space_separated = False
    try:
        if file.lower().endswith(WORKBOOK_SUFFIXES):
            as_text = {"header": None, "dtype": str, "keep_default_na": False}  # so 007 and NA stay as they are
            workbook = io.BytesIO(source.get_file(file).read_bytes())
            frames = pd.read_excel(workbook, sheet_name=None, engine="calamine", **as_text)
        else:
            text = re.sub("\r\n?", "\n", source.get_file(file).read_text(strict=False).replace("\0", ""))
            if file.lower().endswith(JSON_LINES_SUFFIXES):
                rows = _parse_json_lines(text)
            elif file.lower().endswith(".json"):
                entries = _parse_json_splits(json.loads(text), find_split_word(file), source.index.has_name)
                rows = [["image", "split"], *entries]
            elif separator := _detect_separator(text):
                rows = _parse_delimited(text, separator)
            else:
                rows, is_space_separated = _parse_text_list(text, source.index.has_name), True
            if (width := max(map(len, rows), default=0)) > MAX_COLUMNS:
                raise ValueError(f"it has over {MAX_COLUMNS:,} columns")
            padded = [row if len(row) == width else [*row, *[None] * (width - len(row))] for row in rows]
            frames = {"": pd.DataFrame(padded, dtype=str)}
    except MemoryError:
        raise
    except Exception as error:  # the workbook readers share no base class
        raise UnreadableTable(f"Cannot read {source.root / file} as a table: {error}") from error
    sheets = []
    for name, frame in frames.items():
        frame = frame.set_axis(frame.index + 1)
        cells = frame.fillna("").apply(lambda column: column.str.strip())
        if not (cells := cells[cells.ne("").any(axis=1).to_numpy()]).empty:
            sheets.append(Sheet(file, name, cells, frame.notna().sum(axis=1), is_space_separated))
    return sheets


def _parse_json_lines(text: str) -> Rows:
    """Return a header of all keys in `text`, then one row for each record. Values that are not text stay JSON."""
    records = [json.loads(line) for line in text.split("\n") if line.strip()]
    keys = list(dict.fromkeys(key for record in records for key in record))

    def format_value(value: object) -> str:
        return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    return [keys, *([format_value(record.get(key)) for key in keys] for record in records)]


def _parse_json_splits(value: object, split: str | None, is_image_name: Callable[[str], bool]) -> Iterator[list[str]]:
    """Yield each image name in the JSON `value`, with the split of the nearest key that names one, or `split`."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _parse_json_splits(item, parse_split_name(key) or split, is_image_name)
    elif isinstance(value, list):
        for item in value:
            yield from _parse_json_splits(item, split, is_image_name)
    elif split and isinstance(value, str) and is_image_name(value):
        yield [value, split]


def _detect_separator(text: str) -> str | None:
    """Return the separator that most rows of `text` have. Of two such, the later one separates tags within a cell."""
    lines = [line for line in _QUOTED_FIELD.sub("q", text).split("\n", SAMPLED_ROWS)[:SAMPLED_ROWS] if line.strip()]
    counts = {char: sum(char in line for line in lines) for char in "\t,;|"}
    common = [char for char, count in counts.items() if count == max(counts.values()) > len(lines) / 2]
    in_tags = [char for char in common if len({line.count(char) for line in lines if char in line}) > 1]
    return min(common, key=lambda char: (char != "\t", char in in_tags, lines[-1].find(char)), default=None)


def _parse_delimited(text: str, separator: str) -> Rows:
    """Return the rows of `text`. A final sentinel row detects a quote that is never closed."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text) + 2))
    *rows, sentinel = csv.reader(io.StringIO(f"{text}\n\0"), delimiter=separator, skipinitialspace=True)
    if sentinel != ["\0"]:
        raise ValueError(f"a quote in row {len(rows) + 1} is never closed")
    return rows


def _parse_text_list(text: str, is_image_name: Callable[[str], bool]) -> Rows:
    """Return the rows of space-separated `text`. Spaces may also occur in a file name, or in a label."""
    lines = [line.strip() for line in text.split("\n")]
    pairs = [
        (match[1].strip('"'), line[match.end() :]) if (match := _FIRST_FIELD.match(line)) else ("", "")
        for line in lines
    ]
    sampled = [pair for pair in pairs[:SAMPLED_ROWS] if pair[0]]
    if sampled and sum(_has_row_id(name, is_image_name) for name, _ in sampled) > len(sampled) / 2:
        rows = _parse_text_list("\n".join("".join(line.split(maxsplit=1)[1:]) for line in lines), is_image_name)
        return [line.split()[:1] + row for line, row in zip(lines, rows, strict=True)]
    remainders = [rest for _, rest in sampled[_PREAMBLE_ROWS:] or sampled]
    has_header = bool(sampled) and not is_image_name(sampled[0][0])
    separator = _detect_field_separator(remainders, sampled[0][1] if has_header else "")
    split = re.compile(separator).split if separator else lambda rest: [rest]
    return [[name, *(field.strip('"') for field in split(rest) if field)] for name, rest in pairs]


def _has_row_id(name: str, is_image_name: Callable[[str], bool]) -> bool:
    """Return whether `name` is a number followed by an image's name, as in "17 birds/a.jpg"."""
    number, _, rest = name.partition(" ")
    if not (number.isdecimal() and is_image_name(rest.strip())):
        return False
    return "/" in rest or not is_image_name(name)


def _detect_field_separator(remainders: list[str], header: str) -> str | None:
    """Return the regular expression that splits `remainders`, the lines after the image's name, or None for labels."""
    if all(re.fullmatch(r"([-+\d.\s]|(?<=\d)[eE])*", rest) for rest in remainders):
        return r"\s+"
    for separator in (r"\s{2,}", r"\s+"):
        rows = [re.split(separator, rest) for rest in remainders]
        if len({len(row) for row in rows}) > 1 or len(rows[0]) == 1:
            continue
        has_numbers = any(all(re.fullmatch(r"-?\d*\.\d+", cell) for cell in cells) for cells in zip(*rows, strict=True))
        if separator != r"\s+" or has_numbers or len(header.split()) == len(rows[0]):
            return separator
    return r"\s{2,}" if sum("  " in rest for rest in remainders) > len(remainders) / 2 else None
