"""Applies one lowering: in NumPy if its inputs are constants and its results are small, else on tracers."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax.frontend.errors import GraphError
from mnnjax.frontend.graph import TensorSpec
from mnnjax.frontend.schema import Binary
from mnnjax.frontend.schema.op_types import Trait
from mnnjax.lowering.control.induction import propagate_induction
from mnnjax.lowering.interpreter.call import Call, Scope
from mnnjax.lowering.interpreter.registry import Lowering
from mnnjax.lowering.interpreter.shape_arithmetic import fold_sizes, with_symbolic_sizes
from mnnjax.lowering.interpreter.sizes import is_symbolic
from mnnjax.lowering.interpreter.tensor import Array, ConstantRequiredError, Tensor

_FOLDED_ELEMENTS = 1 << 20  # a result larger than this and than the op's inputs is left to XLA
_MAX_PREDICTIONS = 4096
_SMALL_ELEMENTS = 64  # an input this small may hold sizes or axes
_ARITHMETIC = (Binary.ADD, Binary.SUB, Binary.MUL, Binary.REALDIV)
_RUNTIME_DTYPES: dict[np.dtype, Any] = {
    np.dtype(np.float64): np.float32,
    **dict.fromkeys(map(np.dtype, (np.int64, np.uint64, np.uint32, bool)), np.int32),
}


def lower(call: Call, lowering: Lowering, inputs: list[Tensor]) -> list[Tensor]:
    """Return the results of one node, with the symbolic sizes and induction variables among them."""
    if call.interpreter.on_host:
        return _run_in_fallback(call, lowering, inputs)
    if not lowering.folds:
        return _apply_lowering(call, lowering, inputs)
    if call.interpreter.shapes_only and (result := _find_unchanged_type(call, inputs)):
        return [result]
    if results := fold_sizes(call, lowering, inputs, _apply_in_numpy):
        return results
    results = with_symbolic_sizes(call, lowering, inputs, _fold_or_trace(call, lowering, inputs))
    return propagate_induction(call, lowering, inputs, results, lower)


def _find_unchanged_type(call: Call, inputs: list[Tensor]) -> Tensor | None:
    """Infer float arithmetic from an input that has its result's type. Symbolic sizes are slow to trace."""
    is_elementwise = call.node.has(Trait.ACTIVATION) or (
        call.node.op == "BinaryOp" and call.params.operation in _ARITHMETIC and not call.params.activation
    )
    if not is_elementwise or not call.interpreter.bind_size or any(x.dtype != np.float32 for x in inputs):
        return None
    lead = max(inputs, key=lambda x: x.ndim)
    pairs = (pair for x in inputs for pair in zip(x.shape[::-1], lead.shape[::-1], strict=False))
    is_unchanged = is_symbolic(*lead.shape) and all(size in (1, lead_size) for size, lead_size in pairs)
    return lead.like(lead.data) if is_unchanged else None


def _fold_or_trace(call: Call, lowering: Lowering, inputs: list[Tensor]) -> list[Tensor]:
    """Fold an op on constants, unless its results would be large."""
    is_abstract = call.interpreter.shapes_only or call.interpreter.traced_weights
    if (call.node.weights and inputs and is_abstract) or not all(tensor.is_constant for tensor in inputs):
        return _apply_lowering(call, lowering, inputs)
    max_size = min(_FOLDED_ELEMENTS, call.options.limits.tensor_bytes // 4)
    if _get_max_result_size(lowering, inputs) > max_size:
        allowed = max(max_size, sum(tensor.size for tensor in inputs))
        specs, unread = _predict_specs(call, lowering, inputs)
        sizes = [math.prod(spec.shape or ()) for spec in specs]
        if not all(isinstance(size, int) and size <= allowed for size in sizes):
            return _apply_lowering(call, lowering, _map_inputs(inputs, unread, jnp.asarray))
    return _apply_in_numpy(call, lowering, inputs)


def _run_in_fallback(call: Call, lowering: Lowering, inputs: list[Tensor]) -> list[Tensor]:
    """Apply the lowering in NumPy, but raise LimitError before it allocates a result that is too large."""
    if lowering.folds and _get_max_result_size(lowering, inputs) > call.options.limits.tensor_bytes // 4:
        specs, _ = _predict_specs(call, lowering, inputs)
        for spec in specs:
            call.check_size(spec.shape or (), spec.dtype)
        if len(specs) == len(call.node.outputs) > 0 and all(0 in (spec.shape or ()) for spec in specs):
            return [Tensor(np.zeros(spec.shape or (), spec.dtype), spec.layout) for spec in specs]
    return [_remove_padding(result) for result in _apply_in_numpy(call, lowering, inputs)]


def _predict_specs(call: Call, lowering: Lowering, inputs: list[Tensor]) -> tuple[list[TensorSpec], set[int]]:
    """Memoize `_infer_result_specs` for nodes that differ only in their names, since a trace is slow."""
    node, attributes = call.node, repr(call.params)
    is_unique = node.weights or call.graph.static or "array(" in attributes
    key = (
        node if is_unique else (node.op, attributes, node.layout, len(node.outputs)),
        *((x.spec, x.size <= _SMALL_ELEMENTS and x.dense.tobytes()) for x in inputs),
    )
    if prediction := call.interpreter.predictions.get(key):
        return prediction
    specs, unread = _infer_result_specs(call, lowering, inputs)
    if all(x.size <= _SMALL_ELEMENTS or index in unread for index, x in enumerate(inputs)):
        if len(call.interpreter.predictions) >= _MAX_PREDICTIONS:
            call.interpreter.predictions.clear()
        call.interpreter.predictions[key] = specs, unread
    return specs, unread


def _infer_result_specs(
    call: Call, lowering: Lowering, inputs: list[Tensor]
) -> tuple[list[TensorSpec], set[int]]:
    """Return the results' types, found without computing them, and the inputs whose values didn't matter.

    There are no types for an op that can run only in NumPy.
    """
    abstract_call = replace(call, interpreter=call.interpreter.abstract(), xp=jnp)
    unread = set(range(len(inputs)))
    specs: list[TensorSpec] = []

    def trace() -> None:
        given = _map_inputs(inputs, unread, lambda data: jnp.empty(data.shape, data.dtype))
        try:
            results = _apply_lowering(replace(abstract_call, scope=Scope()), lowering, given)
            specs.extend(x.spec for x in results if x.valid_row_count is None)
        except ConstantRequiredError as error:
            if unread:
                unread.difference_update({find_required_input(error, given)} & unread or set(unread))
                trace()
        except IndexError, TypeError, ValueError:  # JAX rejects some empty arrays that NumPy takes
            if all(x.size for x in inputs):
                raise

    jax.eval_shape(trace)
    return specs, unread


def find_required_input(error: ConstantRequiredError, inputs: list[Tensor]) -> int | None:
    """Return the index of the input whose value the op requires."""
    return next((i for i, x in enumerate(inputs) if error.tensor and x.data is error.tensor.data), None)


def _get_max_result_size(lowering: Lowering, inputs: list[Tensor]) -> float:
    """Return an upper bound on the element count of a result."""
    return math.inf if lowering.grows else math.prod(max(x.size, 2) for x in inputs)


def _map_inputs(inputs: list[Tensor], indices: set[int], change: Callable[[Array], Array]) -> list[Tensor]:
    return [replace(x, data=change(x.data)) if i in indices else x for i, x in enumerate(inputs)]


def _apply_in_numpy(call: Call, lowering: Lowering, inputs: list[Tensor]) -> list[Tensor]:
    call.xp = np
    with np.errstate(all="ignore"):
        return _apply_lowering(call, lowering, inputs)


def _apply_lowering(call: Call, lowering: Lowering, inputs: list[Tensor]) -> list[Tensor]:
    returned = lowering.function(call, *inputs)
    values = returned if isinstance(returned, list | tuple) else [returned]
    if len(values) < len(call.node.outputs):
        raise GraphError(f"the file lists {len(call.node.outputs)} outputs, but the op has {len(values)}")
    layout = inputs[0].layout if inputs else call.node.layout
    tensors = [value if isinstance(value, Tensor) else Tensor(value, layout) for value in values]
    return list(map(_canonicalize, tensors[: len(call.node.outputs)]))


def _canonicalize(tensor: Tensor) -> Tensor:
    """Return `tensor` in one of MNN's dtypes, without padding rows if it is a constant."""
    data = np.asarray(tensor.data) if isinstance(tensor.data, np.generic) else tensor.data
    if data.dtype in _RUNTIME_DTYPES:
        data = data.astype(_RUNTIME_DTYPES[data.dtype])
    if data is not tensor.data:
        tensor = replace(tensor, data=data)
    has_constant_count = isinstance(tensor.valid_row_count, int | np.ndarray | np.generic)
    return _remove_padding(tensor) if tensor.is_constant and has_constant_count else tensor


def _remove_padding(tensor: Tensor) -> Tensor:
    """Return `tensor` as a NumPy array of only its valid rows."""
    if tensor.valid_row_count is None and tensor.is_constant:
        return tensor
    constant = Tensor(np.asarray(tensor.data), tensor.layout, tensor.order)
    if (count := tensor.valid_row_count) is None:
        return constant
    return Tensor(constant.dense.take(np.arange(int(count)), tensor.row_axis), tensor.layout)
