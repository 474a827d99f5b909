"""Builds a `Dataset`: reads the manifest of a source in any format, then decodes, deduplicates and splits it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sppcls.data import annotations
from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.annotations.groups import Grouping, find_groups
from sppcls.data.annotations.manifest import find_manifest, get_setting, read_manifest, read_rows
from sppcls.data.annotations.records import UNLABELED_REASON, DatasetManifest, Sample
from sppcls.data.dataset import Dataset
from sppcls.data.decoding import pixel_range
from sppcls.data.decoding.pixel_range import PixelRange
from sppcls.data.image_cache_builder import ImageCacheBuilder
from sppcls.data.options import AnnotationKind, DataOptions
from sppcls.data.partition import Partition, hold_out_validation
from sppcls.data.quality import checks
from sppcls.data.quality.box_check import BoxChecker
from sppcls.data.sources.base import ImageSource
from sppcls.data.split import Split
from sppcls.data.split_selection import DatasetPurpose, SplitMapping, can_skip_validation, select_splits
from sppcls.errors import UserError, format_truncated_list

SamplesByRole = dict[str, list[Sample]]


class PinnedTraining(NamedTuple):
    """The training images of a resumed run that began under other rules for splitting and screening."""

    digests: np.ndarray  # of the files
    is_exact: bool  # False if `digests` also has those of the model that the run started from


def build_dataset(
    options: DataOptions,
    cache: ImageCacheBuilder,
    purpose: DatasetPurpose,
    *,
    boxes: bool = False,
    classes: Sequence[str] | None = None,
    mapping: PixelRange | None = None,
    pinned: PinnedTraining | None = None,
) -> Dataset:
    """Return the data set that `options` describe, with its images decoded into `cache`.

    Every image of the source ends up in a split or in `skipped`. `purpose` selects the splits, and `boxes` the box
    readers. `classes` and `mapping` are those of a trained model, and are otherwise derived from the training images.
    `pinned` restricts the training split to the images of a resumed run.
    """
    source, manifest = _read_annotations(options, boxes, cache.directory)
    roles = select_splits(manifest, options, purpose)
    samples = _collect_samples(manifest, roles, options, purpose)
    classes = list(classes or checks.get_training_classes(manifest, samples["train"], options.root))
    for role, role_samples in samples.items() if not boxes else ():
        checks.check_known(role, role_samples, classes, options.root)
    selected = [sample for role_samples in samples.values() for sample in role_samples]
    grouping = Grouping({}) if purpose == "score" else find_groups(selected, manifest, options)

    splits = _decode_splits(source, samples, cache, mapping)
    category_ids = [manifest.category_ids.get(name, number) for number, name in enumerate(classes, start=1)]
    data = Dataset(source.root, manifest, manifest.kind.value, classes, category_ids, splits, grouping)
    missing = {
        role: {x: reason for name in roles[role] for x, reason in manifest.missing.get(name, {}).items()}
        for role in samples
    }
    unreadable = data.scored.image_cache.skipped
    exclusions = checks.Exclusions(options, manifest, samples, missing, dict(unreadable))
    exclusions.check()  # the later steps need readable images
    for files in (*missing.values(), unreadable):
        data.skipped |= files
    if boxes:
        _check_boxes(data, source.image_source)

    partition = Partition(data, options, cache.directory, exclusions)
    partition.resolve_label_conflicts(keep_conflicts=purpose == "audit")
    if purpose in ("train", "fit"):
        partition.exclude_leaks()
    exclusions.check()
    partition.apply_exclusions()
    if purpose in ("train", "fit"):
        needs_val = "test" not in splits or not can_skip_validation(manifest, options, purpose)
        hold_out_validation(data, options, needs_val, pinned.digests if pinned and pinned.is_exact else None)
    if pinned:
        new_indices = np.flatnonzero(~np.isin(data.train.digests, pinned.digests)).tolist()
        data.exclude("train", dict.fromkeys(new_indices, "the resumed run began without it (a new run uses it)"))
    _record_unused_images(data, source, purpose)
    return data


def is_for_detection(options: DataOptions) -> bool:
    """Return whether the annotations that `options` select are boxes."""
    if path := find_manifest(options):
        return get_setting(read_rows(path), "task", path) == AnnotationKind.BOXES
    return annotations.is_for_detection(DatasetDirectory(options))


def _read_annotations(options: DataOptions, boxes: bool, cache_dir: Path) -> tuple[DatasetDirectory, DatasetManifest]:
    """Return the files of `options.root` and their manifest, from manifest.csv or else from a format's reader."""
    if path := find_manifest(options):
        source = DatasetDirectory(replace(options, labels=None, group=False), cache_dir)
        return source, read_manifest(source, path, annotations.read_boxes(source) if boxes else None)
    source = DatasetDirectory(options, cache_dir)
    return source, annotations.read_boxes(source) if boxes else annotations.read_labels(source)


def _collect_samples(
    manifest: DatasetManifest, roles: SplitMapping, options: DataOptions, purpose: DatasetPurpose
) -> SamplesByRole:
    """Return the samples of each of `roles`, without an unlabeled test split or skipped empty images."""
    samples = {role: [s for name in names for s in manifest.splits.get(name, [])] for role, names in roles.items()}
    if purpose != "score" and "test" in samples and not any(sample.annotations for sample in samples["test"]):
        unlabeled = (sample.file for sample in samples.pop("test"))
        manifest.ignored |= dict.fromkeys(unlabeled, UNLABELED_REASON)
    for role, role_samples in samples.items():
        if purpose in ("pool", "audit"):  # the source's splits may overlap
            samples[role] = list({sample.file: sample for sample in role_samples}.values())
        checks.check_distinct(samples[role], options.root)
        if manifest.kind.has_boxes and options.empty_images == "skip":
            manifest.ignored |= {sample.file: "it has no boxes" for sample in role_samples if not sample.annotations}
            samples[role] = [sample for sample in role_samples if sample.annotations]
        elif manifest.kind.has_boxes and options.empty_images == "auto" and options.screen and purpose != "score":
            checks.check_labeling_complete(role_samples, options.root)
    return samples


def _decode_splits(
    source: DatasetDirectory, samples: SamplesByRole, cache: ImageCacheBuilder, mapping: PixelRange | None
) -> dict[str, Split]:
    """Return the readable `samples` of each role, as splits of one image cache."""
    files = list(dict.fromkeys(sample.file for role_samples in samples.values() for sample in role_samples))
    bands = source.options.bands
    if mapping and not mapping.matches_bands(bands):
        raise UserError(f"data.bands={list(bands or ())} differs from the checkpoint's bands. Remove data.bands.")
    image_cache = cache.open(source.image_source, files, mapping, source.images, bands)
    rows = {file: row for row, file in enumerate(image_cache.files)}
    if mapping is None:
        levels, train = image_cache.records["levels"], [rows[s.file] for s in samples["train"] if s.file in rows]
        mapping = pixel_range.choose_pixel_range(levels[train], source.options.bit_depth, bands)
        if pixel_range.is_mapped(levels).any():
            return _decode_splits(source, samples, cache, mapping)
        image_cache = replace(image_cache, pixel_range=mapping)
    readable = {role: [sample for sample in part if sample.file in rows] for role, part in samples.items()}
    return {role: Split.from_rows(image_cache, [rows[s.file] for s in part], part) for role, part in readable.items()}


def _check_boxes(data: Dataset, source: ImageSource) -> None:
    """Replace the samples of `data` by ones whose boxes are clipped to their upright images."""
    checker = BoxChecker(source, set(data.classes), data.manifest.dropped, data.adjusted)
    for role, split in data.splits.items():
        shapes = [(height, width) for height, width in split.original_shapes.tolist()]
        data.splits[role] = replace(split, samples=checker.check_samples(split.samples, shapes))
        if not checks.has_objects(data.splits[role].samples):
            class_names = f" of the classes {format_truncated_list(data.classes)}" if data.classes else ""
            raise UserError(f"The {role} split of {data.root} has no usable boxes{class_names}.")


def _record_unused_images(data: Dataset, source: DatasetDirectory, purpose: DatasetPurpose) -> None:
    """Add each image of `source` that is in no split to `data.skipped`. Scoring one split does not list the others."""
    manifest, used = data.manifest, {sample.file for split in data.splits.values() for sample in split.samples}
    listed_splits = {sample.file: name for name, samples in manifest.splits.items() for sample in samples}
    data.skipped = {file: reason for file, reason in (manifest.ignored | data.skipped).items() if file not in used}
    for file in [file for file in source.images if file not in used and file not in data.skipped]:
        if file in listed_splits and purpose != "score":
            data.skipped[file] = f"it is in the {listed_splits[file]} split, which this job does not use"
        elif file not in listed_splits and not source.is_annotation_file:
            data.skipped[file] = manifest.unlisted
