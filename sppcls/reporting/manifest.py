"""Writing manifest.csv, which `sppcls.data.annotations.manifest` reads."""

from pathlib import Path

from sppcls.data.annotations.manifest import COLUMNS, FILE_NAME, join_labels
from sppcls.data.annotations.records import Sample
from sppcls.data.dataset import Dataset
from sppcls.data.options import AnnotationKind
from sppcls.reporting.spreadsheet import open_csv


def write_manifest(data: Dataset, output_directory: Path) -> None:
    """Write a row for each image of `data`: first the splits, in the order in which they are used, then the rest."""
    kind, listed = data.manifest.kind, {sample.file: sample for sample in data.manifest.samples}
    entries = [(sample, name, "") for name, split in data.splits.items() for sample in split.samples]
    entries += [(listed.get(file, Sample(file, ())), "", reason) for file, reason in data.skipped.items()]
    with open_csv(output_directory / FILE_NAME, COLUMNS) as write_row:
        for sample, split_name, reason in entries:
            label, uncertain = _format_labels(sample, kind)
            group = data.grouping.names.get(sample.file, "" if split_name else sample.group or "")
            similar_to = data.similar_to.get(sample.file, "")
            write_row([sample.file, label, split_name, group, reason, uncertain, similar_to, kind, str(data.root)])


def _format_labels(sample: Sample, kind: AnnotationKind) -> tuple[str, str]:
    """Return the cells of the columns `label` and `uncertain`."""
    if kind.has_boxes:
        return "", ""
    certain, uncertain = ([a.label for a in sample.annotations if a.difficult == flag] for flag in (False, True))
    if kind.is_exclusive and len(certain) == 1:
        return certain[0], ""
    return join_labels(certain), join_labels(uncertain)
