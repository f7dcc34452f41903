"""Shapes whose sizes are integers, or strings for symbolic sizes."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from mnnjax.frontend.errors import InputError
from mnnjax.frontend.graph import TensorSpec
from mnnjax.runtime.interface.feeds import as_dict, check_shapes

Sizes = Mapping[str, Sequence[int | str]]

SYMBOL = re.compile(r"\b[A-Za-z_]\w*\b(?!\s*\()")


def name_dynamic_dimensions(
    inputs: Mapping[str, TensorSpec], *, shared: bool = True
) -> dict[str, tuple[int | str, ...]]:
    """Return the file's shapes, with "n" for a dynamic batch and "d1", "d2"... for other dynamic axes."""

    shapes = {}
    for index, (name, spec) in enumerate(inputs.items()):
        suffix, sizes = "" if shared else f"_{index}", enumerate(spec.shape or ())
        shapes[name] = tuple((f"d{axis}" if axis else "n") + suffix if n is None else n for axis, n in sizes)
    return shapes


def complete_sizes(inputs: Mapping[str, TensorSpec], sizes: Sizes) -> dict[str, tuple[Any, ...]]:
    """Return `sizes`, validated, with the file's shapes for the inputs that it omits."""
    sizes = as_dict(sizes, inputs, "shapes")
    declared = name_dynamic_dimensions(inputs)
    shapes = {name: _validate_shape(name, sizes.get(name, shape)) for name, shape in declared.items()}
    check_shapes(shapes, inputs)
    return shapes


def _validate_shape(name: str, shape: Any) -> tuple[Any, ...]:
    def is_size(size: Any) -> bool:
        return isinstance(size, str) or (isinstance(size, Integral) and int(size) >= 0)

    if not isinstance(shape, list | tuple) or not all(map(is_size, shape)):
        raise InputError(f"expected sizes and symbols such as ('n', 3) for {name!r}, got {shape!r}")
    return tuple(size if isinstance(size, str) else int(size) for size in shape)


def is_concrete(sizes: Sizes) -> bool:
    return not any(isinstance(size, str) for shape in sizes.values() for size in shape)


def has_symbolic_length(sizes: Sizes) -> bool:
    """Return whether a symbol stands for a size other than a batch size."""
    return any(isinstance(size, str) for shape in sizes.values() for size in shape[1:] or shape)


def parse_sizes(sizes: Sizes, constraints: Sequence[str] = ()) -> dict[str, tuple[Any, ...]]:
    from mnnjax.lowering.shape_constraints import parse_shapes

    return dict(parse_shapes(sizes, constraints))


def substitute_symbols(sizes: Sizes, batch_size: int, other_size: int) -> dict[str, tuple[int, ...]]:
    """Return `sizes` with `batch_size` for each symbol on a first axis, and `other_size` for the rest."""
    leading = {name for shape in sizes.values() if shape for name in SYMBOL.findall(str(shape[0]))}

    def substitute(size: int | str) -> str:
        return SYMBOL.sub(lambda symbol: str(batch_size if symbol[0] in leading else other_size), str(size))

    return parse_sizes({name: tuple(map(substitute, shape)) for name, shape in sizes.items()})
