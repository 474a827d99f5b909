"""Groups of related images, such as one patient's, which stay on one side of a split.

`assign_groups` reads them from identifier columns. `find_groups` adds those in paths, and decides which are used.
"""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sppcls.data.annotations import columns, words
from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.annotations.records import DatasetManifest, Sample
from sppcls.data.options import DataOptions
from sppcls.errors import UserError, format_truncated_list

PREFERRED_GROUP_COUNT = 5  # a coarser identifier wins over a finer one only if it has this many values
_ENTITY_DIRECTORY = re.compile(rf"(?:^|/)({'|'.join(sorted(words.ENTITY_WORDS))})[ _-]?\d+/", re.I)
_PLACEHOLDERS = frozenset({"", "na", "n/a", "nan", "none", "null", "unknown", "-", "?", "-1"})
log = logging.getLogger(__name__)

MIN_GROUPS = 4  # in some class, so that holding out one group leaves most of that class for training


@dataclass
class _Identifier:
    """The columns of one title over all tables, or directories if `table_files` is empty."""

    title: str
    table_files: list[str] = field(default_factory=list)
    values: dict[str, str] = field(default_factory=dict)  # by image


def assign_groups(source: DatasetDirectory, manifest: DatasetManifest) -> None:
    """Set `Sample.group` and `group_source` in `manifest`, from data.group's column or else a repeated identifier."""
    if source.options.group is False or not source.tables.all:
        return
    samples = {sample.file: sample for sample in manifest.samples}
    identifiers = _collect_identifiers(source, samples)
    if not source.options.group:
        identifiers += _collect_directory_identifiers(samples) if not manifest.kind.has_boxes else []
        identifiers = [identifier for identifier in identifiers if _is_grouping(identifier, samples, manifest)]
    if not identifiers:
        return
    best = max(identifiers, key=lambda identifier: _rank_identifier(identifier, len(samples)))
    tables = format_truncated_list(dict.fromkeys(best.table_files))
    manifest.group_source = f"the column {best.title} of {tables}" if tables else f"the {best.title} directories"
    manifest.group_key = best.title if best.table_files else rf"(?i)({best.title}[ _-]?\d+)/"
    for split, split_samples in manifest.splits.items():
        manifest.splits[split] = [sample._replace(group=best.values.get(sample.file)) for sample in split_samples]


def _collect_identifiers(source: DatasetDirectory, samples: dict[str, Sample]) -> list[_Identifier]:
    """Return the columns that data.group names or, if it is unset, those with an identifier's title."""
    group, identifiers = source.options.group, dict[str, _Identifier]()
    label_files = {sample.source for sample in samples.values()}
    tables = source.tables.all
    if group and group.isdecimal():  # a position means nothing in other tables
        tables = [table for table in tables if table.file in label_files] or tables
    for table in tables:
        named = columns.find_group_column(table, source.options)
        for column in table.rows if group else table.value_columns:
            title = columns.get_role_title(table, column) or str(column)
            if not (column == named if group else columns.is_identifier_title(title)):
                continue
            values = ((file, cell.removesuffix(".0")) for file, cell in table.get_values(column).items())
            if kept := {file: cell for file, cell in values if file in samples and cell.lower() not in _PLACEHOLDERS}:
                identifier = identifiers.setdefault(group or "".join(words.split_words(title)), _Identifier(title))
                identifier.table_files.append(table.file)
                identifier.values = kept | identifier.values
    return list(identifiers.values())


def _collect_directory_identifiers(samples: dict[str, Sample]) -> list[_Identifier]:
    """Return an identifier from directories such as patient17/, for those of `samples` that a table labels."""
    identifiers: dict[str, _Identifier] = {}
    for file, sample in samples.items():
        if sample.source and (match := _ENTITY_DIRECTORY.search(file)):
            title = match[1].lower()
            identifiers.setdefault(title, _Identifier(title)).values[file] = file[: match.end() - 1]
    return list(identifiers.values())


def _is_grouping(identifier: _Identifier, samples: dict[str, Sample], manifest: DatasetManifest) -> bool:
    """Return whether the values of `identifier` repeat, and are neither the labels of `samples` nor coarser."""
    if not 1 < len(set(identifier.values.values())) < len(identifier.values):
        return False
    return manifest.kind.has_boxes or _count_groups_in_best_class(samples.values(), identifier.values) > 1


def _rank_identifier(identifier: _Identifier, sample_count: int) -> tuple[bool, bool, int]:
    """Return a sort key that prefers enough groups, then a known entity, then the coarsest: patients over lesions."""
    value_count = len(set(identifier.values.values()))
    is_entity = bool(words.ENTITY_WORDS.intersection(words.split_words(identifier.title)))
    return value_count >= PREFERRED_GROUP_COUNT, is_entity, len(identifier.values) - sample_count - value_count


class Grouping(NamedTuple):
    names: dict[str, str]  # by file; an image without an entry is in no group
    source: str = ""  # for messages, such as "the column patient_id of train.csv"
    is_inferred: bool = False  # whether `data.group` was unset
    key: str = ""  # the value of `data.group` that confirms inferred groups, unless they are subdirectories


def find_groups(samples: Sequence[Sample], manifest: DatasetManifest, options: DataOptions) -> Grouping:
    """Return the groups that `options.group` asks for or, where it is unset, an identifier column or subdirectories."""
    if options.group is False:
        return Grouping({})
    names, source = {sample.file: sample.group for sample in samples if sample.group}, manifest.group_source or ""
    if options.group and (manifest.is_final or not names) and options.group != "group":
        return Grouping(_match_pattern(samples, options.group), f"data.group={options.group}")
    if options.group or manifest.is_final:
        return Grouping(names, source)
    if not names and manifest.kind.is_exclusive:
        names, source = _find_subdirectories(samples), "the subdirectories inside the classes"
    group_count = len(set(names.values()))
    if group_count == len(names):
        return Grouping({})
    if group_count < (options.folds or 0) or _count_groups_in_best_class(samples, names) < MIN_GROUPS:
        log.info(
            f"Not grouping by {source}: {group_count} groups are too few to split each class by, so related images "
            "may lie on both sides of a split. To force it, set data.group to a column or a regular expression."
        )
        return Grouping({})
    return Grouping(names, source, True, manifest.group_key)


def _match_pattern(samples: Sequence[Sample], pattern: str) -> dict[str, str]:
    """Return what `pattern`, or its first capture group, matches in each path."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UserError(f"data.group={pattern}: it is not a regular expression ({error}).") from error
    matches = {sample.file: expression.search(sample.file.removeprefix(sample.base)) for sample in samples}
    if not any(matches.values()):
        raise UserError(
            f"data.group={pattern} matches no path, such as {samples[0].file}. "
            "It is a regular expression, or a table's column."
        )
    return {file: name for file, match in matches.items() if match and (name := match[min(1, expression.groups)])}


def _find_subdirectories(samples: Sequence[Sample]) -> dict[str, str]:
    """Return each file's subdirectory below its class's directory. Equal names in two classes are one group.

    Empty if a directory holds several classes, since it then lies inside none.
    """
    labels: dict[str, str] = {}
    files: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for sample in (sample for sample in samples if sample.annotations):
        directory, label = sample.file.rpartition("/")[0], sample.annotations[0].label
        if labels.setdefault(directory, label) != label:
            return {}
        files[sample.base, label][directory].append(sample.file)
    names: dict[str, str] = {}
    for by_directory in (by_directory for by_directory in files.values() if len(by_directory) > 1):
        paths = [directory.split("/") for directory in by_directory]
        start = len(os.path.commonprefix(paths))  # noqa: RUF071  (these are lists of components)
        ends = range(start + 1, max(map(len, paths)) + 1)  # the shallowest level with enough groups, as in day/video1
        end = next((end for end in ends if len({tuple(parts[:end]) for parts in paths}) >= MIN_GROUPS), start + 1)
        for parts, members in zip(paths, by_directory.values(), strict=True):
            names |= dict.fromkeys(members if parts[start:] else (), "/".join(parts[start:end]))
    return names


def _count_groups_in_best_class(samples: Iterable[Sample], names: dict[str, str]) -> int:
    by_label = defaultdict(set)
    for sample in (sample for sample in samples if sample.file in names):
        for annotation in sample.annotations:
            by_label[annotation.label].add(names[sample.file])
    return max(map(len, by_label.values()), default=0)
