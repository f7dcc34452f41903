"""Concrete sizes to try for the dynamic dimensions of a file."""

from collections.abc import Callable

from mnnjax.frontend.graph import Graph, TensorSpec
from mnnjax.frontend.schema import Layout

type Shapes = dict[str, tuple[int, ...]]

# Pairs of (batch size, size of other axes), the likeliest first.
_SIZES = ((1, 224), (2, 256), (3, 64), (1, 96), (1, 8), (2, 5), (1, 1), (2, 2), (3, 3))


def generate_candidate_shapes(fill: Callable[[int, int], Shapes]) -> list[Shapes]:
    """Return the distinct results of `fill(batch_size, other_size)`."""
    return [dict(shapes) for shapes in dict.fromkeys(tuple(fill(*sizes).items()) for sizes in _SIZES)]


def fill_dynamic_dimensions(graph: Graph, batch_size: int, other_size: int) -> Shapes:
    """Return concrete input shapes. An image with a dynamic channel count gets 3 channels."""

    def fill_shape(spec: TensorSpec) -> tuple[int, ...]:
        shape, defaults = spec.shape or (), {0: batch_size}
        if len(shape) == 4:
            defaults[3 if spec.layout == Layout.NHWC else 1] = 3
        return tuple(defaults.get(axis, other_size) if n is None else n for axis, n in enumerate(shape))

    return {name: fill_shape(spec) for name, spec in graph.inputs.items()}
