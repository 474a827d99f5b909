"""Splits that tables supply: a split column, a partition table, or one list of images for each split."""

from collections import defaultdict

from sppcls.data.annotations import columns
from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.annotations.records import DatasetManifest, Sample
from sppcls.data.annotations.sheets import Table
from sppcls.data.annotations.splits import WHOLE, find_split_word
from sppcls.data.options import DataOptions
from sppcls.errors import UserError, format_truncated_list

_TRAINING_SPLITS = {"train", "val", "trainval"}


def read_split_column(table: Table, options: DataOptions) -> list[str] | None:
    """Return the split of each row of `table`, which is empty for an unused row, or None without a split column."""
    if options.splits == {} or (column := columns.find_split_column(table, options)) is None:
        return None
    cells, flagged = table.rows[column], find_split_word(table.header.get(column, ""))
    if flagged and table.header[column].lower().startswith("is") and columns.is_flag(table, column):
        other = "val" if flagged == "train" else "train"
        return [flagged if columns.parse_flag(cell) == 1 else other for cell in cells.tolist()]
    given = {name.casefold(): split for split, name in (options.splits or {}).items()}
    splits = {cell: given.get(cell.casefold(), "") if given else find_split_word(cell) for cell in cells.unique()}
    unknown = [cell for cell, split in splits.items() if cell and not split]
    if unknown and not (given and any(splits.values())):
        raise UserError(
            f"The column {table.get_title(column)} of {table.file} has splits of unknown roles: "
            f"{format_truncated_list(unknown)}. "
            f"Say which is which, as in {_suggest_splits(table, column)}, or set 'data.splits={{}}' to ignore it."
        )
    return [splits[cell] or "" for cell in cells.tolist()]


def _suggest_splits(table: Table, column: int) -> str:
    """Return data.splits arguments for `column` of `table`, with the most frequent value as the training split."""
    counts = {cell: count for cell, count in table.rows[column].value_counts().items() if cell}
    # Two values are usually an is-training flag, and three are usually in the order train, val, test.
    by_value = sorted(counts, reverse=len(counts) == 2)
    train = next((cell for cell in by_value if find_split_word(cell) == "train"), max(by_value, key=counts.__getitem__))
    others = sorted((cell for cell in by_value if cell != train), key=lambda cell: find_split_word(cell) == "test")
    if len(others) != 1:
        pairs = zip(("train", "val", "test"), [train, *others], strict=False)
        return f"'data.splits={{{','.join(f'{split}:{cell}' for split, cell in pairs)}}}'"
    return f"'data.splits={{train:{train},test:{others[0]}}}' or 'data.splits={{train:{others[0]},test:{train}}}'"


def apply_table_splits(source: DatasetDirectory, manifest: DatasetManifest) -> None:
    """Move the samples of `manifest` to the splits that other tables of `source` than their label tables give them."""
    options, has_splits = source.options, len(manifest.splits) > 1
    if options.splits == {} or (has_splits and (options.splits or options.labels)):
        return
    samples = manifest.samples
    files, label_files = {sample.file for sample in samples}, {sample.source for sample in samples}
    row_splits: dict[Table, list[str]] = {}
    for table in source.tables.all:
        if table.file not in label_files and not table.files.isdisjoint(files):
            splits = read_split_column(table, options) or [table.split or ""] * len(table.matches)
            row_splits |= {table: splits} if any(splits) else {}
    if not any({"val", "test"}.intersection(splits) for splits in row_splits.values()):
        _reject_partial_training_list(list(row_splits), files if label_files == {""} and not has_splits else set())
        return
    supplied = _index_splits(row_splits, files)
    names = format_truncated_list(dict.fromkeys(table.file for table in row_splits))
    lists_training = any({"train", "trainval"}.intersection(splits) for splits in row_splits.values())
    moved: dict[str, list[Sample]] = defaultdict(list)
    for split, split_samples in manifest.splits.items():
        current = split if has_splits or split != "train" else WHOLE
        for sample in split_samples:
            splits = _resolve_splits(sample.file, current, supplied.get(sample.file, set()), lists_training, names)
            for target in splits:
                moved[target].append(sample)
            if not splits:
                manifest.ignored[sample.file] = f"it is in no split of {names}; 'data.splits={{}}' keeps it"
    manifest.splits = moved
    if WHOLE in manifest.missing:
        manifest.missing["train" if "train" in moved else "trainval"] |= manifest.missing.pop(WHOLE)
    for table, splits in row_splits.items() if label_files == {""} else ():  # a label table reports its own
        for name, match, split in zip(table.rows[table.image_column], table.matches, splits, strict=True):
            if not isinstance(match, str) and split in moved:
                manifest.missing[split] |= source.describe_missing(name, table.file, match)


def _reject_partial_training_list(tables: list[Table], files: set[str]) -> None:
    """Raise UserError if one of `tables` only lists training images, and omits some of the labeled `files`."""
    for table in tables:
        if not table.value_columns and (unlisted := files - table.files):
            raise UserError(
                f"{table.file} lists training images, and omits {len(unlisted):,} such as {min(unlisted)}. Set "
                f"data.labels={table.file} to use only the listed ones, or 'data.splits={{}}' to use all."
            )


def _index_splits(row_splits: dict[Table, list[str]], files: set[str]) -> dict[str, set[str]]:
    """Return the splits of each of `files`. Raises UserError if tables of `row_splits` are alternative partitions."""
    supplied: dict[str, set[str]] = defaultdict(set)
    first_tables: dict[str, tuple[Table, set[str]]] = {}
    for table, splits in row_splits.items():
        members: dict[str, set[str]] = defaultdict(set)
        for file, split in zip(table.matches, splits, strict=True):
            if split and isinstance(file, str) and file in files:
                members[split].add(file)
                supplied[file].add(split)
        for split in members.keys() & {"val", "test"}:
            other, other_members = first_tables.setdefault(split, (table, members[split]))
            if other_members != members[split]:
                raise UserError(
                    f"{other.file} and {table.file} give different {split} splits. Set data.labels to the tables "
                    "to use, move the others out of data.root, or set 'data.splits={}' to use neither."
                )
    return supplied


def _resolve_splits(file: str, current: str, supplied: set[str], lists_training: bool, table_names: str) -> list[str]:
    """Return the splits of `file`, given its `current` one and those that the tables `table_names` have `supplied`."""
    if current == WHOLE:
        return sorted(supplied) or ([] if lists_training else ["train"])
    if not supplied or current in supplied or (current in _TRAINING_SPLITS and supplied == {"trainval"}):
        return [current]
    if current in ("train", "trainval") and supplied <= _TRAINING_SPLITS:
        return sorted(supplied - {"trainval"})
    raise UserError(
        f"{file} is in the {current} split, but {table_names} puts it in {format_truncated_list(sorted(supplied))}. "
        f"Set data.labels to the tables whose splits apply, or name the split directories with data.splits."
    )
