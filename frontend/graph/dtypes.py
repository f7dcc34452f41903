"""Infers tensor dtypes from op types alone, without shapes or JAX."""

from collections.abc import Container, Mapping

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import UnsupportedError
from mnnjax.frontend.format.blobs import runtime_dtype
from mnnjax.frontend.graph import Graph, Node
from mnnjax.frontend.schema.op_types import Trait

_COMPARISONS = {"GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "EQUAL", "NOT_EQUAL"}


def infer_dtypes(graph: Graph, quantized: Container[str] = ()) -> dict[str, str]:
    """Return each tensor's dtype name. Tensors in `quantized` have quantization info and stay float32."""
    dtypes = {name: spec.dtype.name for name, spec in graph.inputs.items()}
    for node in graph.nodes:
        dtypes |= {name: infer_dtype(node, i, dtypes, quantized) for i, name in enumerate(node.outputs)}
    return dtypes


def infer_dtype(node: Node, index: int, dtypes: Mapping[str, str], quantized: Container[str] = ()) -> str:
    """Return the dtype name of output `index` of `node`, given the `dtypes` of its inputs."""
    params = node.params
    if "value" in node.weights:
        return node.weights["value"].dtype.name
    if isinstance(params, s.Cast):
        try:
            return runtime_dtype(params.target).name
        except UnsupportedError:  # the lowering reports it, with the node
            return ""
    if isinstance(params, s.Convolution2D):
        to_float = params.int8 is not None and params.int8.output_dtype == s.DataType.FLOAT
        stays_int8 = node.op.endswith("Int8") and node.outputs[index] not in quantized
        return "int8" if stays_int8 and not to_float else "float32"
    if node.op == "DynamicQuant":
        return "float32" if index else "int8"
    if (index and node.has(Trait.INDEX_OUTPUTS)) or getattr(params, "operation", None) in _COMPARISONS:
        return "int32"
    if isinstance(dtype := node.op_type.dtype, str):
        return dtype
    return dtypes.get(node.inputs[dtype], "float32") if dtype < len(node.inputs) else "float32"
