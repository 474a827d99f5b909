"""What the cells of a table's label columns mean."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from sppcls.data.annotations.columns import is_flag, is_label_title, parse_flag
from sppcls.data.annotations.records import Annotation, normalize_class_name
from sppcls.data.annotations.sheets import Table
from sppcls.data.options import AnnotationKind, DataOptions
from sppcls.errors import UserError, format_truncated_list

MAX_BLANK_FRACTION = 0.3  # of the rows: beyond it, labeling may be unfinished
MIN_BLANK_ROWS = 5  # fewer are never suspect
MAX_GRADES = 12  # more distinct decimal numbers are measurements
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", re.I)

Labels = tuple[Annotation, ...] | None  # None for an unlabeled row
Row = tuple[str, ...]  # the cells of the label columns
Selection = Sequence[tuple[Table, list[int]]]  # tables with their label columns
ACCIDENT_FRACTION = 0.01  # of the rows: if no more than these have several labels, they may be mistakes
REMARK_FRACTION = 0.1  # the same, where a part of those cells never occurs alone
_PLURAL_HEADERS = ("tags", "labels", "classes", "categories")


class ParsedLabels(NamedTuple):
    by_table: list[list[Labels]]
    kind: AnnotationKind
    classes: list[str]  # empty unless the header declares them


def parse_labels(selection: Selection, options: DataOptions) -> ParsedLabels:
    """Return the labels of each row in `selection`, whose first table names the classes."""
    first, columns = selection[0]
    rows = [list(zip(*(table.rows[c].tolist() for c in selected), strict=True)) for table, selected in selection]
    counts = Counter(row for table_rows in rows for row in table_rows)
    classes = []
    if len(columns) > 1 and all(is_flag(table, column) for table, entries in selection for column in entries):
        classes = [normalize_class_name(first.get_title(column)) for column in columns]
        labels = _parse_flags(selection, counts, classes, options)
        kind = options.kind or _infer_flag_kind(labels, counts, first)
    else:
        labels = _parse_names(first, columns, counts, options)
        has_several = len(columns) > 1 or any(len(row_labels or ()) > 1 for row_labels in labels.values())
        kind = options.kind or (AnnotationKind.MULTI_LABEL if has_several else AnnotationKind.SINGLE_LABEL)
        if not kind.is_exclusive and _are_blank_rows_unlabeled(counts, first, options):
            labels[("",) * len(columns)] = None
    by_table = [[labels[row] for row in table_rows] for table_rows in rows]
    return ParsedLabels(by_table, kind, [] if kind.is_exclusive else sorted(classes))


def _are_blank_rows_unlabeled(counts: Counter[Row], table: Table, options: DataOptions) -> bool:
    """Return whether blank rows in `counts` are unlabeled, where `table` has no other way to write a negative."""
    blank_count = sum(count for row, count in counts.items() if not any(row))
    if options.empty_images == "auto" and blank_count >= max(MIN_BLANK_ROWS, MAX_BLANK_FRACTION * counts.total()):
        raise UserError(
            f"{blank_count:,} of {counts.total():,} rows in {table.file} have no label. If nobody has labeled them "
            "yet, set data.empty_images=skip. If they show none of the classes, set data.empty_images=background."
        )
    return options.empty_images == "skip"


def _parse_flags(
    selection: Selection, counts: Counter[Row], classes: list[str], options: DataOptions
) -> dict[Row, Labels]:
    """Return the labels of each row in `counts`, which has one flag for each of `classes`.

    Beside 0 and 1, −1 means "uncertain". Where negatives are written out, a blank row is unlabeled.
    """
    first = selection[0][0]
    _check_spelling(set(classes), first)
    if len(set(classes)) < len(classes):
        raise first.build_error("Two label columns have one name", "Rename one, or set data.label_columns")
    flags = {}
    for table, columns in selection:
        for column in columns:
            for row_number, cell in table.rows[column].drop_duplicates().items():
                if (value := parse_flag(cell)) is None:
                    title = table.get_title(column)
                    raise UserError(f"{table.file}, row {row_number}: {title} should be 0 or 1, and is {cell!r}.")
                flags[cell] = value
    has_zeros = any(cell and value == 0 for cell, value in flags.items())
    labels: dict[Row, Labels] = {
        row: tuple(
            Annotation(name, difficult=sign < 0)
            for name, sign in sorted(zip(classes, map(flags.__getitem__, row), strict=True))
            if sign > 0 or (sign and has_zeros)
        )
        for row in counts
    }
    if has_zeros or -1 in flags.values():
        skips_blank_rows = options.empty_images != "background"
    else:
        is_exclusive = options.kind is AnnotationKind.SINGLE_LABEL
        skips_blank_rows = is_exclusive or _are_blank_rows_unlabeled(counts, first, options)
    return labels | ({("",) * len(classes): None} if skips_blank_rows else {})


def _infer_flag_kind(labels: dict[Row, Labels], counts: Counter[Row], table: Table) -> AnnotationKind:
    """Return single_label if the labeled rows are one-hot. Raises UserError if all but a few are."""
    labeled = {row: row_labels for row, row_labels in labels.items() if row_labels is not None}
    exception_count = sum(counts[row] for row, entries in labeled.items() if len(entries) != 1 or entries[0].difficult)
    row_count = sum(counts[row] for row in labeled)
    if 0 < exception_count <= ACCIDENT_FRACTION * row_count:
        raise UserError(
            f"In {table.file}, all but {exception_count:,} of {row_count:,} rows have exactly one 1. Set "
            "data.task=single_label to exclude the other rows, or data.task=multi_label to keep them."
        )
    return AnnotationKind.MULTI_LABEL if exception_count else AnnotationKind.SINGLE_LABEL


def _parse_names(table: Table, columns: list[int], counts: Counter[Row], options: DataOptions) -> dict[Row, Labels]:
    """Return the labels of each row in `counts`, whose cells in `columns` of `table` are class names or tags."""
    cell_counts: Counter[str] = Counter()
    for row, count in counts.items():
        cell_counts.update(dict.fromkeys(filter(None, row), count))
    values = [{row[index] for row in counts} - {""} for index in range(len(columns))]
    for column, cells in zip(columns, values, strict=True) if options.kind is None else ():
        _reject_measurements(table, column, cells, counts.total())
    split_tags = _make_splitter(cell_counts, table.file, table.header.get(columns[0], ""), options)
    tags = {cell: [name for part in split_tags(cell) if (name := normalize_class_name(part))] for cell in cell_counts}
    prefixes = _choose_prefixes(table, columns, values)
    names = {
        row: {prefix + name for prefix, cell in zip(prefixes, row, strict=True) if cell for name in tags[cell]}
        for row in counts
    }
    _check_spelling(set().union(*names.values()), table)
    return {row: tuple(map(Annotation, sorted(row_names))) for row, row_names in names.items()}


def _choose_prefixes(table: Table, columns: list[int], values: list[set[str]]) -> list[str]:
    """Return "HEADER=" for each of `columns` if their `values` could be confused, and else empty prefixes.

    Columns such as tag1 and tag2 share one vocabulary.
    """
    titles, distinct = [table.get_title(column) for column in columns], set().union(*values)
    is_numeric = any(map(_NUMBER.fullmatch, distinct))
    shares_vocabulary = len({re.sub(r"[\W\d_]", "", title).casefold() for title in titles}) == 1
    if len(columns) == 1 or (shares_vocabulary and (table.header or not is_numeric)):
        return [""] * len(columns)
    is_confusable = is_numeric or len(distinct) < sum(map(len, values))
    return [f"{title}=" if is_confusable else "" for title in titles]


def _reject_measurements(table: Table, column: int, cells: set[str], row_count: int) -> None:
    """Raise UserError if `cells`, the distinct values of `column` in `row_count` rows, are continuous numbers."""
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    if len(numbers) <= MAX_GRADES or len(numbers) < 0.9 * len(cells):
        return
    title = table.header.get(column, "")
    has_fractions = any(re.search(r"[.,]\d*[1-9]", cell) for cell in numbers)
    could_be_class_ids = not title or is_label_title(title) or title.lower().endswith("id")
    if has_fractions or (not could_be_class_ids and len(numbers) > row_count / 3):
        raise UserError(
            f"The column {table.get_title(column)} of {table.file} holds continuous numbers: {len(cells):,} values in "
            f"{row_count:,} rows, such as {format_truncated_list(sorted(numbers), 3)}. Regression targets are not "
            "supported. Bin the values into classes, choose another column with data.label_columns, or set "
            "data.task=single_label if each value is a class."
        )


def _check_spelling(names: Collection[str], table: Table) -> None:
    """Raise UserError if `names` differ only as typing errors do. Short ones may be letters of an alphabet."""
    spellings = defaultdict(list)
    for name in sorted(names):
        if "\ufffd" in name:
            raise UserError(f"{table.file} is not in UTF-8, so the label {name} cannot be read. Save it as UTF-8.")
        normalized = re.sub(r"\.0*$", "", unicodedata.normalize("NFKC", name))
        spellings[normalized.casefold() if len(normalized) > 2 else normalized].append(name)
    if variants := next((same for same in spellings.values() if len(same) > 1), None):
        raise UserError(
            f"{table.file} has the labels {' and '.join(map(repr, variants))}, which differ only in spelling. "
            "Spell them alike if they are one class, or give them different names."
        )


def _make_splitter(counts: Counter[str], file: str, title: str, options: DataOptions) -> Callable[[str], list[str]]:
    """Return the function that splits a cell into labels.

    `counts` has the row count of each non-empty cell in the column `title` of `file`.
    """
    if options.label_separator is not None:
        separator = {"space": " ", "none": None}.get(options.label_separator, options.label_separator)
    elif counts and all(re.fullmatch(r"\[.*\]", cell) for cell in counts):  # a list, as Python or JSON writes it
        return lambda cell: [part.strip().strip("'\"") for part in cell[1:-1].split(",")]
    elif options.kind is AnnotationKind.SINGLE_LABEL:
        separator = None
    else:
        separator = next((char for char in ";|, " if _is_separator(char, counts, file, title, options)), None)
    return lambda cell: cell.split(separator) if separator else [cell]


def _is_separator(delimiter: str, counts: Counter[str], file: str, title: str, options: DataOptions) -> bool:
    """Return whether `delimiter` separates tags in the cells of `counts`. Raises UserError if that is ambiguous.

    Commas and spaces also occur within names, so they need evidence: parts that also occur without each other.
    """
    parts = {cell: [part.strip() for part in cell.split(delimiter) if part.strip()] for cell in counts}
    if not (joined := [cell for cell in counts if len(parts[cell]) > 1]):
        return False
    standalone_fraction = sum(all(part in counts for part in parts[cell]) for cell in joined) / len(joined)
    vocabulary = {part for cell_parts in parts.values() for part in cell_parts}
    recombines, is_plural = len(vocabulary) < len(counts), title.casefold() in _PLURAL_HEADERS
    has_shared_parts = len(vocabulary) < sum(map(len, parts.values()))
    is_likely = delimiter in ";|" or standalone_fraction >= 0.5 or (recombines and title.casefold() == "tags")
    if options.kind is AnnotationKind.MULTI_LABEL:
        return is_likely or has_shared_parts
    argument = "data.label_separator=space" if delimiter == " " else f"\"data.label_separator='{delimiter}'\""
    row_count = sum(counts[cell] for cell in joined)
    if is_likely and row_count <= counts.total() * (ACCIDENT_FRACTION if standalone_fraction else REMARK_FRACTION):
        raise UserError(
            f"In {file}, only {row_count:,} of {counts.total():,} rows could hold several labels, such as "
            f"{joined[0]!r}. To exclude those rows, set data.task=single_label {argument}. If images have several "
            f"labels, set {argument} alone. If each cell is one label, set data.label_separator=none."
        )
    if is_likely:
        return True
    # Tags vary independently, so removing one gives another row's cell. Names of several words rarely do.
    part_sets = {frozenset(cell_parts) for cell_parts in parts.values()}
    is_nested = any(part_set - {part} in part_sets for part_set in part_sets for part in part_set)
    is_comma_list = delimiter == "," and has_shared_parts and (standalone_fraction or is_plural)
    if is_comma_list or (recombines and (is_nested or is_plural)):
        raise UserError(
            f"In {file}, {joined[0]!r} could be one label or several. "
            f"Set data.label_separator=none for one, or {argument} for several."
        )
    return False
