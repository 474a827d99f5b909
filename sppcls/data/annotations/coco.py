"""COCO JSON, in any of the layouts that labeling tools export."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, TypedDict

from pydantic import BaseModel, ConfigDict, ValidationError

from sppcls.data.annotations.records import Annotation, DatasetManifest, Sample, get_enclosing_box, normalize_class_name
from sppcls.data.annotations.splits import WHOLE, find_split_word
from sppcls.data.options import AnnotationKind
from sppcls.data.sources.base import SourceFile
from sppcls.errors import UserError

if TYPE_CHECKING:
    from sppcls.data.annotations.dataset_directory import DatasetDirectory

Id = int | str  # compared as text, since some tools mix 7 and "7"


class _Image(BaseModel):
    id: Id
    file_name: str
    height: Any = None
    width: Any = None


class _Category(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: Id
    name: str


class _Attributes(TypedDict, total=False):
    rotation: float


class _Annotation(TypedDict, total=False):
    """A plain dict, since there may be a million."""

    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float] | tuple[()] | None
    iscrowd: bool | None
    ignore: bool | None
    attributes: _Attributes | list[Any] | None  # CVAT's are a dict
    segmentation: Any


class _File(BaseModel):
    images: list[_Image]
    categories: list[_Category] = []
    annotations: list[_Annotation] = []


def read(source: DatasetDirectory) -> DatasetManifest | None:
    """Return the boxes in the COCO files of `source`, or None if it has none."""
    by_split: dict[str, list[str]] = defaultdict(list)
    for file in source.list_entry_files(".json", depth=1):
        if source.is_annotation_file or is_coco_file(source.get_file(file)):
            by_split[find_split_word(file) or WHOLE].append(file)
    if not by_split:
        return None
    manifest = DatasetManifest(AnnotationKind.BOXES, unlisted="no COCO file lists it")
    if len(by_split) > 1:
        manifest.ignored |= dict.fromkeys(by_split.pop(WHOLE, []), "it names no split, unlike the other COCO files")
    counts: Counter[tuple[str, Id]] = Counter()
    for split, files in by_split.items():
        selected = [file for file in files if PurePosixPath(file).name.startswith("instances")] or files
        manifest.ignored |= {file: f"the boxes are taken from {selected[0]}" for file in files if file not in selected}
        for file in selected:
            _read_file(source, file, WHOLE if source.is_annotation_file else split, manifest, counts)
    # Roboflow's parent category comes first, and may have a class's name. It has no annotations.
    manifest.category_ids = dict(sorted(counts, key=counts.__getitem__))
    return manifest


def is_coco_file(file: SourceFile) -> bool:
    """Return whether the JSON in `file` has COCO's keys, without parsing it."""
    content = file.read_bytes().replace(b"\0", b"")  # which leaves the ASCII of UTF-16
    return b'"images"' in content and b'"file_name"' in content


def _read_file(
    source: DatasetDirectory, file: str, split: str, manifest: DatasetManifest, counts: Counter[tuple[str, Id]]
) -> None:
    """Add its samples to `manifest`, and its annotations of each category's name and id to `counts`."""
    content = _parse(source.get_file(file))
    categories = {
        str(category.id): (normalize_class_name(category.name), category.id) for category in content.categories
    }
    objects: dict[str, list[Annotation]] = {str(image.id): [] for image in content.images}
    if len(objects) < len(content.images) or len(categories) < len(content.categories):
        raise UserError(f"{source.root / file} gives one id to several images or categories, so it is ambiguous.")
    counts.update(dict.fromkeys(categories.values(), 0))
    for position, entry in enumerate(content.annotations, start=1):
        image_id, category = str(entry.get("image_id")), str(entry.get("category_id"))
        if image_id in objects and category in categories and entry.get("bbox"):
            objects[image_id].append(_parse_annotation(entry, categories[category][0]))
            counts[categories[category]] += 1
        else:
            reason = f"image_id {image_id}" if image_id not in objects else f"category_id {category}"
            reason = f"its {reason} is not listed" if entry.get("bbox") else "it has no bbox"
            manifest.dropped.append((file, f"annotation number {position}: {reason}"))
    matches = source.index.match([image.file_name for image in content.images], file, find_split_word(file))
    for image, match in zip(content.images, matches, strict=True):
        if isinstance(match, str):
            has_size = all(isinstance(side, int | float) for side in (image.height, image.width))
            size = (image.height, image.width) if has_size else None
            manifest.splits[split].append(Sample(match, tuple(objects[str(image.id)]), "", file, size, image.id))
        else:
            manifest.missing[split] |= source.describe_missing(image.file_name, file, match)


def _parse_annotation(entry: Any, label: str) -> Annotation:
    x, y, width, height = entry["bbox"]
    attributes = entry.get("attributes")
    from_cvat = isinstance(attributes, dict)
    # CVAT sets iscrowd on each object that was drawn with a brush, because COCO allows masks only for crowds.
    crowd = bool(entry.get("iscrowd")) and not (from_cvat and isinstance(entry.get("segmentation"), dict))
    box = get_enclosing_box((x, y, x + width, y + height), attributes.get("rotation", 0) if from_cvat else 0)
    return Annotation(label, box, bool(entry.get("ignore")), crowd)


def _parse(file: SourceFile) -> _File:
    try:
        return _File.model_validate(json.loads(file.read_bytes()))
    except ValidationError as error:
        first_error = error.errors()[0]
        location = "/".join(map(str, first_error["loc"][:3])) or "its top level"
        raise UserError(f"{file} is not valid COCO JSON, at {location}: {first_error['msg']}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON in UTF-8: {error}.") from error
