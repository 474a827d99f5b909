"""Finding the tables that describe a directory's images, by name or through the key of another table."""

from __future__ import annotations

import posixpath
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sppcls.data.annotations.cells import TABLE_SUFFIXES, Sheet, UnreadableTable, read_sheets
from sppcls.data.annotations.coco import is_coco_file
from sppcls.data.annotations.columns import is_identifier_title
from sppcls.data.annotations.matching import get_parent, strip_image_suffix
from sppcls.data.annotations.sheets import Table, build_table
from sppcls.data.annotations.splits import find_split_word, parse_split_name
from sppcls.data.sources import locate_file
from sppcls.errors import UserError, format_truncated_list

if TYPE_CHECKING:
    from sppcls.data.annotations.dataset_directory import DatasetDirectory

MIN_KEY_OVERLAP = 0.9  # the fraction of a table's rows whose key a joined table must have
_SPLIT_FILE = re.compile("split|partition", re.I)
_MODEL_OUTPUT = re.compile("submission|prediction", re.I)


class Tables:
    """The tables of a source. `explicit` are those of data.labels or data.root, and `all` includes them."""

    def __init__(self, source: DatasetDirectory) -> None:
        self.explicit = [table for file in _list_explicit_files(source) for table in _read_explicit(source, file)]
        self.all = list(self.explicit)
        self.errors: list[UserError] = []  # of other files that name images, but could not be read
        unmatched: list[Sheet] = []
        for file in _list_candidate_files(source):
            if not any(table.file == file for table in self.explicit):
                self._add_file(source, file, unmatched)
        named = list(self.all)
        for sheet in unmatched:
            self.all += filter(None, (_join_by_key(table, sheet) for table in named))

    def _add_file(self, source: DatasetDirectory, file: str, unmatched: list[Sheet]) -> None:
        """Add the sheets of `file` that name images to `all`, and the others to `unmatched`."""
        try:
            for sheet in read_sheets(source, file):
                if table := _build_discovered_table(source, sheet):
                    self.all.append(table)
                else:
                    unmatched.append(sheet)
        except UserError as error:
            if not isinstance(error, UnreadableTable) or _may_hold_labels(source, file):
                self.errors.append(error)


def _build_discovered_table(source: DatasetDirectory, sheet: Sheet) -> Table | None:
    """Return `sheet` as a table. data.image_column describes the label table, so it need not fit this one."""
    if source.options.image_column is not None and len(_list_candidate_files(source)) > 1:
        with suppress(UserError):
            return build_table(source, sheet, source.options.image_column)
        return build_table(source, sheet, None)
    return build_table(source, sheet, source.options.image_column)


def _may_hold_labels(source: DatasetDirectory, file: str) -> bool:
    """Return whether the unreadable `file` mentions an image, or no directories could give the labels."""
    tokens = re.split(r'[\s,;|"]+', source.get_file(file).read_text(strict=False)[:100_000])
    names = (token for token in tokens if strip_image_suffix(token) != token or len(token) > 3)
    return any(map(source.index.has_name, names)) or len(set(map(get_parent, source.images))) <= 1


def _list_explicit_files(source: DatasetDirectory) -> list[str]:
    if source.options.labels:
        return [_resolve_path(source, path) for path in source.options.labels]
    return source.list_entry_files(*TABLE_SUFFIXES, depth=0) if source.is_annotation_file else []


def _resolve_path(source: DatasetDirectory, path: Path) -> str:
    """Return the key of `path`, which is relative to the working directory or the root, or else its absolute path."""
    root = source.root.absolute()
    candidates = (path.absolute(), root / path)
    if not (resolved := next((p for p in candidates if p.is_file() or locate_file(p).is_readable()), None)):
        raise UserError(f"data.labels={path} is not a file.")
    return (resolved.relative_to(root) if resolved.is_relative_to(root) else resolved).as_posix()


def _read_explicit(source: DatasetDirectory, file: str) -> list[Table]:
    tables = [build_table(source, sheet, source.options.image_column) for sheet in read_sheets(source, file)]
    if not any(tables):
        raise UserError(
            f"No column of {source.root / file} names images in {source.root}, such as "
            f"{format_truncated_list(source.images[:2])}."
        )
    return list(filter(None, tables))


def _list_candidate_files(source: DatasetDirectory) -> list[str]:
    """Return the table files at most one level below the root or a wrapper of all images, and deeper split lists."""
    image_directories = set(map(get_parent, source.images))
    common = posixpath.commonpath(image_directories) if image_directories else ""

    def is_candidate(file: str) -> bool:
        directory, (stem, suffix) = get_parent(file), file.rpartition("/")[2].rsplit(".", 1)
        if source.index.has_name(stem) or _MODEL_OUTPUT.search(stem):  # a caption or a box file belongs to one image
            return False
        if directory not in ("", common) and directory in image_directories and not find_split_word(directory):
            return False
        # VOC's ImageSets has lists for several tasks, and its own readers.
        is_split_list = bool(parse_split_name(stem) or _SPLIT_FILE.search(stem)) and "imagesets/" not in file.lower()
        if suffix.lower() == "json":
            return is_split_list and not is_coco_file(source.get_file(file))
        return is_split_list or not (parent := get_parent(directory)) or f"{common}/".startswith(f"{parent}/")

    return list(filter(is_candidate, source.list_files(*TABLE_SUFFIXES, ".json")))


def _join_by_key(table: Table, sheet: Sheet) -> Table | None:
    """Return the rows of `sheet` for the images of `table`, or None if the two share no key.

    The key is an identifier column with the same header in both or, without headers, a unique first column.
    """
    cells = sheet.cells
    header = {column: title for column, title in cells.iloc[0].items() if title} if table.header else {}
    rows = cells.iloc[1:] if header else cells
    if header:
        key_pairs = [
            (key, column)
            for column, title in header.items()
            if (key := table.find_column(title)) is not None
            if is_identifier_title(title) or table.rows[key].is_unique
        ]
    else:
        key_pairs = [(0, 0)] if table.image_column != 0 and table.rows[0].is_unique else []
    for key, column in key_pairs:
        is_shared = table.rows[key].isin(rows[column])
        if rows[column].is_unique and is_shared.mean() >= MIN_KEY_OVERLAP and len(cells.columns) > 1:
            row_numbers = dict(zip(rows[column], rows.index, strict=True))
            joined = rows.loc[[row_numbers[value] for value in table.rows[key][is_shared]]]
            matches = [match for match, keep in zip(table.matches, is_shared, strict=True) if keep]
            return Table(sheet.file, sheet.name, header, joined, column, matches, is_joined=True)
    return None
