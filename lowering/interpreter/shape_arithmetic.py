"""Shape arithmetic on symbolic sizes, carried in `Tensor.symbolic` beside the traced value."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
from jax.errors import InconclusiveDimensionOperation

from mnnjax.frontend.errors import GraphError
from mnnjax.frontend.schema import Binary, DataType, Reduce, StridedSlice, Unary
from mnnjax.frontend.schema.op_types import Trait
from mnnjax.lowering.interpreter.call import Call
from mnnjax.lowering.interpreter.registry import Lowering
from mnnjax.lowering.interpreter.sizes import Ratio, at_least, equal, is_symbolic, truncated_quotient
from mnnjax.lowering.interpreter.tensor import Tensor
from mnnjax.lowering.ops.binary import apply_binary, binary, select
from mnnjax.lowering.ops.reduction import reduction
from mnnjax.lowering.ops.unary import apply_unary, cast, cast_like, convert, unary

Element = Any  # a Python number, a symbolic size, or a Ratio

_MAX_TRACKED_ELEMENTS = 256


def _remainder(a: Element, b: Element) -> Element:
    """FLOORMOD, where flooring and truncating agree."""
    if not (at_least(a, 0) and at_least(b, 1)):
        raise GraphError(f"the remainder of {a} by {b} has a negative operand")
    return a % b


_SIZE_OPERATIONS: dict[Binary, Callable[[Element, Element], Element]] = {
    Binary.ADD: operator.add,
    Binary.SUB: operator.sub,
    Binary.MUL: operator.mul,
    Binary.DIV: truncated_quotient,
    Binary.REALDIV: truncated_quotient,
    Binary.FLOORDIV: operator.floordiv,
    Binary.MOD: operator.mod,
    Binary.MAXIMUM: jax.core.max_dim,
    Binary.MINIMUM: jax.core.min_dim,
    Binary.EQUAL: equal,
    Binary.NOT_EQUAL: lambda a, b: not equal(a, b),
    Binary.GREATER: operator.gt,
    Binary.GREATER_EQUAL: operator.ge,
    Binary.LESS: operator.lt,
    Binary.LESS_EQUAL: operator.le,
}
_REDUCTIONS = {
    Reduce.SUM: Binary.ADD,
    Reduce.PROD: Binary.MUL,
    Reduce.MAXIMUM: Binary.MAXIMUM,
    Reduce.MINIMUM: Binary.MINIMUM,
}


def fold_sizes(
    call: Call, lowering: Lowering, inputs: list[Tensor], fold: Callable[..., list[Tensor]]
) -> list[Tensor] | None:
    """Compute an op on integer sizes without tracing it, or return None. `fold` runs it on constants."""
    if (
        lowering.grows
        or not (lowering.copied_inputs or lowering.function in (binary, cast, select))
        or not all(x.is_constant or isinstance(x.symbolic, np.ndarray) for x in inputs)
        or not all(x.is_constant or x.dtype == np.int32 for x in inputs)
        or all(x.is_constant for x in inputs)
        or any(x.size > _MAX_TRACKED_ELEMENTS for x in inputs)
    ):
        return None
    try:
        constants = [x if x.is_constant else Tensor(np.ones(x.shape, x.dtype), x.layout) for x in inputs]
        examples = fold(replace(call), lowering, constants)
        if any(x.dtype != np.int32 for x in examples):
            return None
        return [
            Tensor.of_sizes(np.asarray(elements, object).reshape(x.shape), x.layout)
            for x, elements in zip(examples, _evaluate(call, lowering, inputs, examples), strict=False)
        ]
    except GraphError, InconclusiveDimensionOperation, ArithmeticError, LookupError, ValueError:
        return None


def with_symbolic_sizes(
    call: Call, lowering: Lowering, inputs: list[Tensor], results: list[Tensor]
) -> list[Tensor]:
    """Return `results`, with `Tensor.symbolic` set if the inputs are symbolic sizes and constants."""
    if call.node.has(Trait.SHAPE):
        return results
    inputs = inputs[:1] if lowering.function is cast_like else inputs
    operands = [x for x in inputs if x.symbolic is not None or not x.is_constant]
    if not operands or any(x.symbolic is None for x in operands):
        return results
    failure = next((x.symbolic for x in inputs if isinstance(x.symbolic, GraphError)), None)
    if failure is None:
        try:
            elements = _evaluate(call, lowering, inputs, results)
            return list(map(_attach_elements, results, elements, strict=False))
        except (GraphError, InconclusiveDimensionOperation, ArithmeticError) as error:
            # The traced value is correct, so this matters only if an op reads the elements.
            failure = GraphError(f"it needs the result of {call.node}, where {str(error).splitlines()[0]}")
            failure.__cause__ = error.__cause__
    return [result if result.is_constant else replace(result, symbolic=failure) for result in results]


def _attach_elements(result: Tensor, elements: Any) -> Tensor:
    elements = np.asarray(elements, object).reshape(result.shape)
    if any(map(_is_symbolic_element, elements.flat)):
        return replace(result, symbolic=elements)
    return Tensor(elements.astype(result.dtype), result.layout)


def _is_symbolic_element(element: Element) -> bool:
    return isinstance(element, Ratio) or is_symbolic(element)


def _evaluate(call: Call, lowering: Lowering, inputs: list[Tensor], results: list[Tensor]) -> list[Any]:
    op, params, dtype = lowering.function, call.params, inputs[0].dtype
    if any(is_symbolic(x.size) or x.size > _MAX_TRACKED_ELEMENTS for x in (*inputs, *results)):
        raise GraphError("there are too many elements to follow symbolic sizes")
    if lowering.copied_inputs:
        return _copy_elements(call, lowering, inputs)
    function: Callable[..., Element]
    if op is binary and not params.activation:
        function = partial(_binary, params.operation, dtype if dtype.kind == "f" else inputs[1].dtype)
    elif op is unary:
        function = partial(_unary, params.operation, dtype)
    elif op is cast and params.target == DataType.BOOL:
        function = _is_true
    elif op in (cast, cast_like):
        function = partial(_cast, dtype, results[0].dtype)
    elif op is select:
        function = _select
    elif op is reduction and params.operation in _REDUCTIONS and results[0].size == 1:
        return [reduce(partial(_binary, _REDUCTIONS[params.operation], dtype), inputs[0].elements().flat)]
    else:
        raise GraphError("symbolic sizes can't be followed")
    return [np.frompyfunc(function, len(inputs), 1)(*(x.elements() for x in inputs))]


def _copy_elements(call: Call, lowering: Lowering, inputs: list[Tensor]) -> list[Any]:
    """Run the op's lowering on the indices of the elements, and look up the results."""
    elements: list[Element] = [0]  # what padding and out-of-range indices give
    index_inputs = list(inputs)
    for index, x in list(enumerate(inputs))[lowering.copied_inputs or slice(0)]:
        positions = np.arange(len(elements), len(elements) + x.size, dtype=np.int32)
        index_inputs[index] = Tensor(positions.reshape(x.shape), x.layout)
        elements += x.elements().ravel().tolist()
    if not all(x.is_constant for x in index_inputs) or _is_slice_assignment(call):
        raise GraphError("symbolic sizes choose the elements")
    returned = lowering.function(replace(call, xp=np), *index_inputs)
    return [
        [elements[position] for position in np.ravel(part.dense if isinstance(part, Tensor) else part)]
        for part in (returned if isinstance(returned, list | tuple) else [returned])
    ]


def _is_slice_assignment(call: Call) -> bool:
    return isinstance(call.params, StridedSlice) and call.params.from_type == 0 and len(call.node.inputs) == 5


def _binary(operation: Binary, dtype: np.dtype, a: Element, b: Element) -> Element:
    if operation == Binary.FLOORMOD and dtype.kind != "f":
        return _remainder(a, b)
    if not _is_symbolic_element(a) and not _is_symbolic_element(b):
        with np.errstate(all="ignore"):
            return apply_binary(operation, np.asarray(a, dtype), np.asarray(b, dtype)).item()
    if isinstance(a, Ratio | float) or isinstance(b, Ratio | float):
        return _apply_to_ratios(operation, *(Ratio(x) if is_symbolic(x) else Ratio.exact(x) for x in (a, b)))
    if operation not in _SIZE_OPERATIONS:
        raise GraphError(f"{operation} has no symbolic form")
    return _SIZE_OPERATIONS[operation](a, b)


def _apply_to_ratios(operation: Binary, a: Ratio, b: Ratio) -> Ratio:
    left, right = a.numerator * b.denominator, b.numerator * a.denominator
    denominator = a.denominator * b.denominator
    if operation in (Binary.ADD, Binary.SUB, Binary.MAXIMUM, Binary.MINIMUM):
        return Ratio(_SIZE_OPERATIONS[operation](left, right), denominator)
    if operation == Binary.MUL:
        return Ratio(a.numerator * b.numerator, denominator)
    if operation in (Binary.DIV, Binary.REALDIV, Binary.FLOORDIV) and isinstance(right, int) and right > 0:
        return Ratio(left // right) if operation == Binary.FLOORDIV else Ratio(left, right)
    raise GraphError(f"{operation} of {a} and {b} has no symbolic form")


def _unary(operation: Unary, dtype: np.dtype, x: Element) -> Element:
    if not _is_symbolic_element(x):
        with np.errstate(all="ignore"):
            return apply_unary(operation, np.asarray(x, dtype)).item()
    if operation in (Unary.NEG, Unary.SQUARE):
        return _binary(Binary.MUL, dtype, x, -1 if operation == Unary.NEG else x)
    if operation not in (Unary.FLOOR, Unary.CEIL):
        raise GraphError(f"{operation} has no symbolic form")
    if not isinstance(x, Ratio):
        return x
    return Ratio((x.numerator + (x.denominator - 1 if operation == Unary.CEIL else 0)) // x.denominator)


def _cast(source: np.dtype, target: np.dtype, x: Element) -> Element:
    if not _is_symbolic_element(x):
        return convert(np.asarray(x, source), target).item()
    if target.itemsize < 4:
        raise GraphError(f"{x} may not fit in {target}")
    if isinstance(x, Ratio):
        return x if target.kind == "f" else x.truncated()
    return Ratio(x) if target.kind == "f" else x


def _is_true(x: Element) -> bool:
    return not equal(x.numerator if isinstance(x, Ratio) else x, 0)


def _select(condition: Element, chosen: Element, otherwise: Element) -> Element:
    return chosen if _is_true(condition) else otherwise
