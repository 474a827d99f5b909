"""The on-disk format of all caches under `cache_dir/stores`.

A cache is a directory of two append-only files: the entries end to end, and index.bin with one fixed-size record
for each. A record is written after its entry, so a writer may be killed at any moment and the next one continues
after the last valid record. A writer holds the cache's lock. Readers need none. about.json is only a description.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from filelock import FileLock

from sppcls.errors import UserError

VERSION = 3  # part of every cache's name: increase it when a record type or the decoder's output changes
DISK_RESERVE = 5 * 2**30  # bytes that caches leave free, for checkpoints and everything else
_CACHE_NAME = re.compile(r"[0-9a-f]{16}-(\w+)")  # identity-form


class PackedWriter:
    """Appends entries to `data_file`, starting at `data_size`, and their records to `index_file`."""

    def __init__(self, data_file: BinaryIO, index_file: BinaryIO, data_size: int) -> None:
        self._data_file, self._index_file, self._data_size = data_file, index_file, data_size
        self._pending_records = bytearray()

    def append(self, record: np.ndarray, data: bytes) -> None:
        """Write `data`, and set the offset and length of its `record`. Readers see it after `commit`."""
        record["offset"], record["length"] = self._data_size, len(data)
        self._data_size += self._data_file.write(data)
        self._pending_records += record.tobytes()

    def commit(self, fsync: bool = True) -> None:
        """Publish the appended entries. Without `fsync`, a power loss can leave a record whose entry is corrupt."""
        self._data_file.flush()
        if fsync:
            os.fsync(self._data_file.fileno())
        self._index_file.write(self._pending_records)
        self._index_file.flush()
        self._pending_records.clear()


@dataclass(frozen=True)
class PackedFile:
    """The cache in `directory`. `record_type` has the fields key, offset and length, and any others."""

    directory: Path
    data_name: str
    record_type: np.dtype
    description: dict[str, Any]  # source, short_side and form, for `sppcls cache`

    @property
    def data_path(self) -> Path:
        return self.directory / self.data_name

    def read_records(self, start: int = 0) -> np.ndarray:
        """Return the records from index `start` on, up to the first that is invalid or whose entry is truncated."""
        record_size = self.record_type.itemsize
        try:
            with (self.directory / "index.bin").open("rb") as index_file:
                index_file.seek(start * record_size)
                content = index_file.read()
            data_size = self.data_path.stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            return np.empty(0, self.record_type)
        records = np.frombuffer(content, self.record_type, len(content) // record_size)
        offsets, ends = records["offset"], records["offset"] + records["length"]
        is_valid = offsets == np.concatenate([offsets[:1] if start else [0], ends])[: len(records)]
        is_valid &= (offsets <= ends) & (ends <= data_size)
        is_valid &= (records["key"] != 0) | (records["length"] != 0)  # a crash can extend a file with zeros
        return records[: np.logical_and.accumulate(is_valid).sum()]

    @contextmanager
    def open_writer(self, record_count: int, data_size: int) -> Iterator[PackedWriter]:
        """Append after the `record_count` valid records, whose entries fill `data_size` bytes. Needs the lock."""
        self.directory.mkdir(exist_ok=True)
        self.repair_description()
        with self.data_path.open("ab") as data_file, (self.directory / "index.bin").open("ab") as index_file:
            for file, size in ((index_file, record_count * self.record_type.itemsize), (data_file, data_size)):
                if file.tell() > size:  # a killed writer's tail, to which no valid record refers
                    file.truncate(size)
            yield PackedWriter(data_file, index_file, data_size)

    def repair_description(self) -> None:
        """Write about.json if the cache exists and that file is missing or corrupt."""
        if self.directory.is_dir() and _read_description(self.directory) is None:
            (self.directory / "about.json").write_text(json.dumps(self.description, indent=1), encoding="utf-8")

    def get_free_bytes(self) -> int:
        """Return how many bytes the cache may still grow by."""
        return max(0, shutil.disk_usage(self.directory.parent).free - DISK_RESERVE)


@contextmanager
def explain_cache_errors(cache_dir: Path) -> Iterator[None]:
    """Convert an OSError into a UserError that names `cache_dir` and the remedy."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot use cache_dir={cache_dir}: {error.strerror or error} ({error.filename or cache_dir}). Set "
            "cache_dir or SPPCLS_CACHE_DIR to a writable directory with free space, or fix this one's permissions."
        ) from error


@contextmanager
def lock_cache(directory: Path) -> Iterator[None]:
    """Hold the write lock of the cache in `directory`, which all forms of the same identity share."""
    with explain_cache_errors(directory.parents[1]):
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_name(f"{directory.name.partition('-')[0]}.lock"), poll_interval=0.005):
            yield


class CacheSummary(NamedTuple):
    directory: Path
    form: str
    byte_count: int
    description: dict[str, Any] | None  # None if about.json is missing or corrupt


def list_caches(cache_dir: Path) -> Iterator[CacheSummary]:
    """Yield every cache in `cache_dir`, including damaged ones and those of earlier releases."""
    for directory in sorted(cache_dir.glob("stores/*/")):
        if match := _CACHE_NAME.fullmatch(directory.name):
            with suppress(FileNotFoundError):  # another process is removing it
                byte_count = sum(file.stat().st_size for file in directory.iterdir())
                yield CacheSummary(directory, match[1], byte_count, _read_description(directory))


def remove_cache(directory: Path) -> None:
    """Delete the cache in `directory`, under its lock."""
    with lock_cache(directory), suppress(FileNotFoundError):
        shutil.rmtree(directory)


def _read_description(directory: Path) -> dict[str, Any] | None:
    try:
        description = json.loads((directory / "about.json").read_bytes())
        return {"source": str(description["source"]), "short_side": int(description["short_side"])}
    except (OSError, ValueError, KeyError, TypeError):
        return None
