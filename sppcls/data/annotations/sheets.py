"""From a sheet of cells to a table: its header if it has one, and the column that names images."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from sppcls.data.annotations.cells import SAMPLED_ROWS, Sheet
from sppcls.data.annotations.matching import Unmatched, get_base_stem, strip_image_suffix
from sppcls.data.annotations.splits import find_split_word
from sppcls.data.annotations.words import HELD_OUT_SPLITS, split_words
from sppcls.errors import UserError, format_truncated_list

if TYPE_CHECKING:
    import pandas as pd

    from sppcls.data.annotations.dataset_directory import DatasetDirectory

MAX_FOOTER_ROWS = 3
_IMAGE_HEADER = re.compile("image|img|file|path|photo|picture", re.I)
_KEY_HEADER = re.compile(rf"{_IMAGE_HEADER.pattern}|name|(?<![a-z])id(?![a-z])", re.I)

Header = dict[int, str]  # by column; empty where there is none


@dataclass(eq=False)
class Table:
    file: str
    sheet: str
    header: Header
    rows: pd.DataFrame  # columns are numbered as in the file, and rows from 1
    image_column: int
    matches: list[str | Unmatched] = field(default_factory=list)  # the image of each row
    is_joined: bool = False  # `image_column` holds a key of another table, which names the images

    @cached_property
    def value_columns(self) -> list[int]:
        """The columns other than `image_column` that are not empty."""
        return [column for column in self.rows if column != self.image_column and self.rows[column].ne("").any()]

    @cached_property
    def files(self) -> set[str]:
        """The images that the rows name."""
        return {file for file in self.matches if isinstance(file, str)}

    @cached_property
    def split(self) -> str | None:
        """The split that the name of the sheet or the file gives. A name such as train_test_split gives none."""
        path = PurePosixPath(self.file)
        named = {find_split_word(word) for word in split_words(path.stem)}
        if {"train", "test"} <= named:
            return find_split_word(self.sheet)
        split = find_split_word(self.sheet) or find_split_word(path.name if path.is_absolute() else self.file)
        return split or HELD_OUT_SPLITS.get(path.stem.lower())

    def get_title(self, column: int) -> str:
        """Return the header of `column`, or else its index."""
        return self.header.get(column) or str(column)

    def find_column(self, key: int | str) -> int | None:
        """Return the column whose index is `key`, or whose header is `key` in any letter case."""
        if isinstance(key, int):
            return key if key in self.rows else None
        return next((c for c, title in self.header.items() if title.casefold() == key.strip().casefold()), None)

    def get_values(self, column: int) -> dict[str, str]:
        """Return the cell of `column` for each image that the table names."""
        pairs = zip(self.matches, self.rows[column].tolist(), strict=True)
        return {file: cell for file, cell in pairs if isinstance(file, str)}

    def build_error(self, problem: str, remedy: str) -> UserError:
        """Return an error that states `problem`, lists the columns, and ends with `remedy`."""
        lines = [
            f"  {column}: {self.header.get(column, '(no header)')}: {len(values):,} values, such as "
            f"{format_truncated_list(values[:3])}"
            for column in self.rows
            if any(values := self.rows[column].unique())
        ]
        return UserError(f"{problem} in {self.file}. Its columns:", *lines[:40], f"{remedy}.")


def build_table(source: DatasetDirectory, sheet: Sheet, image_key: int | str | None) -> Table | None:
    """Return `sheet` as a table, or None if it names no images of `source`. `image_key` is data.image_column."""
    cells = sheet.cells
    sample = cells.iloc[:: 1 + len(cells) // SAMPLED_ROWS]
    known = {column: sum(map(source.index.has_name, sample[column].unique())) for column in cells}
    if max(known.values(), default=0) < min(2, max(1, len(cells) - 1)):
        return None
    likely = [column for column, count in known.items() if count >= 0.9 * max(known.values())]
    best = max(likely, key=known.__getitem__)
    table = Table(sheet.file, sheet.name, *_extract_header(source, sheet, best), best)
    header, rows = table.header, table.rows
    if image_key is not None:
        if (column := table.find_column(image_key)) is None or not known[column]:
            raise table.build_error(
                f"data.image_column={image_key} names no images", "Choose another column, by header or position"
            )
        likely = [column]
    likely = [c for c in likely if strip_image_suffix(rows[c].iloc[0]) != rows[c].iloc[0]] or likely
    likely = [c for c in likely if _IMAGE_HEADER.search(header.get(c, ""))] or likely
    if any(not rows[c].map(get_base_stem).equals(rows[likely[0]].map(get_base_stem)) for c in likely[1:]):
        raise table.build_error(
            "Several columns could name the images", f"Set one, as in data.image_column={likely[0]}"
        )
    column = max(likely, key=lambda c: len(rows[c].iloc[0]))  # a path says more than its name
    table = Table(sheet.file, sheet.name, header, _drop_footer(source, rows[rows[column].ne("")], column), column)
    table.matches = _match_images(source, table)
    return table


def _match_images(source: DatasetDirectory, table: Table) -> list[str | Unmatched]:
    """Return the image of each row of `table`. A name that fits a photograph and its mask means the photograph."""
    names = table.rows[table.image_column].tolist()
    matches = source.index.match(names, table.file, table.split)
    if not source.masks:
        return matches
    photographs = source.photograph_index.match(names, table.file, table.split)
    for index, (name, photograph) in enumerate(zip(names, photographs, strict=True)):
        if isinstance(photograph, str) and (strip_image_suffix(name) == name or not isinstance(matches[index], str)):
            matches[index] = photograph
    return matches


def _drop_footer(source: DatasetDirectory, rows: pd.DataFrame, image_column: int) -> pd.DataFrame:
    """Return `rows` without a total or remark below the data, which has no image's name, suffix or digit."""
    end, names = len(rows), rows[image_column]
    while end > 1 and not (re.search(r"\d|\.\w", name := names.iloc[end - 1]) or source.index.has_name(name)):
        if len(rows) - (end := end - 1) > MAX_FOOTER_ROWS:
            return rows
    return rows.iloc[:end]


def _extract_header(source: DatasetDirectory, sheet: Sheet, image_column: int) -> tuple[Header, pd.DataFrame]:
    """Return the header and data of `sheet`. Data starts at the first known image, or at missing ones above it."""
    cells = sheet.cells
    start = next(index for index, name in enumerate(cells[image_column]) if source.index.has_name(name))
    below = {column: set(cells[column].iloc[start:]) for column in cells if column != image_column} if start else {}
    repeated = [column for column, values in below.items() if any(values) and len(values) <= (len(cells) - start) / 2]
    while start:
        row = cells.iloc[start - 1]
        name, is_row_count = row[image_column], row.ne("").sum() == 1 and any(map(any, below.values()))
        is_name = strip_image_suffix(name) != name or (name.isdecimal() and not is_row_count)
        if not (is_name or (repeated and all(row[c] in below[c] for c in repeated))):
            break
        if [str(column) for column in cells] == row.tolist():  # the header that pandas writes by default
            break
        start -= 1
    # A title fills one cell, and a header one for nearly every column.
    header = {column: title for column, title in cells.iloc[start - 1].items() if title} if start else {}
    filled_count = cells.iloc[start : start + SAMPLED_ROWS].ne("").any().sum()
    if len(header) < min(2, filled_count):
        return {}, cells.iloc[start:]
    return _align_header(sheet, header, start, image_column), cells.iloc[start:]


def _align_header(sheet: Sheet, header: Header, start: int, image_column: int) -> Header:
    """Return `header`, shifted if it omits the first column's name. `start` is the position of the first data row."""
    row_number, rows = sheet.cells.index[start - 1], sheet.cells.iloc[start : start + SAMPLED_ROWS]
    header_count = sheet.field_counts[row_number]
    data_count = 1 + max(column for column in rows if column == image_column or rows[column].ne("").mean() > 0.5)
    if data_count == header_count + 1 and not _KEY_HEADER.search(header.get(image_column, "")):
        return {column + 1: title for column, title in header.items()}
    widest = sheet.field_counts[rows.index].max()
    if data_count > header_count or (sheet.is_space_separated and header_count > widest > 2):
        raise UserError(
            f"{sheet.file}, row {row_number}: the header has {header_count} fields, and the rows have {widest}. "
            "Give each column one name, and quote cells that contain the separator."
        )
    return header
