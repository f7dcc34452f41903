"""Keeps XLA from fusing a value into the ops that read it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from mnnjax.lowering.interpreter import Array, Call, namespace


def insert_fusion_barrier(call: Call, x: Array) -> Array:
    """Make XLA store `x` in memory, instead of recomputing it in each consumer."""
    return x if namespace(x) is np or call.interpreter.traced_weights else jax.lax.optimization_barrier(x)


def call_without_inlining(function: Callable[[Array], Array], data: Array) -> Array:
    """Return `function(data)`, stored in memory. XLA would recompute it for each element that is read."""
    if namespace(data) is np:
        return function(data)
    with set_xla_metadata(inlineable="false"):  # unlike `insert_fusion_barrier`, it applies in `to_jax` too
        return jax.jit(lambda array: function(array))(data)


def materialize_slice(item: Array) -> Array:
    """Copy the scan slice `item` to a buffer. Fusing it into its consumers would prevent vectorization."""
    return call_without_inlining(jnp.copy, item)
