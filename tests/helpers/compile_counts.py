"""Counts XLA compiles: those of a model's programs, and any that JAX starts by itself."""

from contextlib import contextmanager

import jax.monitoring
from samples import record_compiles


@contextmanager
def record_all_compiles():
    """A list that holds one entry per compile once the block has ended."""
    compiles = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            compiles.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with record_compiles() as programs:
            yield compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    compiles += programs.call_args_list
