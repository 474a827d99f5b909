"""One directory for each class, in the root or in one directory for each split."""

import re
import unicodedata

from sppcls.data.annotations import columns, tool_output
from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.annotations.label_pattern import format_pattern_argument, suggest_file_name_pattern
from sppcls.data.annotations.layout import Directory, find_split_directories
from sppcls.data.annotations.masks import MASK_REASON, drop_masks_within_classes, select_named_masks
from sppcls.data.annotations.matching import get_parent
from sppcls.data.annotations.records import UNLABELED_REASON, Annotation, DatasetManifest, Sample
from sppcls.data.annotations.splits import WHOLE, parse_split_name
from sppcls.errors import UserError, format_truncated_list

_UNLABELED_NAME = re.compile("_?(un-?(label+ed|annotated|sorted)|to[ _-]?label)([ _-]?(images|data))?", re.I)
_STRUCTURAL_NAME = re.compile("(jpeg)?images|imgs|annotations|ground[ _-]?truth|segmentations|trimaps", re.I)


def read(source: DatasetDirectory) -> DatasetManifest:
    """Return the images of `source`, labeled by their class directories."""
    if source.is_annotation_file:
        raise UserError(f"data.root={source.options.root} is a file. Give the directory that holds your images.")
    masks = select_named_masks(source.masks)
    manifest = DatasetManifest(ignored=dict.fromkeys(masks, MASK_REASON))
    manifest.unlisted = "it is in no split's directory; see data.splits"
    splits = find_split_directories(source, Directory("", [file for file in source.images if file not in masks]))
    prefix = _build_prefix_pattern([directory.path for directory in splits.values()])
    classes: set[str] = set()
    for split, directory in splits.items():
        if classes and not _has_class_directories(directory, classes):
            if samples := _label_from_tables(source, directory, classes):
                manifest.splits[split] = samples
            if samples or split == "test":
                unlabeled = set(directory.files) - {sample.file for sample in samples}
                manifest.ignored |= dict.fromkeys(sorted(unlabeled), UNLABELED_REASON)
                continue
        classes |= _read_classes(source, directory, split, prefix, manifest)
    drop_masks_within_classes(manifest, source.masks)
    return manifest


def _build_prefix_pattern(paths: list[str]) -> str:
    """Return a regular expression for the start of any of `paths`."""
    escaped = [re.sub(r"[^\w/ -]", ".", path) for path in paths]
    return f"^{escaped[0]}" if len(paths) == 1 else f"^(?:{'|'.join(escaped)})"


def _has_class_directories(directory: Directory, classes: set[str]) -> bool:
    """Return whether `directory` is sorted into classes. A lone child that is not in `classes` only wraps images."""
    return directory.is_nested and (len(directory.children) > 1 or _normalize_name(*directory.children) in classes)


def _label_from_tables(source: DatasetDirectory, directory: Directory, classes: set[str]) -> list[Sample]:
    """Return the images of `directory` that a table labels with `classes`. The cell 7 means the class 00007 too."""
    names = {name.lstrip("0") or "0": name for name in classes if name.isdecimal()} | {name: name for name in classes}
    files = set(directory.files)
    for table in (table for table in source.tables.all if not files.isdisjoint(table.files)):
        likely = columns.list_likely_labels(table, source.options)
        for column in likely:
            cells = {file: _normalize_name(cell) for file, cell in table.get_values(column).items() if file in files}
            if any(cells.values()) and set(cells.values()) - {""} <= names.keys():
                labeled = sorted((names[cell], file) for file, cell in cells.items() if cell)
                return [Sample(file, (Annotation(name),), directory.path, table.file) for name, file in labeled]
        named = [c for c in columns.select_categorical(table, likely) if columns.is_label_title(table.get_title(c))]
        if named and source.options.labels is not False:
            raise table.build_error(
                f"The labels of {directory.path} are not the class directories "
                f"{format_truncated_list(sorted(classes))}",
                "Use the directories' names as labels, or set data.labels=false to leave those images unscored",
            )
    return []


def _read_classes(
    source: DatasetDirectory, directory: Directory, split: str, prefix: str, manifest: DatasetManifest
) -> set[str]:
    """Add the classes in `directory` to `split` of `manifest`, and return their names.

    `prefix` is a regular expression for the directories of all splits, for use in remedies.
    """
    path = source.root / directory.path
    if not directory.files:
        raise UserError(f"{path} holds no images. It needs one directory of images per class.")
    suggestion = suggest_file_name_pattern(directory.files) if len(directory.children) <= 1 else ""
    if not directory.children or (suggestion and _STRUCTURAL_NAME.fullmatch(min(directory.children))):
        raise UserError(
            f"{path} holds images but no class directories.{suggestion} Otherwise sort them into one directory per "
            "class, set data.root one level up, or give a table as data.labels. Boxes need `sppcls train-detector`."
        )
    _reject_nested_splits(source, directory)
    children = dict(directory.children)
    if source.options.screen:
        for name, reason in _find_non_classes(source, directory, prefix).items():
            manifest.ignored |= dict.fromkeys(children.pop(name).files, f"{reason}; data.screen=false keeps it")
        _reject_structural_classes(source, directory.path, children, prefix)
    for name, child in children.items():
        annotations = (Annotation(_normalize_name(name)),)
        manifest.splits[split] += [Sample(file, annotations, directory.path) for file in child.files]
    manifest.missing[split] |= dict.fromkeys(directory.direct_files, "it is not in a class directory")
    if split in ("train", WHOLE):
        # A directory of annotation files or lists holds no images, and is no class.
        keys = (key.removeprefix(directory.path) for key in source.other_keys if key.startswith(directory.path))
        empty = [
            name
            for name in Directory("", list(keys)).children.keys() - children.keys()
            if not _UNLABELED_NAME.fullmatch(name)
            if not any(key.startswith(f"{directory.path}{name}/") for key in source.annotation_files + source.images)
        ]
        manifest.classes = sorted(set(map(_normalize_name, [*children, *empty])))
    return set(map(_normalize_name, children))


def _reject_nested_splits(source: DatasetDirectory, directory: Directory) -> None:
    """Raise UserError if a child of `directory` holds splits of its own."""
    if not (parents := {name: child for name, child in directory.children.items() if child.holds_splits}):
        return
    child = next(iter(parents.values()))
    path = source.root / child.path
    training = next(split for key, split in child.children.items() if parse_split_name(key) == "train")
    if not training.is_nested:
        argument = format_pattern_argument(_build_prefix_pattern([directory.path]) + "([^/]+)/")
        remedy = f"If {format_truncated_list(parents)} are the classes, and each has its own splits, set {argument}."
    elif training.only_child:
        remedy = (
            f"Its training images have only the class {training.only_child}, as in anomaly detection, and a "
            f"classifier needs two. Move examples of the other classes into {source.root / training.path}, and set "
            f"data.root={path}."
        )
    else:
        remedy = f"Set data.root={path}."
    others = f" So do {format_truncated_list(list(parents)[1:])}." if len(parents) > 1 else ""
    raise UserError(f"{path} holds splits, so it may be a data set and not a class.{others} {remedy}")


def _find_non_classes(source: DatasetDirectory, directory: Directory, prefix: str) -> dict[str, str]:
    """Return the children of `directory` that hold unlabeled images or a tool's output, each with the reason."""
    reasons = {}
    for name, child in directory.children.items():
        if _UNLABELED_NAME.fullmatch(name):
            reasons[name] = f"{child.path} holds unlabeled images"
        elif name not in child.children and tool_output.repeats_classes(child, directory.children):
            if not tool_output.is_derived(source, child, directory.children):
                raise _build_class_error(
                    source, child, f"repeats the classes {format_truncated_list(child.children)} beside it", prefix
                )
            reasons[name] = f"{child.path} holds copies of the classes beside it, as a tool's output does"
    return reasons


def _reject_structural_classes(
    source: DatasetDirectory, path: str, children: dict[str, Directory], prefix: str
) -> None:
    """Raise UserError if `children`, the directories in `path`, could be part of the layout instead of classes."""
    masks = select_named_masks(source.masks)
    for name, child in children.items() if len(children) > 1 else ():
        if _STRUCTURAL_NAME.fullmatch(name):
            raise _build_class_error(source, child, "is named like a part of a data set", prefix)
        child_masks = [mask for mask, photograph in masks.items() if mask.startswith(child.path)]
        if len(child_masks) > len(child.files) and not any(masks[mask].startswith(child.path) for mask in child_masks):
            raise _build_class_error(source, child, f"holds masks, and other images such as {child.files[0]}", prefix)
    is_index = all(
        len(name) == 1
        and not child.direct_files
        and all(sub.casefold().startswith(name.casefold()) and sub[1:2].isalpha() for sub in child.children)
        for name, child in children.items()
    )
    if is_index and len(children) > 1:
        below = sorted({get_parent(file)[len(child.path) :] for child in children.values() for file in child.files})
        raise UserError(
            f"The directory level of the classes in {source.root / path} is ambiguous: "
            f"{format_truncated_list(children)} could be an "
            f"alphabetical index. Set {format_pattern_argument(prefix + '[^/]+/(.+)/')} for the classes "
            f"{format_truncated_list(below)}, or {format_pattern_argument(prefix + '([^/]+)/')} for the letters."
        )


def _build_class_error(source: DatasetDirectory, directory: Directory, problem: str, prefix: str) -> UserError:
    """Return the error for a `directory` that may or may not be a class because of `problem`."""
    name = _build_prefix_pattern([directory.path.rstrip("/").rpartition("/")[2]])[1:]
    return UserError(
        f"{source.root / directory.path} {problem}, so it may not be a class. "
        f"Set {format_pattern_argument(f'{prefix}(?!{name}/)([^/]+)/')} to exclude it, "
        f"or {format_pattern_argument(f'{prefix}([^/]+)/')} if it is a class."
    )


def _normalize_name(name: str) -> str:
    """Return `name` with composed accents, which macOS and Linux store differently."""
    return unicodedata.normalize("NFC", name)
