"""YOLO's boxes: one text file for each image, with the classes in data.yaml or classes.txt. Polygons become boxes."""

import math
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.annotations.matching import get_parent
from sppcls.data.annotations.records import Annotation, DatasetManifest, Sample, normalize_class_name
from sppcls.data.annotations.splits import WHOLE, find_split_word, parse_split_name
from sppcls.data.annotations.yolo_config import YAML_SUFFIXES, count_keypoint_values, load_config
from sppcls.data.options import AnnotationKind
from sppcls.errors import UserError, format_truncated_list

MAX_COORDINATE = 1.5  # of an image's side: beyond it, the numbers are pixels


def read(source: DatasetDirectory) -> DatasetManifest | None:
    """Return the boxes in the YOLO label files of `source`, or None if it has none."""
    text_files = set(source.list_files(".txt"))
    label_files = {image: file for image in source.images for file in _list_label_paths(image) if file in text_files}
    if not label_files or not (description := _load_description(source, text_files)):
        return None
    file, config = description
    names = config["names"]
    indexed_names = names.items() if isinstance(names, dict) else enumerate(names)
    classes = {str(index): normalize_class_name(str(name)) for index, name in indexed_names}
    manifest = DatasetManifest(AnnotationKind.BOXES, unlisted=f"it is in no split of {file}")
    keypoint_size = count_keypoint_values(config, source.root / file)
    labeled_directories = {get_parent(image) for image in label_files}
    for split, images in _assign_splits(source, config, file, manifest).items():
        for image in images:
            if label_file := label_files.get(image):
                annotations = tuple(_read_boxes(source, label_file, classes, keypoint_size))
                manifest.splits[split].append(Sample(image, annotations, source=label_file, relative=True))
            elif get_parent(image) in labeled_directories:  # by YOLO's convention, it shows no object
                manifest.splits[split].append(Sample(image, ()))
            else:
                manifest.ignored[image] = "no image of its directory has a label file"
    return manifest


def _list_label_paths(image: str) -> list[str]:
    """Return the possible label files of `image`: beside it or, preferably, with "images" changed to "labels"."""
    beside = str(PurePosixPath(image).with_suffix(".txt"))
    above, separator, below = f"/{beside}".rpartition("/images/")
    return [beside, f"{above}/labels/{below}"[1:]] if separator else [beside]


def _load_description(source: DatasetDirectory, text_files: set[str]) -> tuple[str, dict[str, Any]] | None:
    """Return the file that names the classes, and its content in the form of data.yaml."""
    files = source.list_entry_files(*YAML_SUFFIXES, depth=0)
    configs = {file: config for file in files if (config := load_config(source.get_file(file)))}
    if len(configs) > 1:
        raise UserError(f"Any of {format_truncated_list(configs)} could describe {source.root}. Give one as data.root.")
    if configs or source.is_annotation_file:
        return next(iter(configs.items()), None)
    lists = [file for file in sorted(text_files) if PurePosixPath(file).name.lower() == "classes.txt"]
    lists += source.list_files(".names")
    if not lists:
        return None
    if len({tuple(filter(None, source.read_lines(file))) for file in lists}) > 1:
        raise UserError(f"{format_truncated_list(lists)} name different classes. Keep one of them.")
    splits = {file[:-4]: file for file in source.list_files(".txt", depth=0)}
    return lists[0], splits | {"names": list(filter(None, source.read_lines(lists[0])))}


def _assign_splits(
    source: DatasetDirectory, config: dict[str, Any], file: str, manifest: DatasetManifest
) -> dict[str, list[str]]:
    """Return the images of each split of `config`. Unlisted images are assigned by their directory's name."""
    splits: dict[str, list[str]] = {}
    for key, entries in config.items():
        if (split := parse_split_name(key)) and entries not in ("", "null", "~"):
            for entry in entries if isinstance(entries, list) else [entries]:
                splits.setdefault(split, []).extend(_list_entry_images(source, entry, file, split, manifest))
    named, listed = set(splits), {image for images in splits.values() for image in images}
    for image in source.images:
        split = find_split_word(get_parent(image)) or (None if named else WHOLE)
        if split and split not in named and image not in listed:
            splits.setdefault(split, []).append(image)
    return splits


def _list_entry_images(
    source: DatasetDirectory, entry: str, file: str, split: str, manifest: DatasetManifest
) -> Iterator[str]:
    """Yield the images of `entry`, a directory or a list. Its longest suffix that exists in `source` is used."""
    parts = [part for part in entry.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    suffixes = ["/".join(parts[start:]) for start in range(max(1, len(parts)))]
    keys = source.images + source.other_keys
    directories = {suffix for suffix in suffixes if any(key.startswith(f"{suffix}/") for key in keys)} | {""}
    path = next((suffix for suffix in suffixes if suffix in directories or source.get_file(suffix).is_readable()), None)
    if path is None or (find_split_word(entry) and not find_split_word(path)):
        if split == "train":
            raise UserError(f"{source.root / file} puts the training images at {entry}, which is not there.")
        manifest.ignored[entry] = f"{file} names it, but it is not there"
    elif path in directories:
        yield from (image for image in source.images if not path or image.startswith(f"{path}/"))
    else:
        names = list(dict.fromkeys(filter(None, source.read_lines(path))))
        for name, match in zip(names, source.index.match(names, path, split), strict=True):
            if isinstance(match, str):
                yield match
            else:
                manifest.missing[split] |= source.describe_missing(name, path, match)


def _read_boxes(
    source: DatasetDirectory, file: str, classes: dict[str, str], keypoint_size: int
) -> Iterator[Annotation]:
    """Yield the boxes of `file`, in fractions of the image's sides. A repeated row counts once."""
    seen = set()
    for line_number, line in enumerate(source.read_lines(file), start=1):
        try:
            if (numbers := tuple(map(float, line.split()))) and numbers not in seen:
                seen.add(numbers)
                yield _parse_row(numbers, classes, keypoint_size)
        except ValueError as error:
            raise UserError(f"{source.root / file}, line {line_number}: {error}. Fix or remove it.") from error


def _parse_row(numbers: tuple[float, ...], classes: dict[str, str], keypoint_size: int) -> Annotation:
    """Return the box of `numbers`: a class, then a polygon, or a center and size and `keypoint_size` values."""
    label, *values = numbers
    if f"{label:g}" not in classes:
        raise ValueError(f"class {label:g} is not among the {len(classes)} that are named, from 0 on")
    if keypoint_size and len(values) - keypoint_size not in (4, 5):
        raise ValueError(f"kpt_shape requires {5 + keypoint_size} values, and there are {len(numbers)}")
    has_visibility_flags = len(values) % 3 == 1 and 2 in values[6::3] and set(values[6::3]) <= {0, 1, 2}
    if has_visibility_flags and not keypoint_size:
        raise ValueError("it has keypoints with visibility flags, so data.yaml needs kpt_shape")
    if keypoint_size or len(values) in (4, 5):  # a fifth is a confidence
        x, y, width, height = values = values[:4]
        box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    elif len(values) >= 6 and len(values) % 2 == 0:
        box = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    else:
        raise ValueError("expected a class and then a center and a size, or the corners of a polygon")
    if not all(math.isfinite(value) and abs(value) <= MAX_COORDINATE for value in values):
        raise ValueError("coordinates must be fractions of the image's sides, and not pixels")
    return Annotation(classes[f"{label:g}"], box)
