"""The files of an image source, listed and indexed once for all readers."""

import os
from functools import cached_property
from pathlib import Path

from sppcls.data.annotations.discovery import Tables
from sppcls.data.annotations.masks import Masks, find_masks
from sppcls.data.annotations.matching import ImageIndex, Unmatched, get_parent
from sppcls.data.annotations.yolo_config import find_redirect
from sppcls.data.decoding.image_types import ANNOTATION_SUFFIXES, is_image
from sppcls.data.options import DataOptions
from sppcls.data.sources import locate_file, open_source
from sppcls.data.sources.base import SourceFile
from sppcls.data.sources.directory import DirectorySource
from sppcls.errors import UserError


class DatasetDirectory:
    """`options.root` is an image source, or one annotation file in a directory. File names are keys.

    `root` is the root of `image_source`. `cache_dir` keeps the results of mask detection.
    """

    def __init__(self, options: DataOptions, cache_dir: Path | None = None) -> None:
        root, source = options.root, open_source(options.root)
        if source is None and not root.exists():
            raise UserError(f"data.root={root} does not exist.")
        self.options, self._cache_dir, self.is_annotation_file = options, cache_dir, source is None
        self._entry_file = None  # the annotation file that data.root names, or a data.yaml that redirects
        if redirect := find_redirect(root):
            self._entry_file, source = redirect[0].as_posix(), DirectorySource(redirect[1])
        elif source is None:
            source = DirectorySource(root.parents[1] if root.parent.name.lower() == "annotations" else root.parent)
            self._entry_file = root.relative_to(source.root).as_posix()
        self.image_source, self.root = source, source.root
        self.images: list[str] = []
        self.other_keys: list[str] = []
        for key in source.list_keys():
            (self.images if is_image(source, key) else self.other_keys).append(key)

    @cached_property
    def index(self) -> ImageIndex:
        return ImageIndex(self.images)

    @cached_property
    def masks(self) -> Masks:
        return find_masks(self.image_source, self.images, self._cache_dir) if self.options.screen else {}

    @cached_property
    def photograph_index(self) -> ImageIndex:
        """The index of the images that are not in `masks`."""
        return ImageIndex([file for file in self.images if file not in self.masks])

    @cached_property
    def tables(self) -> Tables:
        return Tables(self)

    @cached_property
    def annotation_files(self) -> list[str]:
        """The tables that name images, and the text, XML and JSON files that are named after one."""
        files = self.list_files(*ANNOTATION_SUFFIXES)
        sidecars = [file for file in files if self.index.has_name(file.rpartition(".")[0])]
        return [table.file for table in self.tables.all] + sidecars

    def list_files(self, *suffixes: str, depth: int | None = None) -> list[str]:
        """Return the files other than images that have one of `suffixes`, at most `depth` directories down."""
        files = [file for file in self.other_keys if file.lower().endswith(suffixes)]
        return [file for file in files if depth is None or file.count("/") <= depth]

    def list_entry_files(self, *suffixes: str, depth: int) -> list[str]:
        """Return `list_files(*suffixes, depth=depth)`, or only the file that data.root names, if any."""
        if self._entry_file is None:
            return self.list_files(*suffixes, depth=depth)
        return [self._entry_file] if self._entry_file.lower().endswith(suffixes) else []

    def describe_missing(self, name: str, annotation_file: str, match: Unmatched) -> dict[str, str]:
        """Return the key and the reason under which to report the image `name` that `annotation_file` lists."""
        name = name.replace("\\", "/")
        key = name if "/" in name else f"{get_parent(annotation_file)}/{name}".lstrip("/")
        return {key: f"{annotation_file} lists it, but {match.reason}"}

    def get_file(self, file: str) -> SourceFile:
        """Return the handle of `file`: a key, or the absolute path of an annotation file outside the source."""
        return locate_file(Path(file)) if os.path.isabs(file) else SourceFile(self.image_source, file)  # noqa: PTH117

    def read_lines(self, file: str) -> list[str]:
        """Return the stripped lines of the text `file`."""
        return [line.strip() for line in self.get_file(file).read_text().splitlines()]
