"""A directory tree as an image source."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from sppcls.data.decoding.image_types import list_image_keys

_SYSTEM_FILES = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db"})


@dataclass(frozen=True)
class DirectorySource:
    """The files under `root`. Paths are joined as strings, since constructing a Path is slower than `os.stat`."""

    root: Path

    def list_keys(self) -> Iterator[str]:
        """Yield the files lazily, by name. Symbolic links are followed, unless they lead to an ancestor.

        Broken links and unreadable directories are keys too, so that decoding reports them.
        """
        return _walk(os.fspath(self.root), "", self.root.resolve(), set())

    def open(self, key: str) -> BinaryIO:
        try:
            return open(os.path.join(self.root, key), "rb")  # noqa: PTH118, PTH123
        except PermissionError as error:
            if (self.root / key).is_dir():  # it may hold images, so `is_image` must tell it from an unreadable file
                raise IsADirectoryError(error.errno, error.strerror, error.filename) from error
            raise

    def get_fingerprint(self, key: str) -> str:
        """The change time detects a copy that preserves the size and the modification time."""
        stat = os.stat(os.path.join(self.root, key))  # noqa: PTH116, PTH118
        return f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def open_directory(root: Path) -> DirectorySource | None:
    """Return the source at `root` if that is a directory."""
    return DirectorySource(root) if root.is_dir() else None


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the visible children of `directory` that are directories, without links to it or to an ancestor."""
    paths = filter(Path.is_dir, map(Path, _list_visible_entries(directory)))
    return [path for path in paths if not directory.resolve().is_relative_to(path.resolve())]


def list_image_files(directory: Path) -> Iterator[Path]:
    """Yield the images at any depth under `directory`, by name."""
    return (directory / key for key in list_image_keys(DirectorySource(directory)))


def _walk(directory: str, prefix: str, resolved: Path, ancestors: set[Path]) -> Iterator[str]:
    """Yield the keys under `directory`, whose key is `prefix` and whose real path is `resolved`."""
    try:
        entries = _list_visible_entries(directory)
    except PermissionError:
        yield prefix.rstrip("/")
        return
    if prefix and not entries:
        yield prefix
    ancestors = ancestors | {resolved, *resolved.parents}
    for entry in entries:
        target = Path(entry) if entry.is_symlink() else entry  # unlike an entry, a Path tolerates a cycle of links
        if target.is_dir():
            child = Path(entry).resolve() if entry.is_symlink() else resolved / entry.name
            if child not in ancestors:
                yield from _walk(entry.path, f"{prefix}{entry.name}/", child, ancestors)
        elif target.is_file() or not Path(entry).exists():  # a pipe or a device would block its reader
            yield prefix + entry.name


def _list_visible_entries(directory: Path | str) -> list[os.DirEntry[str]]:
    """Return the entries of `directory` by name, without hidden ones and `_SYSTEM_FILES`."""
    with os.scandir(directory) as entries:
        visible = [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _SYSTEM_FILES]
    return sorted(visible, key=lambda entry: entry.name)
