"""Tensors computed from images, such as proposals and feature maps, cached in one memory-mapped file.

The key of an entry is the digest of its image's content, so a renamed or copied image is not processed again.
An entry is a JSON header line followed by the tensors' bytes. Its checksum is verified at every read, and a
corrupt entry is computed again.
"""

import json
import logging
import mmap
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils._pytree import tree_map

from sppcls.data.packed import VERSION, PackedFile, explain_cache_errors, lock_cache

log = logging.getLogger(__name__)

RECORD = np.dtype([("key", "<u8"), ("offset", "<i8"), ("length", "<i8"), ("checksum", "<u8")])
_FAULT_BYTES = 2**21  # the most that the kernel maps around a page fault

type Tensors = Tensor | tuple[Tensor, ...]


class TensorCache:
    """A cache under `directory` that threads and processes can share.

    `form`, `short_side` and `source` are what `sppcls cache` shows. The repr of `recipe` holds everything else that
    the tensors depend on.
    """

    def __init__(self, directory: Path, form: str, short_side: int, source: str, recipe: object) -> None:
        self._arguments = (directory, form, short_side, source, recipe)
        identity = xxhash.xxh3_64_hexdigest(repr((VERSION, short_side, source, recipe)).encode())
        description = {"source": source, "short_side": short_side, "form": form}
        self._file = PackedFile(directory / "stores" / f"{identity}-{form}", "tensors.bin", RECORD, description)
        self._cache_dir, self.is_full = directory, False
        self._thread_lock = threading.Lock()  # guards the index and the memory map
        self._clear_index()
        with suppress(OSError):  # only `sppcls cache` reads it
            self._file.repair_description()

    def _clear_index(self) -> None:
        self._entries: dict[int, tuple[int, ...]] = {}  # records by key
        self._last_record: tuple[int, ...] = ()
        self._record_count = self._data_size = 0
        self._memory_map: mmap.mmap | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy opens the cache again, since locks and memory maps cannot be copied."""
        return type(self), self._arguments

    def contains(self, digest: int) -> bool:
        """Return whether there is an entry for `digest`. Opens no file if it is already indexed."""
        if digest not in self._entries:
            self.refresh_index()
        return digest in self._entries

    def get[T: Tensors](
        self, digest: int, compute: Callable[[], T], is_cacheable: Callable[[], bool] = lambda: True
    ) -> T:
        """Return the tensors for `digest`, on the CPU.

        On a miss they come from `compute`, and are stored if `is_cacheable` returns true afterwards.
        """
        if self.contains(digest) and (entry := self._read_entry(digest)):
            return _deserialize_tensors(entry)
        tensors = compute()
        return self.put(digest, tensors) if is_cacheable() else _copy_to_cpu(tensors)

    def put[T: Tensors](self, digest: int, tensors: T) -> T:
        """Store `tensors` for `digest` if the disk has space, and return a copy of them on the CPU."""
        copies = _copy_to_cpu(tensors)
        entry = _serialize_tensors(copies)
        with lock_cache(self._file.directory):
            if self._file.get_free_bytes() < len(entry):
                self._warn_disk_full()
                return copies
            self.refresh_index()
            if self._read_entry(digest) != entry:  # another process may have stored it since the miss
                with self._file.open_writer(self._record_count, self._data_size) as writer:
                    writer.append(np.array((digest, 0, 0, xxhash.xxh3_64_intdigest(entry, digest)), RECORD), entry)
                    writer.commit(fsync=False)
                self.refresh_index()
        return copies

    def refresh_index(self) -> None:
        """Index and map the entries that any process has appended since the last call."""
        with self._thread_lock, explain_cache_errors(self._cache_dir):
            records = self._file.read_records(max(0, self._record_count - 1)).tolist()
            if self._record_count and (not records or records.pop(0) != self._last_record):
                self._clear_index()  # the cache was cleared or truncated
                records = self._file.read_records().tolist()
            if not records:
                return
            self._entries.update((record[0], record) for record in records)  # the latest record of a key counts
            self._record_count, self._last_record = self._record_count + len(records), records[-1]
            self._data_size = records[-1][1] + records[-1][2]
            try:
                with self._file.data_path.open("rb") as file:
                    self._memory_map = mmap.mmap(file.fileno(), self._data_size, access=mmap.ACCESS_READ)
            except (FileNotFoundError, ValueError):  # it was cleared after the index was read
                self._clear_index()

    def _read_entry(self, digest: int) -> bytes | None:
        """Return the indexed entry for `digest`, or None if there is none or it is corrupt."""
        with self._thread_lock:
            record, memory_map = self._entries.get(digest), self._memory_map
        if record is None or memory_map is None:
            return None
        _, offset, length, checksum = record
        if offset + length > memory_map.size():  # reading past the end of a truncated file would raise SIGBUS
            return None
        entry = memory_map[offset : offset + length]
        if hasattr(mmap, "MADV_DONTNEED"):  # the pages stay in the page cache, but not in the resident set
            start = offset - offset % _FAULT_BYTES
            memory_map.madvise(mmap.MADV_DONTNEED, start, offset + length + _FAULT_BYTES - start)
        return entry if xxhash.xxh3_64_intdigest(entry, digest) == checksum else None

    def _warn_disk_full(self) -> None:
        if not self.is_full:
            log.warning(
                f"The disk of cache_dir={self._cache_dir} is nearly full, so further {self._file.description['form']} "
                "are recomputed at each use, which is slow. Set cache_dir to a larger disk, or run "
                "`sppcls cache clear=true`."
            )
        self.is_full = True


def _copy_to_cpu[T: Tensors](tensors: T) -> T:
    """Return copies of `tensors` that each fill their storage, in the same memory format."""
    return tree_map(lambda tensor: tensor.detach().to("cpu", copy=True), tensors)


def _get_byte_view(tensor: Tensor) -> np.ndarray:
    """Return a uint8 view of a CPU `tensor` that fills its storage, in storage order."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


def _serialize_tensors(tensors: Tensors) -> bytes:
    """Strides are kept, since the memory format selects kernels and so affects rounding."""
    parts = tensors if isinstance(tensors, tuple) else (tensors,)
    layouts = [(str(part.dtype).removeprefix("torch."), part.shape, part.stride()) for part in parts]
    return b"".join([json.dumps([isinstance(tensors, tuple), layouts]).encode(), b"\n", *map(_get_byte_view, parts)])


def _deserialize_tensors(entry: bytes) -> Any:
    offset = entry.index(b"\n") + 1
    is_tuple, layouts = json.loads(entry[:offset])
    parts = [
        torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="cpu")
        for dtype, shape, strides in layouts
    ]
    for part in parts:
        _get_byte_view(part)[:] = np.frombuffer(entry, np.uint8, part.nbytes, offset)
        offset += part.nbytes
    return tuple(parts) if is_tuple else parts[0]
