"""Terminal output in which a class name or a file name cannot act as a control sequence."""

import logging
import re
from typing import TextIO

# C0, DEL and C1; line separators and bidirectional overrides; surrogates, which stand for a path's undecodable bytes.
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_line(text: str) -> str:
    """Return `text` with each control character, newlines included, as its Python escape sequence. Idempotent."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_text(text: str) -> str:
    """Apply `escape_line` to each line of `text`."""
    return "\n".join(map(escape_line, text.split("\n")))


def print_text(text: str, file: TextIO | None = None) -> None:
    """Print `escape_text(text)` to `file`, by default standard output."""
    print(escape_text(text), file=file)


class EscapingFormatter(logging.Formatter):
    """Applies `escape_line` to each log message, so that it is one line, and `escape_text` to its traceback."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_line(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return escape_text(super().format(record))
