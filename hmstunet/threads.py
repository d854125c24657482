"""Work done ahead of its use, on threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch[T, R](
    function: Callable[[T], R], items: Iterable[T], *, workers: int = 1
) -> Iterator[Future[R]]:
    """Yield `function(item)` for each item in order, computed at most `workers` items ahead.

    Results come as futures, so that the caller can survive one item's error. Pillow, PyAV and
    NumPy release the GIL, which makes threads enough.
    """
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft()
        while pending:
            yield pending.popleft()
