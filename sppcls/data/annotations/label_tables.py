"""Which of a source's tables hold the labels, and whether they or the class directories do."""

import shlex
from collections import defaultdict
from contextlib import suppress
from difflib import get_close_matches
from pathlib import PurePosixPath

from sppcls.data.annotations import class_directories, columns, words
from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.annotations.layout import are_storage_directories
from sppcls.data.annotations.records import Sample
from sppcls.data.annotations.sheets import Table
from sppcls.data.annotations.splits import find_split_word
from sppcls.data.options import DataOptions
from sppcls.errors import UserError, format_truncated_list

_SPLIT_ORDER = ("train", None, "trainval", "val", "test")


def select_label_tables(source: DatasetDirectory) -> list[Table]:
    """Return the label tables of `source`, the training split's first. Empty where directories give the labels."""
    options, tables = source.options, source.tables
    if tables.explicit:
        return sorted(tables.explicit, key=lambda table: _SPLIT_ORDER.index(table.split))
    if tables.errors:
        raise UserError(f"{tables.errors[0]} If the table holds no labels, set data.labels=false.")
    is_requested = bool(options.label_columns or options.image_column is not None)
    if is_requested and not tables.all:
        raise UserError(f"No table in {source.root} names its images. Set data.labels to the table.")
    if not tables.all:
        return []
    by_directory = {} if is_requested else label_by_directory(source)
    candidates = [table for table in tables.all if _has_label_columns(table, options)]
    if by_directory:
        return _compare_with_directories(source, candidates, by_directory)
    named = (table for table in tables.all if not table.is_joined)
    with_values = [table for table in named if set(table.value_columns) - {columns.find_split_column(table, options)}]
    return _select_by_split(source, candidates or with_values or (tables.all if is_requested else []))


def label_by_directory(source: DatasetDirectory) -> dict[str, Sample]:
    """Return the sample of each image as the class directories of `source` label it, or nothing if there are none."""
    with suppress(UserError):
        splits = class_directories.read(source).splits
        class_sets = [{sample.annotations[0].label for sample in samples} for samples in splits.values() if samples]
        is_disjoint = len(class_sets) > 1 and not class_sets[0] & set().union(*class_sets[1:])
        if len(set().union(*class_sets)) > 1 and not is_disjoint:
            return {sample.file: sample for samples in splits.values() for sample in samples}
    return {}


def _has_label_columns(table: Table, options: DataOptions) -> bool:
    if options.label_columns:
        return all(table.find_column(key) in table.value_columns for key in options.label_columns)
    return bool(columns.list_likely_labels(table, options))


def _is_declared_as_labels(table: Table) -> bool:
    """Return whether a header or the file name of `table` says that it holds labels."""
    name_words = words.split_words(PurePosixPath(table.file).stem)
    return any(map(columns.is_label_title, table.header.values())) or bool(words.LABEL_WORDS.intersection(name_words))


def _select_by_split(source: DatasetDirectory, candidates: list[Table]) -> list[Table]:
    """Return one of `candidates` for each split that they name, and any split's table with the same label columns."""
    by_split: dict[str | None, list[Table]] = defaultdict(list)
    for table in candidates:
        by_split[table.split].append(table)
    if any(not table.is_joined for split in ("train", "trainval") for table in by_split.get(split, [])):
        by_split.pop(None, None)
    selected = []
    for split in sorted(by_split, key=_SPLIT_ORDER.index):
        competing = list(filter(_is_declared_as_labels, by_split[split])) or by_split[split]
        competing = [table for table in competing if not table.is_joined] or competing
        if len({(table.file, table.sheet) for table in competing}) > 1:
            files = format_truncated_list(dict.fromkeys(f"{table.file} {table.sheet}".strip() for table in competing))
            others = [[table.file for table in tables] for key, tables in by_split.items() if key != split]
            example = [competing[0].file, *(get_close_matches(competing[0].file, names, 1, 0)[0] for names in others)]
            raise UserError(f"Any of {files} could hold the labels. Choose, as in {_format_labels_argument(example)}.")
        selected += competing
    for table in source.tables.all if selected else ():  # a split's labels need not vary
        is_new_split = table.split and table.split not in {other.split for other in selected}
        if is_new_split and table.value_columns and set(table.header.values()) == set(selected[0].header.values()):
            selected.append(table)
    return sorted(selected, key=lambda table: _SPLIT_ORDER.index(table.split))


def _compare_with_directories(
    source: DatasetDirectory, candidates: list[Table], by_directory: dict[str, Sample]
) -> list[Table]:
    """Return the label tables among `candidates` if the directories only store images, or none if they are classes.

    Raises UserError where the two give different labels, and both are plausible.
    """
    covered = {file for table in candidates for file in table.files} & by_directory.keys()
    overlapping = [table for table in candidates if not table.files.isdisjoint(by_directory)]
    is_declared = any(map(_is_declared_as_labels, overlapping))
    if not overlapping or (2 * len(covered) < len(by_directory) and not is_declared):
        return []
    if any(_matches_directories(table, by_directory, source.options) for table in overlapping):
        return []
    tables = _select_by_split(source, candidates)
    first, sample = tables[0], by_directory[min(covered)]
    is_wrapped = bool(sample.base) and not find_split_word(sample.base)  # as in images/DIRECTORY/
    has_only_labels = columns.list_label_candidates(first, source.options) == first.value_columns
    names = {sample.annotations[0].label for sample in by_directory.values()}
    if are_storage_directories(names) or (is_wrapped and (is_declared or has_only_labels)):
        return tables
    files = list(dict.fromkeys(table.file for table in tables))
    arguments = [_format_labels_argument(files)]
    try:
        columns.choose_label_columns(first, source.options)
    except UserError:
        arguments += columns.suggest_label_columns(first, source.options)[:1]
    raise UserError(
        f"Both {format_truncated_list(files)} and the directories of {source.root} "
        f"({format_truncated_list(sorted(names))}) could give the labels, "
        f"and they differ. Set {' '.join(arguments)} for the table, or data.labels=false for the directories."
    )


def _format_labels_argument(files: list[str]) -> str:
    """Return the shell-quoted argument that sets data.labels to `files`."""
    return shlex.quote(f"data.labels={files[0]}" if len(files) == 1 else f"data.labels=[{','.join(files)}]")


def _matches_directories(table: Table, by_directory: dict[str, Sample], options: DataOptions) -> bool:
    """Return whether a likely label column of `table` maps one to one onto the classes of `by_directory`."""
    for column in columns.list_likely_labels(table, options):
        values = table.get_values(column).items()
        pairs = {(by_directory[file].annotations, cell) for file, cell in values if file in by_directory}
        if len(pairs) == len(dict(pairs)) == len({cell for _, cell in pairs}):
            return True
    return False
