"""Layers that MNN's LLM exporter fuses, lowered as the ops they were made from."""

from collections.abc import Callable, Sequence
from typing import Any

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError, GraphError
from mnnjax.frontend.format.weights import extract_weights
from mnnjax.lowering.interpreter import Call, Tensor, align_operands, op
from mnnjax.lowering.ops.binary import apply_binary
from mnnjax.lowering.ops.convolution import convolution
from mnnjax.lowering.ops.normalization import layer_norm


def _lower_sublayer(call: Call, kind: str, function: Callable[..., Any], table: Any, *inputs: Tensor) -> Any:
    """Lower a table within the node's as an op of its own."""
    if table is None:
        raise FormatError(f"its {kind} is missing from the file")
    part = call.as_op(kind, *extract_weights(kind, table, _no_external_parts))
    results = function(part, *inputs)
    call.flops = (call.flops or 0) + (part.flops or 0)
    return results


def _no_external_parts(ranges: Sequence[int]) -> list:
    raise FormatError("its external weights were not loaded")


def _apply_gate(values: Tensor, gate: Tensor) -> Tensor:
    lead, operands = align_operands(values.reshaped(gate.shape), gate)
    return lead.like(apply_binary(s.Binary.MUL_SILU, *operands)).with_layout(gate.layout)


@op("FusedLinear", params=s.FusedLinear)
def fused_linear(call: Call[s.FusedLinear], x: Tensor, hidden: Tensor | None = None) -> list[Tensor]:
    """Projections of one input. With a norm, of `x + hidden` normalized; the sum is the last result."""
    params, residual = call.params, []
    if params.has_norm != (hidden is not None):
        expected_count, input_count = 1 + params.has_norm, len(call.node.inputs)
        raise GraphError(f"has_norm={params.has_norm} requires {expected_count} inputs, got {input_count}")
    if params.silu_mul and len(params.convolutions) != 2:
        raise GraphError(f"silu_mul=True requires 2 convolutions, got {len(params.convolutions)}")
    if hidden is not None:
        *residual, x = _lower_sublayer(call, "LayerNorm", layer_norm, params.norm, x, hidden)
    results = [_lower_sublayer(call, "Convolution", convolution, table, x) for table in params.convolutions]
    return [*([_apply_gate(results[1], results[0])] if params.silu_mul else results), *residual]


@op("GatedRMSNorm", params=s.LayerNorm)
def gated_norm(call: Call[s.LayerNorm], x: Tensor, gate: Tensor) -> Tensor:
    """`norm(x) * silu(gate)`, in the gate's shape."""
    normalized = layer_norm(call, x)
    assert isinstance(normalized, Tensor)
    return _apply_gate(normalized, gate)
