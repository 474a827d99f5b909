"""The role of each column of a table: split, identifier, covariate or label."""

from __future__ import annotations

import re
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from sppcls.data.annotations import words
from sppcls.data.annotations.splits import find_split_word, parse_split_name
from sppcls.data.annotations.words import split_words
from sppcls.errors import format_truncated_list

if TYPE_CHECKING:
    from sppcls.data.annotations.sheets import Table
    from sppcls.data.options import DataOptions

_FLAG_WORDS = {"true": 1, "yes": 1, "y": 1, "x": 1, "false": 0, "no": 0, "n": 0, "": 0}
_LABEL_HEADER = re.compile(r"(class|label|category|categories|target|tag)(e?s)?([ _-]?(name|id)s?)?", re.I)
_SPLIT_HEADER = re.compile("(data|eval|official|train[ _]?test)?[ _]?(split|partition|subset)", re.I)
_MAX_SPLIT_VALUES = 5


def parse_flag(cell: str) -> int | None:
    """Return 1, 0 or −1 for any spelling of them in `cell`, and None for other text."""
    try:
        return {1.0: 1, 0.0: 0, -1.0: -1}.get(float(cell))
    except ValueError:
        return _FLAG_WORDS.get(cell.casefold())


def is_flag(table: Table, column: int) -> bool:
    """Return whether `column` of `table` is meant as a 0/1 column, allowing for a few invalid cells."""
    counts = table.rows[column].value_counts()
    if len(counts) > 10:
        return False
    flags = {cell: count for cell, count in counts.items() if parse_flag(cell) is not None}
    others = [cell for cell in counts.index if cell not in flags]
    has_other_numbers = any(map(str.isdecimal, others))
    return sum(flags.values()) >= 0.9 * counts.sum() and not has_other_numbers and (any(flags) or not others)


def select_categorical(table: Table, columns: list[int]) -> list[int]:
    """Return those `columns` of `table` whose values vary, and mostly recur."""
    return [column for column in columns if 1 < table.rows[column].nunique() <= 0.75 * len(table.rows)]


def get_role_title(table: Table, column: int) -> str:
    """Return the header of `column`. The only value column of a headerless `table` takes a word of the file's name."""
    if table.header or table.value_columns != [column] or table.split:
        return table.header.get(column, "")
    name_words = split_words(PurePosixPath(table.file).stem)
    if words.LABEL_WORDS.intersection(name_words):
        return ""
    return next((noun for word in name_words if (noun := word.removesuffix("s")) in words.ENTITY_WORDS), "")


def is_identifier_title(title: str) -> bool:
    """Return whether `title` names an entity, as patient, LesionID and tile_id do, and patient_age does not."""
    title_words = split_words(title)
    nouns = set(title_words) - words.ID_QUALIFIERS
    if not nouns or nouns & (words.COVARIATE_WORDS | words.LABEL_WORDS | words.TARGET_WORDS | {"type", "color"}):
        return False
    return nouns <= words.ENTITY_WORDS or title_words[-1] in words.ID_WORDS


def is_covariate(table: Table, column: int) -> bool:
    """Return whether the header of `column` in `table` names a property such as sex, age or site."""
    title = table.header.get(column, "")
    return bool(words.COVARIATE_WORDS.intersection(split_words(title))) and not is_label_title(title)


def is_label_title(title: str) -> bool:
    """Return whether `title` is "label", "class_id" or the like."""
    return bool(_LABEL_HEADER.fullmatch(title))


def find_split_column(table: Table, options: DataOptions) -> int | None:
    """Return the column of `table` called "split", a flag such as is_valid, or one of split names."""
    label_columns = {table.find_column(key) for key in options.label_columns or () if table.header}
    for column in (column for column in table.value_columns if column not in label_columns):
        title, cells = table.header.get(column, ""), table.rows[column].unique()
        has_few_values = len(cells) <= _MAX_SPLIT_VALUES
        if (
            _SPLIT_HEADER.fullmatch(title)
            or (re.match("(?i)is[ _A-Z]", title) and find_split_word(title) and is_flag(table, column))
            or (has_few_values and _are_split_names([cell.lower() for cell in cells if cell]))
            or (has_few_values and table.value_columns == [column] and _is_named_as_partition(table))
        ):
            return column
    return None


def _are_split_names(cells: list[str]) -> bool:
    """Return whether `cells` all name splits, or include "train" and another split. "train" alone may be a class."""
    splits = [parse_split_name(cell) or words.HELD_OUT_SPLITS.get(cell) for cell in cells]
    return all(map(parse_split_name, cells)) or {"train"} < set(splits) - {None}


def _is_named_as_partition(table: Table) -> bool:
    """Return whether the file name of `table` has a word such as "splits", and neither it nor a header says "label"."""
    name_words = split_words(PurePosixPath(table.file).stem)
    if table.split or words.LABEL_WORDS.intersection(name_words) or any(map(is_label_title, table.header.values())):
        return False
    return any(_SPLIT_HEADER.fullmatch(word.removesuffix("s")) for word in name_words)


def find_group_column(table: Table, options: DataOptions) -> int | None:
    """Return the column of `table` that `options.group` names, by header or position."""
    if not (group := options.group):
        return None
    if group.isdecimal():
        return table.find_column(int(group))
    titles = {get_role_title(table, column).casefold(): column for column in table.rows}
    return titles.get(group.strip().casefold())


def list_label_candidates(table: Table, options: DataOptions) -> list[int]:
    """Return the value columns of `table` that hold no splits, groups, identifiers or bookkeeping."""
    reserved = (find_split_column(table, options), find_group_column(table, options))
    return [c for c in table.value_columns if c not in reserved and not _is_metadata(table, c)]


def list_likely_labels(table: Table, options: DataOptions) -> list[int]:
    """Return the candidates of `table` that are called labels, or are categorical and no covariates."""
    candidates = list_label_candidates(table, options)
    named = [column for column in candidates if is_label_title(table.header.get(column, ""))]
    varied = select_categorical(table, candidates)
    return named or [c for c in varied if not is_covariate(table, c) or table.value_columns == [c]]


def _is_metadata(table: Table, column: int) -> bool:
    """Return whether `column` is certainly no label. A column "lesion" of a few words, without digits, may be one."""
    title = get_role_title(table, column)
    title_words = set(split_words(title))
    if title_words & words.BOOKKEEPING_WORDS and title_words != {"annotation"}:
        return not title_words & words.LABEL_WORDS
    if not (is_identifier_title(title) and title_words & words.ENTITY_WORDS):
        return False
    cells = [cell for cell in table.rows[column].unique() if cell]
    return bool(title_words & words.ID_WORDS) or (len(cells) > 3 and all(re.search(r"\d", cell) for cell in cells))


def choose_label_columns(table: Table, options: DataOptions) -> list[int]:
    """Return the label columns of `table`, or an empty list if it has none. Raises UserError if they are ambiguous."""
    if options.label_columns:
        columns = [table.find_column(key) for key in options.label_columns]
        if absent := [key for key, column in zip(options.label_columns, columns, strict=True) if column is None]:
            raise table.build_error(
                f"There is no column {format_truncated_list(absent)}", "Set data.label_columns, by header or position"
            )
        return [column for column in columns if column is not None]
    reserved = (find_split_column(table, options), find_group_column(table, options))
    unreserved = [column for column in table.value_columns if column not in reserved]
    candidates = list_label_candidates(table, options)
    varied = select_categorical(table, candidates)
    flags = [column for column in candidates if is_flag(table, column)]
    named = [column for column in candidates if is_label_title(table.header.get(column, ""))]
    if len(named) == 1:
        return named
    if len(flags) > 1 and set(varied) <= set(flags):
        return flags
    if not unreserved or (len(unreserved) == 1 and not table.header):
        return unreserved
    # Beside an identifier, a covariate is a patient's record and no label.
    remaining = varied or candidates
    if len(remaining) == 1 and (candidates == unreserved or not is_covariate(table, *remaining)):
        return remaining
    suggestions = suggest_label_columns(table, options)
    raise table.build_error(
        "Several columns could hold the labels" if suggestions else "No column is clearly the label",
        f"Name them by header or position, as in {' or '.join(suggestions)}"
        if suggestions
        else "They look like identifiers, covariates or measurements. If one is the label, set data.label_columns",
    )


def suggest_label_columns(table: Table, options: DataOptions) -> list[str]:
    """Return shell-quoted data.label_columns arguments for the plausible readings of `table`, the likeliest first."""
    candidates = [column for column in list_label_candidates(table, options) if not is_covariate(table, column)]
    flags = [column for column in candidates if is_flag(table, column)]
    flags = flags if len(flags) > 1 else []
    varied = [column for column in select_categorical(table, candidates) if column not in flags]

    def rank_column(column: int) -> tuple[bool, bool, bool, bool, int]:
        title, cells = table.header.get(column, ""), table.rows[column]
        # A class determines its superclass, so the finest column of a hierarchy is the class.
        determines_others = len(table.rows[varied].drop_duplicates()) == cells.nunique()
        is_text = bool(cells.str.contains(r"[^-+\d.e]").any())
        position = -column if table.header else column
        is_likely = title.lower() in words.TARGET_WORDS
        return is_label_title(title), is_likely, is_text, determines_others, position

    readings = [flags] if flags else []
    if varied:
        best = max(varied, key=rank_column)
        readings.insert(0 if any(rank_column(best)[:2]) else len(readings), [best])
    return [f"'data.label_columns=[{','.join(_format_key(table, c) for c in columns)}]'" for columns in readings]


def _format_key(table: Table, column: int) -> str:
    """Return the header of `column` if the command line takes it unquoted and as text, and else its index."""
    title = table.get_title(column)
    is_literal = title.lower() in ("true", "false", "null", "inf", "nan")
    return title if re.fullmatch(r"[A-Za-z_][\w ./-]*", title, re.ASCII) and not is_literal else str(column)
