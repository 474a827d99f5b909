"""Builds and updates the image caches under `cache_dir`, in the format of `packed`.

An interrupted build continues where it stopped. One process builds at a time, and the others wait for its lock.
"""

import logging
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import xxhash
from tqdm import tqdm

from sppcls.data.decoding.decoder import MismatchedBands, UnreadableImage, decode
from sppcls.data.decoding.pixel_range import PixelRange, is_mapped
from sppcls.data.decoding.resize import MAX_AREA
from sppcls.data.image_cache import RECORD, ImageCache, StorageFormat, encode_pixels
from sppcls.data.packed import VERSION, PackedFile, lock_cache
from sppcls.data.quality.perceptual_hash import compute_perceptual_hash
from sppcls.data.sources.base import ImageSource, SourceFile
from sppcls.data.sources.directory import DirectorySource
from sppcls.errors import UserError
from sppcls.runtime import resources
from sppcls.runtime.prefetch import prefetch_map

log = logging.getLogger(__name__)

MAX_MEMORY_FRACTION = 0.6  # raw pixels beyond this fraction of memory would be read from disk in every epoch
COMMIT_SECONDS = 5.0
READ_ATTEMPTS = 3  # for a file that changes while it is decoded
DISK_CHECK_INTERVAL = 2**24  # bytes
_DESCRIPTIONS = {"raw": "raw pixels", "jpeg": "compressed", "files": "decoded on the fly"}


class _DiskFull(Exception):
    pass


@dataclass(frozen=True)
class ImageCacheBuilder:
    """Creates caches in `directory`. "auto" selects the first storage format that fits memory and disk."""

    directory: Path
    short_side: int
    form: StorageFormat | Literal["auto"] = "auto"

    def open(
        self,
        source: ImageSource | Path,
        files: list[str],
        pixel_range: PixelRange | None,
        other_files: Sequence[str] = (),
        bands: Sequence[int] | None = None,
    ) -> ImageCache:
        """Return the up-to-date cache of `files` in `source`, which may be a directory's path.

        Entries of `other_files` count as in use. Without `pixel_range`, pixels under any mapping of `bands` are
        accepted, because the caller needs the records to choose one. Raises MismatchedBands for a file without the
        selected bands.
        """
        mapping = pixel_range or PixelRange(bands=bands)
        source = DirectorySource(source) if isinstance(source, Path) else source
        root = str(source.root.resolve())
        name = f"{VERSION}:{self.short_side}:{mapping.bands}:{mapping.truncate_bands}:{root}"
        identity = xxhash.xxh3_64_hexdigest(os.fsencode(name))
        keys = _hash_fingerprints(source, files)
        for form in get_args(StorageFormat) if self.form == "auto" else [self.form]:
            description = {"source": root, "short_side": self.short_side, "form": form}
            packed = PackedFile(self.directory / "stores" / f"{identity}-{form}", "pixels.bin", RECORD, description)
            updater = _CacheUpdater(packed, source, self.short_side, form, mapping, pixel_range is None)
            with lock_cache(packed.directory), suppress(_DiskFull):
                image_cache = updater.update(files, keys, other_files, within_memory=self.form == "auto")
                count = np.count_nonzero(image_cache.records["band_count"] > 3)
                if count and pixel_range is None and bands is None:
                    log.info(f"{count:,} images declare RGB and have further bands. To use those, set data.bands.")
                return image_cache
        raise UserError(
            f"{self.directory} has no space for the image cache (data.store={self.form}). "
            "Use data.store=auto, set cache_dir to a larger disk, or run `sppcls cache clear=true`."
        )


def _hash_fingerprints(source: ImageSource, files: Sequence[str]) -> np.ndarray:
    return np.fromiter((SourceFile(source, file).hash_fingerprint() for file in files), np.uint64, len(files))


@dataclass(frozen=True)
class _CacheUpdater:
    packed: PackedFile
    source: ImageSource
    short_side: int
    form: StorageFormat
    pixel_range: PixelRange
    accepts_any_mapping: bool

    @cached_property
    def _mapping_hash(self) -> int:
        return xxhash.xxh3_64_intdigest(repr(self.pixel_range).encode())

    def update(self, files: list[str], keys: np.ndarray, other_files: Sequence[str], within_memory: bool) -> ImageCache:
        self.packed.repair_description()
        records = self.packed.read_records()
        rows = self._find_rows(keys, records)
        if _is_mostly_unused(records, rows) and _is_mostly_unused(
            records, self._find_rows(_hash_fingerprints(self.source, other_files), records)
        ):
            shutil.rmtree(self.packed.directory)  # it belongs to files that have changed or gone
            records, rows = records[:0], np.full(len(files), -1)
        missing = [files[i] for i in np.flatnonzero(rows < 0)]
        skipped: dict[str, str] = {}
        if missing:
            if not self._has_space(missing, len(files), within_memory):
                raise _DiskFull
            keys[rows < 0], skipped = self._append(missing, records)  # a file may have changed since the listing
            records = self.packed.read_records()
            rows = self._find_rows(keys, records)
        size = int(records["length"].sum())
        # Copy-on-write, since torch wants a writable array. Nothing writes to it.
        mode: Literal["c", "r"] = "c" if self.form == "raw" else "r"
        blob = np.memmap(self.packed.data_path, np.uint8, mode, shape=size) if size else np.empty(0, np.uint8)
        readable = [file for file, row in zip(files, rows, strict=True) if row >= 0]
        if missing:
            log.info(
                f"{self.source.root}: {len(readable):,} images, {_DESCRIPTIONS[self.form]}, {size / 1e6:,.0f} MB stored"
            )
        return ImageCache(
            self.source, readable, records[rows[rows >= 0]], np.asarray(blob),
            self.form, self.short_side, self.pixel_range, skipped,
        )  # fmt: skip

    def _find_rows(self, keys: np.ndarray, records: np.ndarray) -> np.ndarray:
        """Return the row of each of `keys` in `records`, or −1."""
        has_mapping = (records["mapping"] == self._mapping_hash) | self.accepts_any_mapping
        usable = np.flatnonzero(has_mapping | ~is_mapped(records["levels"]))
        if len(usable) == 0:
            return np.full(len(keys), -1)
        usable = usable[records["key"][usable].argsort()]
        rows = usable[records["key"][usable].searchsorted(keys).clip(max=len(usable) - 1)]
        return np.where(records["key"][rows] == keys, rows, -1)

    def _has_space(self, missing: list[str], image_count: int, within_memory: bool) -> bool:
        def has_space_for(bytes_per_image: float) -> bool:
            in_memory = bytes_per_image * image_count <= MAX_MEMORY_FRACTION * resources.get_memory_limit()
            needs_memory = within_memory and self.form == "raw"
            return bytes_per_image * len(missing) <= self.packed.get_free_bytes() and (in_memory or not needs_memory)

        if self.form == "files" or has_space_for(3 * MAX_AREA * self.short_side**2):
            return True
        sample = prefetch_map(self._encode, missing[:: max(1, len(missing) // 100)])
        sizes = [len(result[1]) for result in sample if not isinstance(result, str)]
        return has_space_for(sum(sizes) / max(1, len(sizes)))

    def _encode(self, file: str) -> tuple[np.ndarray, bytes] | str:
        """Return the record and the stored bytes of `file`, or the reason why it is skipped."""
        read = partial(decode, short_side=self.short_side, pixel_range=self.pixel_range)
        for _ in range(READ_ATTEMPTS):
            try:
                image, identity = SourceFile(self.source, file).read_with_identity(read)
            except MismatchedBands:
                raise
            except UnreadableImage as error:
                return error.reason
            if identity:
                perceptual_hash = compute_perceptual_hash(image.pixels)
                shapes = (image.pixels.shape[:2], image.original)
                fields = (*shapes, image.band_count, image.levels, self._mapping_hash, perceptual_hash)
                return np.array((*identity, 0, 0, *fields), RECORD), encode_pixels(image.pixels, self.form)
        return "the file kept changing while it was read"

    def _encode_all(self, missing: list[str]) -> Iterator[tuple[np.ndarray, bytes] | str]:
        """Encode `missing` on threads, in chunks: submitting a small file costs a tenth of decoding it."""
        size = min(16, 1 + len(missing) // 1000)
        chunks = (missing[start : start + size] for start in range(0, len(missing), size))
        for results in prefetch_map(lambda chunk: list(map(self._encode, chunk)), chunks):
            yield from results

    def _append(self, files: list[str], records: np.ndarray) -> tuple[np.ndarray, dict[str, str]]:
        """Append `files` after `records`. Return the key under which each was read, and the skipped ones' reasons."""
        keys, skipped, free_bytes, commit_time = np.zeros(len(files), np.uint64), {}, 0, time.monotonic()
        results = tqdm(self._encode_all(files), "Decoding", len(files), leave=False, disable=None)
        with self.packed.open_writer(len(records), int(records["length"].sum())) as writer:
            for index, result in enumerate(results):
                if isinstance(result, str):
                    skipped[files[index]] = result
                    continue
                record, data = result
                if free_bytes < len(data):
                    free_bytes = min(self.packed.get_free_bytes(), len(data) + DISK_CHECK_INTERVAL)
                    if free_bytes < len(data):
                        break
                free_bytes -= len(data)
                keys[index] = record["key"]
                writer.append(record, data)
                if time.monotonic() - commit_time > COMMIT_SECONDS:
                    writer.commit()
                    commit_time = time.monotonic()
            else:
                writer.commit()
                return keys, skipped
        shutil.rmtree(self.packed.directory)  # the next storage format needs the space
        raise _DiskFull


def _is_mostly_unused(records: np.ndarray, rows: np.ndarray) -> bool:
    return bool(records["length"].sum() > 2 * records["length"][rows[rows >= 0]].sum())
