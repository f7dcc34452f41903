"""Times engines in short alternating turns, each in a process of its own.

Shared machines drift by 30% within seconds, and an idle engine's threads spin. So the turns are short, and
all processes but one are stopped.
"""

import os
import signal
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from engines import ENGINES

TURN_SECONDS = 0.06
_state = {}  # of the engine in this process


def _import_engine(name):
    _state["open"] = ENGINES[name]()
    return os.getpid()


def _open_model(path, feeds):
    _state.update(run=_state["open"](path), feeds=feeds)
    return _state["run"](feeds)


def _time_turn():
    seconds, deadline = [], time.perf_counter() + TURN_SECONDS
    while len(seconds) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        _state["run"](_state["feeds"])
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])  # the first call refills the caches


class EngineProcess:
    """An engine whose process runs only during a method call."""

    def __init__(self, name):
        self._pool = ProcessPoolExecutor(1, get_context("spawn"))
        self._pid = self._pool.submit(_import_engine, name).result()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        os.kill(self._pid, signal.SIGCONT)
        self._pool.shutdown()

    def _call(self, function, *arguments):
        os.kill(self._pid, signal.SIGCONT)
        result = self._pool.submit(function, *arguments).result()
        os.kill(self._pid, signal.SIGSTOP)
        return result

    def open_model(self, path, feeds):
        """Return the outputs of the first call."""
        return self._call(_open_model, path, feeds)

    def time_turn(self):
        return self._call(_time_turn)


def measure_latencies(processes, round_count):
    """Return the median of each engine's turns, in seconds."""
    rounds = [{name: process.time_turn() for name, process in processes.items()} for _ in range(round_count)]
    return {name: statistics.median(each[name] for each in rounds) for name in processes}
