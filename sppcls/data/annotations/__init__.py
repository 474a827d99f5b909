"""One reader for each annotation format: a module whose `read(source)` returns a DatasetManifest, or None."""

from importlib import import_module

from sppcls.data.annotations import columns, unsupported
from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.annotations.groups import assign_groups
from sppcls.data.annotations.label_tables import label_by_directory
from sppcls.data.annotations.records import DatasetManifest
from sppcls.data.annotations.splits import WHOLE, find_split_word
from sppcls.data.annotations.table_splits import apply_table_splits
from sppcls.data.annotations.voc_lists import find_class_lists
from sppcls.data.annotations.words import split_words
from sppcls.errors import UserError

# Tried in this order.
LABEL_FORMATS = ("label_pattern", "voc_lists", "table", "class_directories")
BOX_FORMATS = ("voc", "coco", "yolo")


def read_labels(source: DatasetDirectory) -> DatasetManifest:
    """Return the images of `source` with their labels, splits and groups."""
    if not find_class_lists(source) and is_for_detection(source):
        raise UserError(
            f"{source.options.root} has bounding boxes, and no labels for whole images. Use `sppcls train-detector`, "
            "or set data.labels=false if its directories are classes."
        )
    if source.list_files(".json") and not _has_label_options(source) and not _has_image_labels(source, None):
        unsupported.reject_labelme(source)
    manifest = _read_first(LABEL_FORMATS, source)
    assert manifest, "the directory reader reads a source, or says what is wrong with it"
    manifest.kind = source.options.kind or manifest.kind
    apply_table_splits(source, manifest)
    assign_groups(source, manifest)
    return manifest


def read_boxes(source: DatasetDirectory) -> DatasetManifest:
    """Return the images of `source` with their boxes, splits and groups."""
    if manifest := _read_first(BOX_FORMATS, source):
        if set(manifest.splits) == {WHOLE} and not source.is_annotation_file:
            apply_table_splits(source, manifest)
        assign_groups(source, manifest)
        return manifest
    unsupported.reject_labelme(source)
    for table in source.tables.all:
        unsupported.reject_box_table(table)
    raise UserError(
        f"{source.options.root} has no boxes. Give a directory with PASCAL VOC's XML files, COCO's JSON, "
        "or YOLO's text files with data.yaml or classes.txt."
    )


def is_for_detection(source: DatasetDirectory) -> bool:
    """Return whether `source` has boxes, and neither a label table nor class directories."""
    if _has_label_options(source):
        return False
    try:
        if (boxes := _read_first(BOX_FORMATS, source)) is None:
            return False
    except UserError:  # `read_boxes` reports it, and it is no obstacle to classification
        boxes = None
    return not _has_image_labels(source, boxes)


def _has_label_options(source: DatasetDirectory) -> bool:
    options = source.options
    return options.labels is not None or any((options.label_columns, options.label_pattern, options.kind))


def _has_image_labels(source: DatasetDirectory, boxes: DatasetManifest | None) -> bool:
    """Return whether a table or class directories label the images of `source`.

    Beside `boxes`, directories are classes only inside a split, or if they are named after the classes of the boxes.
    """
    if any(
        columns.list_likely_labels(table, source.options) and not unsupported.find_box_columns(table)
        for table in source.tables.all
    ):
        return True
    if not (by_directory := label_by_directory(source)) or boxes is None:
        return bool(by_directory)
    box_classes = {a.label for sample in boxes.samples for a in sample.annotations}
    box_names = {_normalize_words(name) for name in box_classes}
    directories = {(sample.base, sample.annotations[0].label) for sample in by_directory.values()}
    return any(
        _normalize_words(name) in box_names or (base.count("/") == 1 and find_split_word(base) == "train")
        for base, name in directories
    )


def _normalize_words(name: str) -> str:
    """Return the words of `name`, so that the directory n0208-Shih_Tzu equals the class "shih tzu"."""
    return " ".join(word for word in split_words(name) if len(word) > 1) or name.casefold()


def _read_first(formats: tuple[str, ...], source: DatasetDirectory) -> DatasetManifest | None:
    return next(filter(None, (import_module(f"{__name__}.{name}").read(source) for name in formats)), None)
