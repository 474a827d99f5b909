"""The directory tree of a data set: its wrappers, and the directory of each split."""

import re
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property

from sppcls.data.annotations import words
from sppcls.data.annotations.columns import find_split_column
from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.annotations.splits import WHOLE, find_split_word, parse_split_name
from sppcls.errors import UserError, format_truncated_list

_WRAPPER_WORDS = words.IMAGE_WORDS | {"data", "dataset", "archive"}
_STORAGE_WORDS = words.IMAGE_WORDS | words.ENTITY_WORDS | {"batch", "chunk", "shard"}


class Directory:
    """A directory with images at any depth. `path` is relative, and ends in a slash unless it is the root."""

    def __init__(self, path: str, files: list[str]) -> None:
        self.path, self.files = path, files

    @cached_property
    def direct_files(self) -> list[str]:
        """The images that are in no subdirectory."""
        return [file for file in self.files if "/" not in file[len(self.path) :]]

    @cached_property
    def children(self) -> dict[str, "Directory"]:
        files_by_name: dict[str, list[str]] = defaultdict(list)
        for file in self.files:
            name, slash, _ = file[len(self.path) :].partition("/")
            if slash:
                files_by_name[name].append(file)
        return {name: Directory(f"{self.path}{name}/", files) for name, files in files_by_name.items()}

    @property
    def is_nested(self) -> bool:
        """Whether most of its images are in subdirectories."""
        return 2 * len(self.direct_files) < len(self.files)

    @property
    def only_child(self) -> str | None:
        return next(iter(self.children)) if len(self.children) == 1 and not self.direct_files else None

    @property
    def holds_splits(self) -> bool:
        splits = set(map(parse_split_name, self.children)) - {None}
        return "train" in splits and len(splits) > 1


def are_storage_directories(names: Collection[str]) -> bool:
    """Return whether `names` differ only in a number and name containers, as images_001 or patient17 do."""
    stems = {re.sub(r"\d+", "", name) for name in names}
    return len(stems) == 1 and bool(_STORAGE_WORDS.intersection(words.split_words(min(stems))))


def find_split_directories(source: DatasetDirectory, root: Directory) -> dict[str, Directory]:
    """Return the directory under `root` that holds each split's classes, the training split's first."""
    wrappers = [root]
    while name := wrappers[-1].only_child:
        wrappers.append(wrappers[-1].children[name])
    splits = _find_named_splits(source, wrappers)
    if splits is None:
        parents = (d for d in reversed(wrappers) if {"train", "trainval"} & set(map(find_split_word, d.children)))
        splits = _infer_splits(source, next(parents, None) or _unwrap_root(source, wrappers))
    if not splits:
        return {WHOLE: _unwrap_root(source, wrappers)}
    return _unwrap_splits({split: splits[split] for split in ("train", "trainval", "val", "test") if split in splits})


def _find_named_splits(source: DatasetDirectory, wrappers: list[Directory]) -> dict[str, Directory] | None:
    """Return the directories that data.splits names in one of `wrappers`, or None if it is unset or names cells."""
    if (requested := source.options.splits) is None:
        return None
    for directory in wrappers:
        children = directory.children
        splits: dict[str, Directory] = {split: children[name] for split, name in requested.items() if name in children}
        # Class directories may be called 0 and 1, as the cells of a partition table are.
        is_complete = len(splits) == len(requested)
        if is_complete and (all(d.is_nested for d in splits.values()) or not _has_split_column(source)):
            return splits
    if _has_split_column(source):
        return None
    absent = [name for name in requested.values() if name not in wrappers[-1].children]
    raise UserError(
        f"data.splits names {format_truncated_list(absent)}, but {source.root} has "
        f"{format_truncated_list(wrappers[-1].children)}."
    )


def _has_split_column(source: DatasetDirectory) -> bool:
    return any(find_split_column(table, source.options) is not None for table in source.tables.all)


def _unwrap_root(source: DatasetDirectory, wrappers: list[Directory]) -> Directory:
    """Return the innermost of `wrappers`, unless it could be one class with subdirectories."""
    innermost = wrappers[-1]
    name_words = words.split_words(innermost.path.rstrip("/").rpartition("/")[2])
    if innermost.is_nested and (source.tables.all or (name_words and _WRAPPER_WORDS.issuperset(name_words))):
        return innermost
    return wrappers[-2] if len(wrappers) > 1 and innermost.is_nested else wrappers[0]


def _infer_splits(source: DatasetDirectory, root: Directory) -> dict[str, Directory]:
    """Return the children of `root` that are splits by their names, and by holding class directories."""
    names: dict[str, list[str]] = defaultdict(list)
    for name in root.children:
        names[find_split_word(name) or ""].append(name)
    others = names.pop("", [])
    nested = {name for name, child in root.children.items() if child.is_nested}
    plain_count = sum(any(map(_is_split_name, split_names)) for split_names in names.values())
    training = nested & {*names.get("train", []), *names.get("trainval", [])}
    # Otherwise "train" is a class, beside "bus", and so is "test_tube".
    if not (training or plain_count > 1 or (not others and nested)):
        shapes = {frozenset(root.children[name].children) for name in nested}
        is_uniform = len(nested) == len(root.children) > 1 and len(shapes) == 1 and len(*shapes) > 1
        if is_uniform and not any(child.holds_splits for child in root.children.values()):
            raise _build_error(
                source, root, f"each hold {format_truncated_list(sorted(*shapes))}, so they could be splits or classes"
            )
        return {}
    splits = {}
    for split, split_names in names.items():
        likely = list(filter(parse_split_name, split_names)) or [n for n in split_names if n in nested] or split_names
        if len(likely) > 1:
            raise _build_error(
                source, root, f"are there, and any of {format_truncated_list(likely)} could be the {split} split"
            )
        splits[split] = root.children[likely[0]]
    if len(splits) == 1 and others:
        raise _build_error(source, root, f"are there, and {min(training)} could be a split, or a class")
    return splits


def _is_split_name(name: str) -> bool:
    """Return whether `name` is a split's name and at most a generic noun: train_images, but not freight_train."""
    specific_words = (word for word in words.split_words(name) if word not in _WRAPPER_WORDS | {"set"})
    return bool(parse_split_name("".join(specific_words)))


def _build_error(source: DatasetDirectory, root: Directory, problem: str) -> UserError:
    first, *_, last = sorted(root.children, key=lambda name: find_split_word(name) != "train")
    return UserError(
        f"In {source.root / root.path}, the directories {format_truncated_list(root.children)} {problem}. Name the "
        f"splits, as in 'data.splits={{train:{first},val:{last}}}', or set 'data.splits={{}}' if they are classes."
    )


def _unwrap_splits(splits: dict[str, Directory]) -> dict[str, Directory]:
    """Return `splits` without directories that only wrap the classes: seg_train/seg_train/CLASS, train/images/CLASS."""
    classes: set[str] = set()
    unwrapped = {}
    for split, directory in splits.items():
        while (name := directory.only_child) and name not in classes and directory.children[name].is_nested:
            directory = directory.children[name]
        unwrapped[split], classes = directory, classes or set(directory.children)
    return unwrapped
