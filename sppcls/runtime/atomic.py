"""Atomic file writes: a file is either complete or absent."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from sppcls.errors import UserError


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once it is closed and synced to disk.

    It is in the same directory, because a rename across file systems is a copy. Its name is fixed, so
    a killed writer's leftover is overwritten. Callers must hold the directory's lock.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write as a RuntimeError raised while handling the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        note = " The previous version is intact." if path.is_file() else ""
        raise UserError(f"Cannot write {path}: {cause.strerror or cause}.{note}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with open_atomic(path) as file:
        file.write(encode_text(text))


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically, as strict JSON: NaN raises ValueError."""
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def encode_text(text: str) -> bytes:
    """Encode `text` as UTF-8, with a file name's undecodable bytes as escapes that JSON parses back."""
    return text.encode(errors="backslashreplace")
