"""The protocol of an image source, and a handle on one of its files."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import xxhash

from sppcls.errors import UserError


class ImageSource(Protocol):
    """A read-only collection of encoded images and annotation files. Several threads may call its methods at once.

    A key is a relative name with forward slashes, such as "train/cat/1.jpg". Only the source interprets it as a path.
    """

    @property
    def root(self) -> Path:
        """Identifies the source in caches and checkpoints. Messages and reports show a key as `root / key`."""

    def list_keys(self) -> Iterable[str]:
        """Return all keys, in a deterministic order. A key that ends in a slash is an empty directory."""

    def open(self, key: str) -> BinaryIO:
        """Return a new seekable stream of `key`. Raises OSError, and FileNotFoundError for an unknown `key`."""

    def get_fingerprint(self, key: str) -> str:
        """Return a string that changes whenever the content of `key` does, without reading it. May raise OSError."""


class FileIdentity(NamedTuple):
    fingerprint: int  # see `SourceFile.hash_fingerprint`
    digest: int  # of the content


class SourceFile(NamedTuple):
    """The file `key` of `source`."""

    source: ImageSource
    key: str

    def __str__(self) -> str:
        return str(self.source.root / self.key)

    def open(self) -> BinaryIO:
        return self.source.open(self.key)

    def read_bytes(self, size: int = -1) -> bytes:
        """Return the first `size` bytes, or all of them."""
        with self.open() as stream:
            return stream.read(size)

    def read_text(self, strict: bool = True) -> str:
        """Return the content as UTF-8 or UTF-16. Invalid bytes raise UserError if `strict`, and else are replaced."""
        content = self.read_bytes()
        try:
            return content.decode(json.detect_encoding(content), "strict" if strict else "replace")
        except UnicodeDecodeError as error:
            raise UserError(f"{self} is not in UTF-8 ({error.reason}). Save it as UTF-8.") from error

    def is_readable(self) -> bool:
        try:
            self.open().close()
        except OSError:
            return False
        return True

    def hash_fingerprint(self) -> int:
        """Return a 64-bit hash of the key and its fingerprint, which is the file's key in the image cache."""
        try:
            fingerprint = self.source.get_fingerprint(self.key)
        except OSError:
            fingerprint = "absent"
        return xxhash.xxh3_64_intdigest(os.fsencode(f"{fingerprint}:{self.key}"))

    def compute_digest(self) -> int | None:
        """Return a 64-bit hash of the content, or None if the file is unreadable."""
        try:
            with self.open() as stream:
                return int.from_bytes(hashlib.file_digest(stream, xxhash.xxh3_64).digest())  # type: ignore[call-overload]
        except OSError:
            return None

    def read_with_identity[T](self, read: Callable[["SourceFile"], T]) -> tuple[T, FileIdentity | None]:
        """Return `read(self)` and the identity of the bytes that it read, which is None if they changed meanwhile."""
        fingerprint, result, digest = self.hash_fingerprint(), read(self), self.compute_digest()
        if digest is None or self.hash_fingerprint() != fingerprint:
            return result, None
        return result, FileIdentity(fingerprint, digest)
