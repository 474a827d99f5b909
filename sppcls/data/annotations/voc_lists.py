"""PASCAL VOC's classification task: ImageSets/Main/CLASS_SPLIT.txt gives each image 1, −1 or 0 ("difficult")."""

from collections import defaultdict
from pathlib import PurePosixPath

from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.annotations.matching import get_parent
from sppcls.data.annotations.records import Annotation, DatasetManifest, Sample
from sppcls.data.annotations.splits import parse_split_name
from sppcls.data.annotations.voc import list_split_files
from sppcls.data.options import AnnotationKind
from sppcls.errors import UserError


def find_class_lists(source: DatasetDirectory) -> dict[str, dict[str, str]]:
    """Return the list file of each class in each split of `source`."""
    lists: dict[str, dict[str, str]] = defaultdict(dict)
    for file in list_split_files(source):
        label, _, word = PurePosixPath(file).stem.rpartition("_")
        if label and (split := parse_split_name(word)):
            lists[split][label] = file
    return lists


def read(source: DatasetDirectory) -> DatasetManifest | None:
    """Return the labels in the class lists of `source`, or None if it has none."""
    if not (lists := find_class_lists(source)):
        return None
    if source.options.kind is AnnotationKind.SINGLE_LABEL:
        raise UserError(f"The lists in {source.root}/ImageSets/Main are multi-label. Unset data.task=single_label.")
    classes = sorted({label for files in lists.values() for label in files})
    manifest = DatasetManifest(AnnotationKind.MULTI_LABEL, classes=classes)
    manifest.unlisted = "no list in ImageSets/Main names it"
    for split, files in lists.items():
        columns = {label: _read_list(source, files[label]) if label in files else {} for label in classes}
        names = sorted({name for column in columns.values() for name in column})
        for name, image in zip(names, source.index.match([f"JPEGImages/{n}" for n in names], "", split), strict=True):
            if not isinstance(image, str):
                manifest.missing[split][name] = f"the lists name it, but {image.reason}"
                continue
            signs = {label: column.get(name, 0) for label, column in columns.items()}
            annotations = tuple(Annotation(label, difficult=sign == 0) for label, sign in signs.items() if sign >= 0)
            manifest.splits[split].append(Sample(image, annotations, f"{get_parent(image)}/"))
    return manifest


def _read_list(source: DatasetDirectory, file: str) -> dict[str, int]:
    signs = {}
    for line_number, line in enumerate(source.read_lines(file), start=1):
        match line.rsplit(maxsplit=1):
            case [name, "1" | "+1" | "0" | "-1" as sign]:
                signs[name] = int(sign)
            case []:
                pass
            case _:
                location = f"{source.root / file}, line {line_number}"
                raise UserError(f"{location}: expected an image's name and 1, 0 or -1; got {line!r}.")
    return signs
