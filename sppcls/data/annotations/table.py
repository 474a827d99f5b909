"""Labels in tables: CSV, TSV, text lists, JSON Lines and workbooks. One table, or one for each split."""

from pathlib import PurePosixPath

from sppcls.data.annotations import columns, table_splits
from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.annotations.label_tables import label_by_directory, select_label_tables
from sppcls.data.annotations.matching import get_parent
from sppcls.data.annotations.records import Annotation, DatasetManifest, Sample, normalize_class_name
from sppcls.data.annotations.sheets import Table
from sppcls.data.annotations.splits import WHOLE, find_split_word
from sppcls.data.annotations.table_labels import ACCIDENT_FRACTION, Labels, parse_labels
from sppcls.data.annotations.unsupported import reject_box_table
from sppcls.data.options import AnnotationKind
from sppcls.errors import format_truncated_list


def read(source: DatasetDirectory) -> DatasetManifest | None:
    """Return the samples that the label tables of `source` list, or None if it has none."""
    options = source.options
    if options.labels is False or not (tables := select_label_tables(source)):
        return None
    if not (options.label_columns or options.kind):
        reject_box_table(tables[0])
    table_files = format_truncated_list(dict.fromkeys(table.file for table in tables))
    manifest = DatasetManifest(unlisted=f"no row of {table_files} names it")
    for table, labels in zip(tables, _read_labels(source, tables, manifest), strict=True):
        _add_rows(source, table, labels, (len(tables) > 1 and table.split) or WHOLE, manifest)
    listed = set().union(*(table.files for table in tables))
    for other in source.tables.all if options.labels else ():
        if other.split and other.value_columns:
            reason = f"{other.file} puts it in the {other.split} split, but data.labels does not name that table"
            manifest.ignored |= dict.fromkeys(sorted(other.files - listed), reason)
    _split_by_directory(manifest)
    _merge_repeated_rows(manifest, allows_several=options.kind is not AnnotationKind.SINGLE_LABEL)
    if manifest.kind.is_exclusive:
        _keep_single_labels(manifest)
    return manifest


def _read_labels(source: DatasetDirectory, tables: list[Table], manifest: DatasetManifest) -> list[list[Labels]]:
    """Return the labels of each row of `tables`, and set the task and classes of `manifest`."""
    first = tables[0]
    if not (label_columns := columns.choose_label_columns(first, source.options)):
        by_directory = label_by_directory(source)
        return [_label_by_path(table, by_directory) for table in tables]
    selection = []
    for table in tables:
        keys = [first.header.get(column, column) if table.header else column for column in label_columns]
        table_columns = [table.find_column(key) for key in keys]
        if None not in table_columns:
            selection.append((table, [column for column in table_columns if column is not None]))
        elif table.split != "test":
            raise table.build_error(
                f"A label column of {first.file} is missing", "Give it the same columns, or set data.label_columns"
            )
    parsed = parse_labels(selection, source.options)
    manifest.kind, manifest.classes = parsed.kind, parsed.classes
    by_table = {table: labels for (table, _), labels in zip(selection, parsed.by_table, strict=True)}
    return [by_table.get(table) or [None] * len(table.rows) for table in tables]


def _label_by_path(table: Table, by_directory: dict[str, Sample]) -> list[Labels]:
    """Return the class directory of each row of `table`, which lists files only."""
    if not all(map(get_parent, table.files)):
        raise table.build_error("No column holds labels", "Add one, or set data.label_columns or data.label_pattern")
    labels: dict[str, Labels] = {
        f: (Annotation(normalize_class_name(PurePosixPath(f).parent.name)),) for f in table.files
    }
    labels |= {file: by_directory[file].annotations for file in table.files & by_directory.keys()}
    return [labels[file] if isinstance(file, str) else () for file in table.matches]


def _add_rows(
    source: DatasetDirectory, table: Table, labels: list[Labels], default_split: str, manifest: DatasetManifest
) -> None:
    """Add the rows of `table` with their `labels` to `manifest`. Without a split column, they go to `default_split`."""
    splits = table_splits.read_split_column(table, source.options) or [default_split] * len(labels)
    rows = zip(table.rows[table.image_column].tolist(), table.matches, labels, splits, strict=True)
    for name, file, annotations, split in rows:
        if not isinstance(file, str):
            reasons = manifest.missing[split] if split and annotations is not None else manifest.ignored
            reasons |= source.describe_missing(name, table.file, file)
        elif not split:
            manifest.ignored[file] = f"{table.file} puts it in no split that is used; see data.splits"
        elif annotations is None:
            manifest.ignored[file] = f"{table.file} gives it no label"
        else:
            manifest.splits[split].append(Sample(file, annotations, source=table.file))


def _split_by_directory(manifest: DatasetManifest) -> None:
    """Move the samples of `manifest` to the splits that their directories name, if it has no splits and all do."""
    samples = manifest.splits.get(WHOLE, [])
    splits = {directory: find_split_word(directory) for directory in {get_parent(sample.file) for sample in samples}}
    if set(manifest.splits) == {WHOLE} and None not in splits.values() and {"train"} < set(splits.values()):
        for sample in manifest.splits.pop(WHOLE):
            manifest.splits[splits[get_parent(sample.file)] or WHOLE].append(sample)
        manifest.missing["train"] |= manifest.missing.pop(WHOLE, {})


def _merge_repeated_rows(manifest: DatasetManifest, allows_several: bool) -> None:
    """Merge the samples of each image. With `allows_several`, many merged labels make `manifest` multi-label."""
    several_count = 0
    for split, samples in manifest.splits.items():
        merged: dict[str, Sample] = {}
        for sample in samples:
            if (first := merged.setdefault(sample.file, sample)).annotations != sample.annotations:
                annotations = tuple(sorted({*first.annotations, *sample.annotations}))
                merged[sample.file] = first._replace(annotations=annotations)
        # The order of class directories, so that the same labels give the same run in any form.
        manifest.splits[split] = sorted(merged.values(), key=lambda sample: sample.file.replace("/", "\0"))
        several_count += sum(len(sample.annotations) > 1 for sample in merged.values())
    if allows_several and several_count > ACCIDENT_FRACTION * sum(map(len, manifest.splits.values())):
        manifest.kind = AnnotationKind.MULTI_LABEL


def _keep_single_labels(manifest: DatasetManifest) -> None:
    """Remove the samples of `manifest` that have no label or several, and sort the others by class."""
    for split, samples in list(manifest.splits.items()):
        kept = []
        for sample in samples:
            if not sample.annotations:
                manifest.ignored[sample.file] = f"{sample.source} gives it no label"
            elif len(sample.annotations) > 1 or sample.annotations[0].difficult:
                reason = f"{sample.source} gives it several or uncertain labels; data.task=multi_label keeps it"
                manifest.missing[split][sample.file] = reason
            else:
                kept.append(sample)
        manifest.splits[split] = sorted(kept, key=lambda sample: sample.annotations[0].label)
        if split == "test" and not kept:
            del manifest.splits[split]
            manifest.ignored |= manifest.missing.pop(split, {})
