"""Separates our use of XLA from the host program: its JAX settings, forks, signals and exceptions.

JAX is imported on demand: a stored program of kernels alone runs without it.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from mnnjax.frontend.errors import GraphError, LimitError, UnsupportedError

LONG_CALL_FLOPS = 50_000_000_000  # about a second

_has_xla_threads = False
_has_lost_xla_threads = False  # in a fork


def _record_fork() -> None:
    global _has_lost_xla_threads
    _has_lost_xla_threads = _has_xla_threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)


def check_not_forked() -> None:
    """Raise UnsupportedError where a call would deadlock on threads that only the parent process has."""
    if _has_lost_xla_threads:
        raise UnsupportedError(
            "this process was forked after a model had compiled, and XLA's threads don't survive a fork; "
            'start workers with multiprocessing.get_context("spawn"), or fork before the first call'
        )


def forbid_later_forks() -> None:
    """Call this for a stored program too, so that whether a fork works doesn't depend on the cache."""
    global _has_xla_threads
    check_not_forked()
    _has_xla_threads = True


@contextmanager
def isolate_jax_context() -> Iterator[None]:
    """Leave the caller's trace, mesh and guards, and select our own device."""
    import jax

    from mnnjax.runtime.device import cpu

    forbid_later_forks()
    with (
        jax.core.eval_context(),
        jax.set_mesh(None),
        jax.default_device(cpu(1)),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


@contextmanager
def translate_xla_errors() -> Iterator[None]:
    """Raise XLA's exceptions as LimitError or GraphError."""
    import jax

    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        cause = str(error).partition("\n")[0]
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in cause:
            raise LimitError(f"the model ran out of memory: {cause}") from error
        raise GraphError(f"XLA rejected the program: {cause}") from error


def call_interruptibly[A, R](function: Callable[[A], R], argument: A) -> R:
    """Return `function(argument)`, but let Ctrl-C abandon the call, which then ends in the background.

    Python handles signals on the main thread only, and not while that thread is inside XLA.
    """
    if threading.current_thread() is not threading.main_thread():
        return function(argument)
    future: Future[R] = Future()

    def set_result() -> None:
        try:
            future.set_result(function(argument))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=set_result, name="mnnjax", daemon=True).start()
    return future.result()
