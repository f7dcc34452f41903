"""Symbolic input shapes, under the constraints that a graph needs."""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax

from mnnjax.frontend.errors import Error, InputError
from mnnjax.frontend.graph import Graph
from mnnjax.frontend.options import Options
from mnnjax.lowering.inference import Shapes, infer
from mnnjax.lowering.interpreter.sizes import MissingConstraintError

_MAX_CONSTRAINTS = 32

# JAX's caches of traces and of comparisons hold only within one scope, so equal constraints share one.
get_scope = functools.lru_cache(16)(jax.export.SymbolicScope)


def infer_symbolic_shapes(
    graph: Graph, sizes: Mapping[str, Sequence[int | str]], options: Options, constraints: Sequence[str] = ()
) -> tuple[Shapes, tuple[str, ...]]:
    """Return shapes such as `("n", 3, "32*h", "32*w")` in one scope, and that scope's constraints.

    Bounds without which an op has no symbolic form, such as `s <= 512` for a table of 512 positions, are
    added to the given ones. An exported program checks them on each call.
    """

    def check_shapes(shapes: Shapes) -> Shapes:
        infer(graph, shapes, options)
        return shapes

    return add_needed_constraints(sizes, constraints, check_shapes)


def add_needed_constraints[R](
    sizes: Mapping[str, Sequence[int | str]], constraints: Sequence[str], trace: Callable[[Shapes], R]
) -> tuple[R, tuple[str, ...]]:
    """Call `trace` with each further constraint that it asks for. Return its result, and all constraints."""
    found = tuple(constraints)
    while True:
        shapes = parse_shapes(sizes, found)
        try:
            return trace(shapes), found
        except Error as error:
            cause = error.__cause__
            constraint = cause.constraint if isinstance(cause, MissingConstraintError) else None
            if constraint is None or constraint in found or len(found) > _MAX_CONSTRAINTS:
                raise
            found += (constraint,)


def parse_shapes(sizes: Mapping[str, Sequence[int | str]], constraints: Sequence[str]) -> Shapes:
    try:
        scope = get_scope(tuple(constraints))
        return {
            name: tuple(jax.export.symbolic_shape(",".join(map(str, shape)), scope=scope))
            for name, shape in sizes.items()
        }
    except ValueError as error:
        raise InputError(f"invalid shapes {dict(sizes)} under {list(constraints)}: {error}") from None
