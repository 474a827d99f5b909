"""The structured batch that a training step and every Lightning callback receive."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple


class Batch(NamedTuple):
    """N training images. Each field is a pytree, so a CUDA graph can capture a step on any content."""

    inputs: Any  # images (N, 3, H, W) in [0, 1], or cached `Features`; None if the step loads them by index
    targets: Any  # in the task's format; None if the step loads them by index
    indices: Any  # (N,) into the training split


class LazyLoader:
    """A sized iterable that calls `iterate` only when its first batch is requested.

    Lightning creates a resumed run's first iterator before it restores the epoch.
    """

    def __init__(self, batch_count: int, iterate: Callable[[], Iterable[Any]]) -> None:
        self._batch_count, self._iterate = batch_count, iterate

    def __len__(self) -> int:
        return self._batch_count

    def __iter__(self) -> Iterator[Any]:
        yield from self._iterate()
