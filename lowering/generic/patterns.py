"""Chooses which input sizes become symbols. The choice depends on nothing but the file and the shapes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

from mnnjax.frontend.graph import TensorSpec
from mnnjax.frontend.schema import Layout

type Shapes = Mapping[str, tuple[int, ...]]
type SymbolicShape = tuple[int | str, ...]  # in JAX's notation
type Dimension = tuple[str, int]  # an input's name, and an axis

_MIN_SYMBOLIC_SIZE = 2  # sizes of 0 and 1 change what ops do, so they stay numbers
_SYMBOL = re.compile(r"\bs(\d+)")
_IMAGE_RANK = 4
_MAX_TEXT_LINE_HEIGHT = 64
_MAX_IMAGE_CHANNELS = 4
_DIVISORS = (32, 8)  # networks that add upsampled maps to others accept only multiples of their stride


class Pattern(NamedTuple):
    """Input shapes in JAX's notation, and the divisor that `format_size` takes for each symbol."""

    shapes: tuple[tuple[str, SymbolicShape], ...]
    divisors: tuple[int, ...]

    def __str__(self) -> str:
        return ", ".join(f"{name}[{','.join(map(str, shape))}]" for name, shape in self.shapes)


class Symbols:
    """The symbols of one call of a partitioned graph. Each part's pattern holds some of them, renumbered."""

    def __init__(self, sizes: Sequence[int] = (), divisors: Sequence[int] = ()) -> None:
        self._sizes, self._divisors = list(sizes), list(divisors)

    def add(self, size: int) -> int:
        """Return the index of a new symbol."""
        self._sizes.append(size)
        self._divisors.append(1)
        return len(self._sizes) - 1

    def name_size(self, size: int) -> int | str:
        """Return `size` in terms of a symbol. Equal sizes share one, since ops may need them to be equal."""
        if size < _MIN_SYMBOLIC_SIZE:
            return size
        index = self._sizes.index(size) if size in self._sizes else self.add(size)
        return format_size(index, self._divisors[index])

    def create_pattern(
        self, shapes: Mapping[str, SymbolicShape]
    ) -> tuple[Pattern, tuple[int, ...], list[int]]:
        """Return the pattern of `shapes`, and the size and the index of each of its symbols."""
        indices = [*dict.fromkeys(map(int, _SYMBOL.findall(str([*shapes.values()]))))]
        numbers = {index: number for number, index in enumerate(indices)}
        renumbered = tuple((name, renumber_symbols(shape, numbers)) for name, shape in shapes.items())
        pattern = Pattern(renumbered, tuple(self._divisors[index] for index in indices))
        return pattern, tuple(self._sizes[index] for index in indices), indices


def renumber_symbols(shape: SymbolicShape, indices: Sequence[int] | Mapping[int, int]) -> SymbolicShape:
    """Return `shape` with each symbol's number replaced by its item in `indices`."""
    return tuple(
        _SYMBOL.sub(lambda match: f"s{indices[int(match[1])]}", size) if isinstance(size, str) else size
        for size in shape
    )


def format_size(symbol_index: int, divisor: int = 1) -> str:
    """JAX's symbols are at least 1. It proves more about `s+1` than under the constraint `s >= 2`."""
    return f"s{symbol_index}+1" if divisor == 1 else f"{divisor}*s{symbol_index}"


def solve_symbol(size: Any, divisor: int) -> int:
    """Return the symbol's value for which `format_size` gives `size`."""
    return size - 1 if divisor == 1 else size // divisor


def has_dynamic_size(inputs: Mapping[str, TensorSpec], shapes: Shapes) -> bool:
    """Return whether a size other than a batch size is dynamic in the file, or differs from the file's."""
    return any(axis or len(shapes[name]) == 1 for name, axis in _find_dynamic_dimensions(inputs, shapes))


def generate_patterns(
    inputs: Mapping[str, TensorSpec], shapes: Shapes
) -> Iterator[tuple[Pattern, tuple[int, ...]]]:
    """Yield patterns that match `shapes`, most general first, each with the sizes of its symbols' axes."""
    sizes = {(name, axis): shapes[name][axis] for name, axis in _find_dynamic_dimensions(inputs, shapes)}
    terms = _relate_sizes(shapes, sizes, ties_own_axes=False)
    yield _create_pattern(shapes, terms, 1)
    heights = [
        (name, 1 if inputs[name].layout == Layout.NHWC else 2)
        for name, shape in shapes.items()
        if len(shape) == _IMAGE_RANK
    ]
    # A text recognizer reduces the height to 1, so it accepts only one height.
    if line_heights := [each for each in heights if 0 < sizes.get(each, 0) <= _MAX_TEXT_LINE_HEIGHT]:
        others = {each: size for each, size in sizes.items() if each not in line_heights}
        yield _create_pattern(shapes, _relate_sizes(shapes, others, ties_own_axes=False), 1)
    tied = [_create_pattern(shapes, _relate_sizes(shapes, sizes, ties_own_axes=True), 1)]
    multiples = [_create_pattern(shapes, terms, divisor) for divisor in _DIVISORS]
    yield from multiples + tied if heights else tied + multiples


def _find_dynamic_dimensions(inputs: Mapping[str, TensorSpec], shapes: Shapes) -> Iterator[Dimension]:
    for name, shape in shapes.items():
        declared = inputs[name].shape or ()
        if len(declared) != len(shape):
            declared = (None,) * len(shape)
        axes = {axis for axis, size in enumerate(shape) if size != declared[axis]}
        if len(shape) == _IMAGE_RANK:
            spatial_axes = {1, 2} if inputs[name].layout == Layout.NHWC else {2, 3}
            (channel_axis,) = {1, 2, 3} - spatial_axes
            if shape[channel_axis] <= _MAX_IMAGE_CHANNELS and channel_axis in axes:
                axes.remove(channel_axis)
            if None not in declared[1:] and axes & spatial_axes:  # the other may be the file's by chance
                axes |= {axis for axis in spatial_axes if shape[axis] > _MAX_IMAGE_CHANNELS}
        yield from ((name, axis) for axis in sorted(axes))


def _relate_sizes(
    shapes: Shapes, sizes: Mapping[Dimension, int], ties_own_axes: bool
) -> dict[Dimension, tuple[Dimension | int, ...]]:
    """Return each size as a sum of independent sizes and numbers.

    A graph may need two inputs to have one length, or a mask to be as long as the past and the new tokens.
    """
    roots: list[Dimension] = []
    terms: dict[Dimension, tuple[Dimension | int, ...]] = {}
    has_unit_length = any(size == 1 and axis for (_, axis), size in sizes.items())
    for dimension in sorted(sizes, key=sizes.__getitem__):
        (name, axis), size = dimension, sizes[dimension]
        if size < _MIN_SYMBOLIC_SIZE:
            continue
        others = [
            root
            for root in roots
            if ties_own_axes or (root[0] != name and _is_batch(shapes, root) == _is_batch(shapes, dimension))
        ]
        others.sort(key=lambda root: root[1] != axis)
        sums: list[tuple[Dimension | int, ...]] = [(root,) for root in others if sizes[root] == size]
        if not sums and not _is_batch(shapes, dimension):
            sums += [(root, 1) for root in others if has_unit_length and sizes[root] + 1 == size]
            sums += [(1, 1)] * (has_unit_length and size == 2)
            pairs = combinations_with_replacement(others, 2)
            sums += [(a, b) for a, b in pairs if sizes[a] + sizes[b] == size]
        if not sums:
            roots.append(dimension)
        terms[dimension] = sums[0] if sums else (dimension,)
    return {dimension: terms[dimension] for dimension in sizes if dimension in terms}


def _is_batch(shapes: Shapes, dimension: Dimension) -> bool:
    return dimension[1] == 0 and len(shapes[dimension[0]]) > 1


def _create_pattern(
    shapes: Shapes, terms: Mapping[Dimension, tuple[Dimension | int, ...]], divisor: int
) -> tuple[Pattern, tuple[int, ...]]:
    roots = {each: shapes[each[0]][each[1]] for each, parts in terms.items() if parts == (each,)}
    divisors = {
        root: 1 if _is_batch(shapes, root) or size % divisor else divisor for root, size in roots.items()
    }
    names = {root: format_size(index, divisors[root]) for index, root in enumerate(roots)}
    pattern: dict[str, list[int | str]] = {name: list(shape) for name, shape in shapes.items()}
    for (name, axis), parts in terms.items():
        pattern[name][axis] = "+".join(sorted(str(x) if isinstance(x, int) else names[x] for x in parts))
    pattern_shapes = tuple((name, tuple(shape)) for name, shape in pattern.items())
    return Pattern(pattern_shapes, tuple(divisors.values())), tuple(roots.values())
