"""Deferring a signal until training can save a checkpoint and stop."""

import signal
import threading
from types import FrameType
from typing import Any

import torch.distributed as dist

from sppcls.errors import Interrupted

# SIGUSR1 is SLURM's customary warning before a time limit. Windows has only the first two.
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class SignalHandler:
    """Records the first signal between `install` and `uninstall`. A second Ctrl-C raises immediately."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous_handlers: dict[int, Any] = {}

    def should_stop(self) -> bool:
        return self.signal_number != 0

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {number: signal.signal(number, self._record_signal) for number in SIGNALS}

    def uninstall(self) -> None:
        while self._previous_handlers:
            signal.signal(*self._previous_handlers.popitem())

    def _record_signal(self, number: int, frame: FrameType | None) -> None:
        # torchrun forwards a signal to workers that may have received it already.
        is_torchrun_worker = dist.is_available() and dist.is_torchelastic_launched()
        if number == self.signal_number == signal.SIGINT and not is_torchrun_worker:
            raise Interrupted(number)
        self.signal_number = self.signal_number or number
