"""The time of each kernel, from JAX's profiler."""

import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import jax

from mnnjax.frontend.errors import InputError

_CALL = "mnnjax call"


class Span(NamedTuple):
    start: float  # in seconds
    end: float
    kernel: str


def record(call: Callable[[], Any], count: int) -> list[list[Span]]:
    """The kernels of each of `count` calls."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with TemporaryDirectory() as directory:
        try:
            jax.profiler.start_trace(directory, profiler_options=options)
        except RuntimeError as error:
            raise InputError(f"JAX's profiler didn't start: {error}") from None
        try:
            for _ in range(count):
                with jax.profiler.TraceAnnotation(_CALL):
                    call()
        finally:
            jax.profiler.stop_trace()
        data = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    events = [event for plane in data.planes for line in plane.lines for event in line.events]
    starts = sorted(event.start_ns / 1e9 for event in events if event.name == _CALL)
    calls: list[list[Span]] = [[] for _ in starts]
    for span in _spans(events):
        calls[max(bisect_right(starts, span.start) - 1, 0)].append(span)
    return calls


def _spans(events: list[Any]) -> list[Span]:
    """A kernel that hands work to other threads ends at a separate event, which carries its id."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # from jaxlib's bindings
        tagged = [(event, dict(event.stats)) for event in events if "::" not in event.name]
    ends = {stats.get("_c"): event.start_ns for event, stats in tagged if event.name.startswith("end: ")}
    ends.pop(None, None)
    return [
        Span(event.start_ns / 1e9, max(event.end_ns, ends.get(stats.get("_p"), 0)) / 1e9, stats["hlo_op"])
        for event, stats in tagged
        if "hlo_op" in stats
    ]


def exclusive_times(spans: list[Span], containers: Collection[str]) -> dict[str, float]:
    """Each instant goes in equal shares to the kernels then running, and to a loop only when none is."""
    edges = [(time, span) for span in spans if span.end > span.start for time in (span.start, span.end)]
    times: dict[str, float] = defaultdict(float)
    running: set[Span] = set()
    previous = 0.0
    for time, span in sorted(edges):
        busy = [each for each in running if each.kernel not in containers] or list(running)
        for each in busy:
            times[each.kernel] += (time - previous) / len(busy)
        running ^= {span}
        previous = time
    return times
