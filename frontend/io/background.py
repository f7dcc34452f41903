"""Background tasks that the caller runs itself if no worker has started them."""

from collections.abc import Callable
from concurrent.futures import Executor


def submit_task[V](pool: Executor, work: Callable[[], V]) -> Callable[[], V]:
    """Submit `work`. Return a function that waits for its result, or runs it if it is still queued."""
    try:
        future = pool.submit(work)
    except RuntimeError:  # pools refuse work once the main thread has ended, while other threads run on
        return work
    return lambda: work() if future.cancel() else future.result()
