"""Sizes that record the arithmetic done on them, so that one run of the scheduler serves many input sizes.

An `Expression` holds its value for one example of the input sizes. Arithmetic gives a new expression. A
comparison gives the example's answer and records a *guard*. A schedule is therefore right for every input
size that passes its guards. The functions here take plain numbers too, and record no guard unless they say
so.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

_OPERATORS: dict[str, Callable[..., Any]] = {
    "{} + {}": operator.add,
    "{} - {}": operator.sub,
    "{} * {}": operator.mul,
    "{} / {}": operator.truediv,
    "{} // {}": operator.floordiv,
    "{} % {}": operator.mod,
    "{} | {}": operator.or_,
    "{} < {}": operator.lt,
    "{} == {}": operator.eq,
    "int({})": int,
    "{2} if {0} > {1} else {3}": lambda a, b, if_greater, otherwise: if_greater if a > b else otherwise,
}
# Ranges of an input size, as (stop, nominal size). Cost models see the nominal size.
_SIZE_CLASSES = ((64, 32), (512, 224), (2048, 896))
_LARGEST_NOMINAL_SIZE = 4096
_NARROW_WIDTHS = (16, 4, 1)


def _define_operator(template: str, is_reflected: bool = False) -> Callable[[Expression, Any], Any]:
    def apply(self: Expression, other: Any) -> Any:
        return self.recorder.apply(template, *((other, self) if is_reflected else (self, other)))

    return apply


class Expression:
    """A number that depends on the input sizes. It can't become an `int` or a key, which would fix it."""

    __slots__ = ("example", "name", "operands", "recorder", "template")
    __array_ufunc__ = None  # NumPy's scalars defer to the reflected operators
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, recorder: Recorder, name: str, example: Any, template: str, operands: Sequence[Any]):
        self.recorder, self.name, self.example = recorder, name, example
        self.template, self.operands = template, operands

    __add__ = __radd__ = _define_operator("{} + {}")
    __mul__ = __rmul__ = _define_operator("{} * {}")
    __or__ = _define_operator("{} | {}")
    __sub__, __rsub__ = _define_operator("{} - {}"), _define_operator("{} - {}", True)
    __truediv__, __rtruediv__ = _define_operator("{} / {}"), _define_operator("{} / {}", True)
    __floordiv__, __rfloordiv__ = _define_operator("{} // {}"), _define_operator("{} // {}", True)
    __mod__, __rmod__ = _define_operator("{} % {}"), _define_operator("{} % {}", True)

    def __repr__(self) -> str:
        return repr(self.example)

    def __neg__(self) -> Any:
        return 0 - self

    def __pow__(self, exponent: int) -> Any:
        return reduce(operator.mul, [self] * exponent, 1)

    def __round__(self) -> Any:
        return truncate(self + 0.5)

    def __eq__(self, other: object) -> bool:
        return self is other or self.recorder.guard("{} == {}", self, other)

    def __lt__(self, other: Any) -> bool:
        return self is not other and self.recorder.guard("{} < {}", self, other)

    def __gt__(self, other: Any) -> bool:
        return self is not other and self.recorder.guard("{} < {}", other, self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0


class Recorder:
    """The expressions and guards of one schedule. Equal computations share one expression."""

    def __init__(self, examples: Sequence[int]) -> None:
        self.symbols = [Expression(self, f"s{i}", example, "", ()) for i, example in enumerate(examples)]
        self._results: dict[tuple[str, ...], Any] = {}  # of `apply`, by its arguments
        self._guards: dict[str, Expression] = {}

    def apply(self, template: str, *operands: Any) -> Any:
        key = (template, *[x.name if type(x) is Expression else repr(_to_operand(x)) for x in operands])
        if key not in self._results:
            self._results[key] = self._create_result(template, *map(_to_operand, operands))
        return self._results[key]

    def _create_result(self, template: str, *operands: Any) -> Any:
        if type(last := operands[-1]) is int and (template, last) in _IDENTITIES:
            return operands[0]
        if type(last) is int and (template, last) in _ZEROS:
            return 0
        if operands[0] is last and template in _ON_EQUAL_OPERANDS:
            return _ON_EQUAL_OPERANDS[template]
        example = _OPERATORS[template](*map(get_example, operands))
        return Expression(self, f"v{len(self._results)}", example, template, operands)

    def guard(self, template: str, *operands: Any) -> bool:
        condition = self.apply(template, *operands)
        self._guards[condition.name] = condition
        return condition.example

    def compile(self, results: Sequence[Any]) -> SizeFunction:
        """Return the function of the symbols that checks the guards so far, and computes `results`."""
        lines, defined = [], {symbol.name for symbol in self.symbols}

        def define(root: Any) -> None:
            pending = [root]
            while pending:
                each = pending.pop()
                if not isinstance(each, Expression) or each.name in defined:
                    continue
                missing = [x for x in each.operands if isinstance(x, Expression) and x.name not in defined]
                if missing:
                    pending += [each, *missing]
                else:
                    defined.add(each.name)
                    lines.append(f"{each.name} = {each.template.format(*map(_get_name, each.operands))}")

        for condition in self._guards.values():
            for operand in condition.operands:
                define(operand)
            test = condition.template.format(*map(_get_name, condition.operands))
            lines.append(f"if {'not ' * condition.example}{test}: return None")
        for result in results:
            define(result)
        lines.append(f"return [{', '.join(_get_name(_to_operand(result)) for result in results)}]")
        source = "\n ".join([f"def evaluate({', '.join(each.name for each in self.symbols)}):", *lines])
        return SizeFunction(source)


_IDENTITIES = {("{} + {}", 0), ("{} - {}", 0), ("{} * {}", 1), ("{} // {}", 1)}
_ZEROS = {("{} * {}", 0), ("{} % {}", 1)}
_ON_EQUAL_OPERANDS = {"{} - {}": 0, "{} % {}": 0, "{} // {}": 1}


@dataclass(frozen=True)
class SizeFunction:
    """Straight-line Python code, generated from numbers and operators alone."""

    source: str

    @cached_property
    def evaluate(self) -> Callable[..., list[int] | None]:
        """Return the results for the values of the symbols, or None if a guard fails."""
        namespace: dict[str, Any] = {}
        exec(self.source, namespace)
        return namespace["evaluate"]


def _to_operand(value: Any) -> Any:
    if type(value) in (Expression, int, float):
        return value
    return float(value) if isinstance(value, float) else operator.index(value)


def _get_name(value: Any) -> str:
    return value.name if isinstance(value, Expression) else repr(value)


def is_expression(*values: Any) -> bool:
    return Expression in map(type, values)


def get_example(value: Any) -> Any:
    """Return the example's value. No result and no address may depend on it, since it has no guard."""
    return value.example if isinstance(value, Expression) else value


def get_nominal(value: Any) -> Any:
    """Return the value for typical input sizes, for a cost model. Guards the class of each input size."""
    if not isinstance(value, Expression):
        return value
    if not value.operands:
        return next((nominal for stop, nominal in _SIZE_CLASSES if value < stop), _LARGEST_NOMINAL_SIZE)
    return _OPERATORS[value.template](*map(get_nominal, value.operands))


def select_if_greater(a: Any, b: Any, if_greater: Any, otherwise: Any) -> Any:
    """Return `if_greater if a > b else otherwise`. Those two may be nested sequences of one structure."""
    if not is_expression(a, b):
        return if_greater if a > b else otherwise
    if isinstance(if_greater, tuple | list):
        items = [select_if_greater(a, b, *pair) for pair in zip(if_greater, otherwise, strict=True)]
        return getattr(type(if_greater), "_make", type(if_greater))(items)
    if _get_name(if_greater) == _get_name(otherwise):
        return if_greater
    recorder = (a if isinstance(a, Expression) else b).recorder
    return recorder.apply("{2} if {0} > {1} else {3}", a, b, if_greater, otherwise)


def min_size(*values: Any) -> Any:
    return reduce(lambda a, b: select_if_greater(a, b, b, a), values)


def max_size(*values: Any) -> Any:
    return reduce(lambda a, b: select_if_greater(a, b, a, b), values)


def truncate(value: Any) -> Any:
    return value.recorder.apply("int({})", value) if isinstance(value, Expression) else int(value)


def fit_width(size: Any, limit: int) -> int:
    """Return a width for generated code, at most `size` and `limit`. An expression gets one of a few."""
    if not isinstance(size, Expression):
        return min(size, limit)
    return next(width for width in (limit, *_NARROW_WIDTHS) if width <= limit and width <= size)
