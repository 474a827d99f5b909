"""Hashes of a model's training images, by which they and their duplicates are excluded from scoring."""

import json
import math
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sppcls.data.quality.leaks import ImageRecord, LeakDetector, describe_images
from sppcls.data.quality.near_duplicates import find_near_duplicates
from sppcls.data.quality.perceptual_hash import SIGNATURE_BYTES
from sppcls.data.split import Split
from sppcls.errors import UserError
from sppcls.runtime.atomic import open_atomic

MAX_SIGNATURES = 200_000  # 50 MB. Further images are identified only by their file digests
FILE_NAME = "training_images.npz"


@dataclass(frozen=True)
class TrainingSetFingerprint:
    """A checkpoint holds only `digests`. A perceptual hash reveals a thumbnail, so the rest is saved in `FILE_NAME`."""

    digests: np.ndarray  # (N,) uint64, of the files
    signatures: np.ndarray  # (n, SIGNATURE_BYTES) uint8
    records: Sequence[ImageRecord]  # n of them

    @classmethod
    def from_parts(cls, *parts: "Split | TrainingSetFingerprint") -> "TrainingSetFingerprint":
        """Return the union of `parts`, with at most `MAX_SIGNATURES` perceptual hashes."""
        digests = np.concatenate([np.empty(0, np.uint64), *(part.digests for part in parts)])
        by_signature: dict[bytes, ImageRecord] = {}
        for part in parts:
            part = part.subsample_evenly(MAX_SIGNATURES) if isinstance(part, Split) else part
            records = describe_images(part) if isinstance(part, Split) else part.records
            by_signature |= zip(map(bytes, part.signatures), records, strict=True)
        signatures = np.frombuffer(b"".join(by_signature), np.uint8).reshape(-1, SIGNATURE_BYTES)
        stride = max(1, math.ceil(len(signatures) / MAX_SIGNATURES))
        return cls(np.unique(digests), signatures[::stride].copy(), list(by_signature.values())[::stride])

    @classmethod
    def load(cls, digests: np.ndarray, directory: Path) -> "TrainingSetFingerprint | None":
        """Return what `save` wrote into `directory` for a model that was trained on `digests`, if it is there."""
        if not (path := directory / FILE_NAME).is_file():
            return None
        try:
            with np.load(path) as arrays:
                if not np.array_equal(arrays["digests"], digests):  # it belongs to another checkpoint
                    return None
                records = [ImageRecord(*fields) for fields in json.loads(bytes(arrays["records"]))]
                return cls(digests, arrays["signatures"], records)
        except (zipfile.BadZipFile, EOFError, KeyError, OSError, ValueError) as error:
            raise UserError(f"{path} is damaged. Restore it, or delete it to detect only identical files.") from error

    def save(self, directory: Path) -> None:
        """Write `FILE_NAME` into `directory`, atomically."""
        records = np.frombuffer(json.dumps(self.records).encode(), np.uint8)
        with open_atomic(directory / FILE_NAME) as file:
            np.savez(file, digests=self.digests, signatures=self.signatures, records=records)

    def find_overlap(self, split: Split, cache_dir: Path, screen: bool) -> np.ndarray:
        """Return a mask of the images of `split` that were trained on or, with `screen`, duplicate one that was."""
        is_trained_on, known_count = np.isin(split.digests, self.digests), len(self.records)
        if screen and known_count and not is_trained_on.all():
            remaining = np.flatnonzero(~is_trained_on)
            records = [*self.records, *describe_images(split.select(remaining))]
            signatures = np.concatenate([self.signatures, split.signatures[remaining]])
            detector = LeakDetector(records, signatures, find_near_duplicates(signatures), split.image_cache, cache_dir)
            leaks = detector.find_leaks(np.arange(known_count), np.arange(known_count, len(records)))
            is_trained_on[remaining[np.array(list(leaks), int) - known_count]] = True
        return is_trained_on
