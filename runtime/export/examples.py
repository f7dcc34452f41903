"""The example sizes at which an export compiles, so that its generic programs cover its symbolic shapes."""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from mnnjax.runtime.interface.symbolic_shapes import SYMBOL, Sizes, parse_sizes

# Generated code differs by narrow widths and by classes of sizes. These reach each of them.
_BATCH_SIZES = (1, 2, 3, 4, 16)
_SIZES_OF_ONE_SYMBOL = (*range(1, 66), 96, 128, 224, 256, 384, 511, 512, 768, 1024, 2047, 2048)
_SIZES_OF_SEVERAL_SYMBOLS = (1, 2, 5, 9, 17, 32, 33, 64, 224, 512, 2048)
_MIN_IMAGE_SIZE = 32
_DEFAULT_BOUND = 512
_MAX_EXAMPLE_COUNT = 2000
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "==": operator.eq}


def generate_example_shapes(sizes: Sizes, constraints: Sequence[str]) -> Iterator[dict[str, tuple[int, ...]]]:
    """Yield concrete shapes that satisfy those of `constraints` that concern their symbols."""
    parse_sizes(sizes, constraints)

    def find_symbols(dimensions: Sequence[int | str]) -> list[str]:
        return [symbol for size in dimensions for symbol in SYMBOL.findall(str(size))]

    symbols = dict.fromkeys(symbol for shape in sizes.values() for symbol in find_symbols(shape))
    constraints = [each for each in constraints if symbols.keys() >= {*find_symbols([each])}]
    lengths = {x for shape in sizes.values() for x in find_symbols(shape[1:] or shape)}
    sides = {x for shape in sizes.values() if len(shape) == 4 for x in find_symbols(shape[1:]) if x in shape}
    bounds = [int(number) for each in constraints for number in re.findall(r"\b\d+\b", each)]

    def list_values(symbol: str) -> list[int]:
        if symbol not in lengths:
            return sorted({*_BATCH_SIZES, *bounds} - {0})
        values = _SIZES_OF_SEVERAL_SYMBOLS if len(lengths) > 1 else _SIZES_OF_ONE_SYMBOL
        minimum = _MIN_IMAGE_SIZE if symbol in sides and len(sides) > 1 else 1
        maximum = max(_DEFAULT_BOUND, *bounds, 0)
        return sorted({*(value for value in values if minimum <= value <= maximum), *bounds} - {0})

    combinations = product(*map(list_values, symbols))
    examples = (dict(zip(symbols, values, strict=True)) for values in combinations)
    for _, values in zip(range(_MAX_EXAMPLE_COUNT), examples, strict=False):
        if all(_is_satisfied(constraint, values) for constraint in constraints):
            yield {name: _evaluate(shape, values) for name, shape in sizes.items()}


def _evaluate(sizes: Sequence[int | str], values: Mapping[str, int]) -> tuple[int, ...]:
    texts = [SYMBOL.sub(lambda symbol: str(values[symbol[0]]), str(size)) for size in sizes]
    return parse_sizes({"sizes": texts})["sizes"]


def _is_satisfied(constraint: str, values: Mapping[str, int]) -> bool:
    left, comparison, right = re.split("(<=|>=|==)", constraint)
    return _COMPARISONS[comparison](*_evaluate([left, right], values))
