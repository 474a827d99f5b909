"""An ordered, prefetching `map` on threads. Decoders and torch release the GIL, so no process is forked."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

from sppcls.runtime.resources import get_cpu_count


def prefetch_map[T, U](
    function: Callable[[T], U],
    items: Iterable[T],
    workers: int | None = None,
    ahead: int | None = None,
    *,
    executor: ThreadPoolExecutor | None = None,
) -> Iterator[U]:
    """Yield `function(item)` for each of `items`, in order. No call is still running once the iterator is closed.

    Args:
        workers: the thread count, by default the CPU count.
        ahead: the maximum number of prefetched results, by default 4 per worker.
        executor: a long-lived pool to submit to, which is left running. By default one is created for this call.
    """
    workers = workers or get_cpu_count()
    pool = executor or ThreadPoolExecutor(workers)
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > (ahead or 4 * workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])
        if executor is None:
            pool.shutdown()
