"""The registry of image sources. A new kind of source is one module, and one entry in `SOURCE_OPENERS`."""

import functools
from collections.abc import Callable
from pathlib import Path

from sppcls.data.sources.base import ImageSource, SourceFile
from sppcls.data.sources.directory import DirectorySource, open_directory

# Each returns the source at a path, or None for a path of another kind. The first source is used, so one that is a
# special directory precedes `open_directory`. They are called for every input of a prediction, and must reject quickly.
SOURCE_OPENERS: list[Callable[[Path], ImageSource | None]] = [open_directory]


def open_source(root: Path) -> ImageSource | None:
    """Return the source at `root`, or None if there is none, as for an image or an annotation file."""
    return next((source for opener in SOURCE_OPENERS if (source := opener(root)) is not None), None)


def locate_file(path: Path) -> SourceFile:
    """Return the file that `path` names: a local one, or `root / key` of a source that is a file. It need not exist."""
    container = None if path.parent.is_dir() else next(filter(Path.is_file, path.parents), None)
    if container and (source := _open_container(container, container.stat().st_ctime_ns)) is not None:
        return SourceFile(source, path.relative_to(container).as_posix())
    return SourceFile(DirectorySource(path.parent), path.name)


@functools.lru_cache(maxsize=4)
def _open_container(root: Path, change_time: int) -> ImageSource | None:
    """Reuse the source at `root` while `change_time` is the same, since opening one may read its whole index."""
    return open_source(root)
