"""manifest.csv: each image's label, split and group, or why it was excluded. A run writes it, and users edit it."""

import csv
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path

from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.annotations.records import Annotation, DatasetManifest, Sample, normalize_class_name
from sppcls.data.annotations.splits import parse_split_name
from sppcls.data.options import AnnotationKind, DataOptions
from sppcls.data.sources import locate_file
from sppcls.errors import UserError, format_truncated_list
from sppcls.runtime.atomic import encode_text

FILE_NAME = "manifest.csv"
COLUMNS = ("path", "label", "split", "group", "skip_reason", "uncertain", "similar_to", "task", "root")
# A header is a manifest's if it has all of the first and any of the second. A user may delete the other columns.
REQUIRED_COLUMNS, DISTINCTIVE_COLUMNS = {"path", "label", "split"}, {"skip_reason", "similar_to"}
EXCLUDED = "excluded"  # the split, which no job uses, of the rows without one
HEADER_BYTES = 4096  # in which the header is looked for
Rows = dict[int, dict[str, str]]  # by line number

_FORMULA_ESCAPE = re.compile(r"^'(?= *[=+@\t\r\n-])")  # the apostrophe by which a spreadsheet keeps a cell as text


def join_labels(labels: Iterable[str]) -> str:
    """Return the cell of a multi-label image: `labels` between semicolons, and quoted if they contain one."""
    csv.writer(text := io.StringIO(), delimiter=";", lineterminator="").writerow(labels)
    return text.getvalue()


def find_manifest(options: DataOptions) -> Path | None:
    """Return `options.labels` if it is a manifest or, where that is unset, the manifest in `options.root`."""
    if options.labels is False or len(options.labels or ()) > 1 or options.label_columns or options.label_pattern:
        return None
    paths = [options.labels[0], options.root / options.labels[0]] if options.labels else [options.root / FILE_NAME]
    path = next((path for path in paths if locate_file(path).is_readable()), None)
    return path.absolute() if path and _find_header(path) else None


def read_rows(path: Path) -> Rows:
    """Return the cells of the manifest at `path` by column name. Rows without a path are omitted."""
    header_index, delimiter = _find_header(path) or (0, ",")
    text = io.StringIO(locate_file(path).read_text(), newline="")
    for _ in range(header_index):
        text.readline()
    reader, rows = csv.reader(text, delimiter=delimiter, skipinitialspace=True), {}
    header = list(map(_normalize_title, next(reader)))
    for cells in reader:
        line = header_index + reader.line_num
        if any(cells[len(header) :]):
            raise UserError(f"{path}, line {line} has {len(cells)} cells, but the header has {len(header)}.")
        values = (_FORMULA_ESCAPE.sub("", cell.strip()) for cell in cells)
        row = dict.fromkeys(COLUMNS, "") | dict(zip(header, values, strict=False))
        if row["path"]:
            rows[line] = row
    return rows


def get_setting(rows: Rows, column: str, path: Path) -> str | None:
    """Return the one value of `column`, "task" or "root", in the `rows` of the manifest at `path`."""
    if len(values := sorted({row[column] for row in rows.values()} - {""})) > 1:
        raise UserError(f"The column {column} of {path} must have one value, and has {format_truncated_list(values)}.")
    return values[0] if values else None


def read_manifest(source: DatasetDirectory, path: Path, boxes: DatasetManifest | None) -> DatasetManifest:
    """Return the images of `source` as the manifest at `path` has them. A detector's `boxes` keep their annotations."""
    rows = read_rows(path)
    kind = boxes.kind if boxes else source.options.kind or _get_label_kind(rows, path)
    manifest = DatasetManifest(kind, unlisted=f"no row of {path.name} names it", is_final=True)
    manifest.group_source = f"the column group of {path.name}"
    if boxes:
        manifest.classes, manifest.category_ids, manifest.dropped = boxes.classes, boxes.category_ids, boxes.dropped
    annotated = {sample.file: sample for sample in boxes.samples} if boxes else {}
    files, lines = _match_files(source, path, [row["path"] for row in rows.values()]), dict[str, int]()
    for line, row in rows.items():
        file, location = files.get(row["path"]), f"{path}, line {line}"
        if (split := parse_split_name(row["split"])) not in ("train", "val", "test") and row["split"]:
            raise UserError(f"{location}: split must be train, val, test or empty, and is {row['split']!r}.")
        if file and lines.setdefault(file, line) != line:
            raise UserError(f"{location}: {file} is also on line {lines[file]}. Keep one of the rows.")
        if not split:
            manifest.ignored[file or row["path"]] = row["skip_reason"] or f"{path.name} gives it no split"
            if file and not boxes and (row["label"] or not kind.is_exclusive):  # so that the next manifest has it too
                annotations = _parse_labels(row, kind, location)
                manifest.splits[EXCLUDED].append(Sample(file, annotations, group=row["group"] or None))
        elif not file:
            manifest.missing[split][row["path"]] = f"{path.name} lists it, but it is not there"
        elif boxes:
            if row["label"] or file not in annotated:
                raise UserError(f"{location}: a detector's labels and boxes must come from its annotation files.")
            manifest.splits[split].append(annotated[file]._replace(group=row["group"] or None))
        else:
            annotations = _parse_labels(row, kind, location)
            manifest.splits[split].append(Sample(file, annotations, source=path.name, group=row["group"] or None))
    if kind is AnnotationKind.MULTI_LABEL:
        used = (sample for split, samples in manifest.splits.items() if split != EXCLUDED for sample in samples)
        manifest.classes = sorted({annotation.label for sample in used for annotation in sample.annotations})
    return manifest


def _get_label_kind(rows: Rows, path: Path) -> AnnotationKind:
    """Return the kind in the column `task` of a classifier's manifest."""
    name = get_setting(rows, "task", path) or AnnotationKind.SINGLE_LABEL
    if name not in AnnotationKind or AnnotationKind(name).has_boxes:
        raise UserError(f"{path} has task={name}. A classifier needs single_label or multi_label.")
    return AnnotationKind(name)


def _find_header(path: Path) -> tuple[int, str] | None:
    """Return the index of the header line, and the delimiter that a spreadsheet saved it with."""
    start = locate_file(path).read_bytes(HEADER_BYTES)
    for index, line in enumerate(start.decode(json.detect_encoding(start), "replace").splitlines()):
        for delimiter in ",;\t|":
            titles = set(map(_normalize_title, line.split(delimiter)))
            if titles >= REQUIRED_COLUMNS and titles & DISTINCTIVE_COLUMNS:
                return index, delimiter
    return None


def _normalize_title(title: str) -> str:
    return "_".join(title.replace('"', "").lower().split())


def _match_files(source: DatasetDirectory, path: Path, names: list[str]) -> dict[str, str]:
    """Return the image for each of `names` that has one: by its exact path, or else by the end of its path."""
    files = {encode_text(file).decode(): file for file in source.images}
    others = [name for name in names if name not in files]
    listed = {files[name] for name in names if name in files}
    for name, match in zip(others, source.index.match(others, path.name, None) if others else (), strict=True):
        if isinstance(match, str) and match not in listed:
            files[name] = match
    return files


def _parse_labels(row: dict[str, str], kind: AnnotationKind, location: str) -> tuple[Annotation, ...]:
    if kind.is_exclusive:
        if not row["label"]:
            raise UserError(f"{location}: {row['path']} has a split but no label. Add a label, or clear its split.")
        return (Annotation(normalize_class_name(row["label"])),)
    is_uncertain = {
        normalize_class_name(name): column == "uncertain"
        for column in ("uncertain", "label")
        for name in next(csv.reader([normalize_class_name(row[column])], delimiter=";", skipinitialspace=True), [])
    }
    return tuple(Annotation(name, difficult=is_uncertain[name]) for name in sorted(is_uncertain) if name)
