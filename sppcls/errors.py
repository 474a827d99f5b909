"""Errors that the command line reports as one message, without a traceback."""

from collections.abc import Iterable

from sppcls.runtime.console import escape_line


class UserError(ValueError):
    """An error that the user can fix. The message names the key or file, and the fix.

    Each argument is one line of the message, in which control characters are escaped.
    """

    def __str__(self) -> str:
        return "\n".join(escape_line(str(line)) for line in self.args)


class Interrupted(SystemExit):
    """A signal ended the job. The exit status follows the shell's convention: 128 plus the signal's number."""

    def __init__(self, signal: int) -> None:
        super().__init__(128 + signal)
        self.signal = signal


def format_truncated_list(names: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` of `names` with commas, followed by the count of the remaining ones."""
    texts = [escape_line(str(name)) for name in names]
    suffix = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + suffix
