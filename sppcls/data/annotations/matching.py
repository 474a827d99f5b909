"""Finding the images that an annotation file names.

Tools write names relative to any directory of any machine, with another suffix or with none.
So a name is matched to the key with which it shares the most trailing components.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from sppcls.data.annotations.splits import find_split_word
from sppcls.data.decoding.image_types import SUFFIXES
from sppcls.errors import format_truncated_list


class Unmatched(NamedTuple):
    reason: str  # completes "… lists it, but"


ABSENT = Unmatched("it is not there")
_UPLOAD_PREFIX = re.compile("[0-9a-f]{8}-")  # Label Studio adds it to the name of each uploaded file


class _SuffixNode:
    """The `files` that share their last `depth` path components: a node of a lazily built suffix trie."""

    __slots__ = ("_children", "depth", "files")

    def __init__(self, files: list[str], depth: int) -> None:
        self.files, self.depth = files, depth
        self._children: dict[str, _SuffixNode] | None = None

    def get_child(self, directory: str) -> "_SuffixNode | None":
        if self._children is None:
            groups = defaultdict(list)
            for file in self.files:
                if len(parts := _split_path(file)) > self.depth:
                    groups[parts[-self.depth - 1]].append(file)
            self._children = {name: _SuffixNode(files, self.depth + 1) for name, files in groups.items()}
        return self._children.get(directory)


class ImageIndex:
    """Looks up the keys `images` by partial names."""

    def __init__(self, images: Sequence[str]) -> None:
        self._images = images
        self._indices: dict[Callable[[str], str], dict[str, list[str]]] = {}
        self._suffix_trees: dict[int, _SuffixNode] = {}

    def has_name(self, name: str) -> bool:
        """Return whether any image has the last component of `name`, ignoring its suffix and letter case."""
        return bool(self._find_by_name(_split_path(name)[-1]))

    def match(self, names: Sequence[str], annotation_file: str, split: str | None) -> list[str | Unmatched]:
        """Return the image for each of `names`, which `annotation_file` lists for `split`. The time is linear."""
        candidates = {name: self._find_candidates(_split_path(name)) for name in dict.fromkeys(names)}
        usual_depth = _get_most_common(Counter(depth for files, depth, _ in candidates.values() if files), 1)
        # Paths may differ in depth. A shallow one is complete if it starts where the others do.
        complete = ((name, depth) for name, (files, depth, _) in candidates.items() if files and depth >= usual_depth)
        roots = {_get_root(name, depth) for name, depth in complete if usual_depth > 1}
        directory_counts = Counter(get_parent(files[0]) for files, *_ in candidates.values() if len(files) == 1)

        @cache
        def rank_directory(directory: str) -> tuple[bool, bool, int]:
            is_in_split = split is not None and find_split_word(directory) == split
            return is_in_split, directory == get_parent(annotation_file), directory_counts[directory]

        def choose_file(files: list[str]) -> str | Unmatched:
            best = max((rank_directory(get_parent(file)) for file in files), default=None)
            tied = [file for file in files if rank_directory(get_parent(file)) == best]
            return tied[0] if len(tied) == 1 else Unmatched(f"it could be any of {format_truncated_list(tied)}")

        # A missing file is not replaced by one of the same name from another video's directory or another split.
        matches: dict[str, str | Unmatched] = {}
        chosen: dict[int, str | Unmatched] = {}  # many names may share one long list of candidates
        for name, (files, depth, parts) in candidates.items():
            if not files or (depth < min(usual_depth, parts) and _get_root(name, depth) not in roots):
                matches[name] = ABSENT
            elif len(files) == 1:
                matches[name] = files[0]
            else:
                matches[name] = chosen.get(id(files)) or chosen.setdefault(id(files), choose_file(files))
        used = {name: file for name, file in matches.items() if split and isinstance(file, str)}
        if any(find_split_word(directory) == split for directory in set(map(get_parent, used.values()))):
            for name, file in used.items():
                if find_split_word("/".join(file.split("/")[: -candidates[name][1]])) not in (None, split):
                    matches[name] = ABSENT
        _unmatch_shared(matches)
        return [matches[name] for name in names]

    def _find_candidates(self, parts: list[str]) -> tuple[list[str], int, int]:
        """Return the files that share the most trailing `parts`, how many they share, and `len(parts)`."""
        files = self._find_by_name(parts[-1])
        if len(files) == 1 and len(parts) > 1:
            shared = [a == b for a, b in zip(reversed(parts[:-1]), reversed(_split_path(files[0])[:-1]), strict=False)]
            return files, 1 + [*shared, False].index(False), len(parts)
        if len(files) <= 1:
            return files, 1, len(parts)
        node = self._suffix_trees.setdefault(id(files), _SuffixNode(files, 1))
        while node.depth < len(parts) and (get_child := node.get_child(parts[-node.depth - 1])):
            node = get_child
        return node.files, node.depth, len(parts)

    def _find_by_name(self, name: str) -> list[str]:
        for key in (str, strip_image_suffix, _get_folded_stem):
            if key not in self._indices:
                self._indices[key] = defaultdict(list)
                for file in self._images:
                    self._indices[key][key(_split_path(file)[-1])].append(file)
            if files := self._indices[key].get(key(name)):
                return files
        return self._find_by_name(name[prefix.end() :]) if (prefix := _UPLOAD_PREFIX.match(name)) else []


def get_parent(file: str) -> str:
    """Return the directory of the key `file`, without a trailing slash."""
    return file.rpartition("/")[0]


def strip_image_suffix(name: str) -> str:
    """Return `name` without an image suffix. Any other dot is part of an id."""
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in SUFFIXES else name


def get_base_stem(path: str) -> str:
    """Return the last component of `path`, without an image's suffix."""
    return strip_image_suffix(path.replace("\\", "/").rpartition("/")[2])


def _get_folded_stem(name: str) -> str:
    return strip_image_suffix(name).casefold()


def _split_path(path: str) -> list[str]:
    return unicodedata.normalize("NFC", path).replace("\\", "/").split("/")


def _get_root(name: str, depth: int) -> tuple[str, ...]:
    """Return the components of `name` before the last `depth`, which matched a file."""
    return tuple(_split_path(name)[:-depth])


def _get_most_common(counts: Counter[int], default: int) -> int:
    return max(counts, key=lambda value: (counts[value], value), default=default)


def _unmatch_shared(matches: dict[str, str | Unmatched]) -> None:
    """Unmatch names from different directories that `matches` maps to one file: they are different images."""
    first: dict[str | Unmatched, str] = {}
    for name, file in list(matches.items()):
        if isinstance(file, str) and (other := first.setdefault(file, name)) != name:
            directories = {tuple(part for part in _split_path(path)[-2:-1] if part != ".") for path in (name, other)}
            if len(directories - {()}) > 1:
                matches[name] = matches[other] = Unmatched(f"{file} could be either {other} or {name}")
