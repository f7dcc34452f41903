"""Moves weights between MNN's parameter tables and `Node.weights`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakSet

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError, GraphError
from mnnjax.frontend.format import encodings
from mnnjax.frontend.format.blobs import DATA_FIELDS, blob_weight, data_type_of, runtime_dtype, to_blob
from mnnjax.frontend.graph import Node, Weight
from mnnjax.frontend.io.derivation import derive

# Reads (offset, size, size, ...) from the weight file and gives one byte array per size.
ExternalReader = Callable[[Sequence[int]], list[np.ndarray]]

_MAX_PARTS = 4  # a quantized convolution's: buffer, scales, bias, index

# The fields that are weights, in the order of their parts in an external file.
WEIGHT_FIELDS: dict[type, tuple[str, ...]] = {
    s.Convolution2D: ("weight", "bias"),
    s.Convolution3D: ("weight", "bias"),
    s.InnerProduct: ("weight", "bias"),
    s.Scale: ("scale", "bias"),
    s.PRelu: ("slope",),
    s.LayerNorm: ("gamma", "beta"),
    s.GroupNorm: ("gamma", "beta"),
    s.BatchNorm: ("slope", "mean", "variance", "bias"),
    s.Normalize: ("scale",),
}


# Tables that a Weight decodes. Beside any other Weight they are stale, unlike a table that was just assigned.
_DECODED_TABLES: WeakSet[s.PackedWeights] = WeakSet()


@dataclass(frozen=True)
class _PackedLoader:
    packed: s.PackedWeights
    shape: tuple[int, ...]

    def __call__(self) -> np.ndarray:
        return derive(encodings.decode, self.packed)[: math.prod(self.shape)].reshape(self.shape)


def read_packed_weight(op: str, params: s.Convolution2D) -> Weight:
    """Return the weight that decodes `params.packed`."""
    assert params.packed is not None
    count, encoding = encodings.read_weight_header(params.packed)
    shape = _resolve_shape(count, _get_kernel_dims(op, params))
    _DECODED_TABLES.add(params.packed)
    return Weight(shape, np.dtype(np.float32), _PackedLoader(params.packed, shape), encoding)


def synchronize_weights(node: Node) -> Node:
    """Return `node` with `weights` and `params.packed` in agreement, after either one was replaced."""
    if not all(isinstance(weight, Weight) for weight in node.weights.values()):
        node = replace(node, weights={name: as_weight(value) for name, value in node.weights.items()})
    params, weight = node.params, node.weights.get("weight")
    if not isinstance(params, s.Convolution2D) or weight is None:
        return node
    if _has_data(params.packed) and params.packed not in _DECODED_TABLES:
        return replace(node, weights={**node.weights, "weight": read_packed_weight(node.op, params)})
    dims = _get_kernel_dims(node.op, params)
    matches = all(dim in (None, size) for dim, size in zip(dims, weight.shape, strict=False))
    if len(weight.shape) == len(dims) and not matches:
        raise GraphError(f"its attributes expect a weight of shape {list(dims)}, got {list(weight.shape)}")
    if weight.packed is (params.packed if _has_data(params.packed) else None):
        return node
    if node.op.endswith("Int8"):
        raise GraphError("it computes in int8, so its weight can't be replaced; replace the node")
    return replace(node, params=replace(params, packed=weight.packed, sparse=None))


def as_weight(value: Any) -> Weight:
    """Return a copy of an array-like `value` as a Weight, in the dtype that MNN computes with."""
    if isinstance(value, Weight):
        return value
    array = np.asarray(value)
    return Weight.of(array.astype(runtime_dtype(data_type_of(array.dtype))))


def extract_weights(op: str, params: Any, read_external: ExternalReader) -> tuple[Any, dict[str, Weight]]:
    """Return `params` without its weights, and the weights. Compressed data stays in `params.packed` too."""
    if isinstance(params, s.Blob):
        parts = _read_external_parts(params, read_external)
        weight = blob_weight(params, parts[0] if parts else None)
        return replace(params, external=None, **DATA_FIELDS), {"value": weight}
    params, fields = _read_external_weights(params, read_external), WEIGHT_FIELDS.get(type(params))
    if not fields:
        return params, {}
    arrays = {name: getattr(params, name) for name in fields}
    if isinstance(params, s.Convolution2D) and params.bias is not None and params.common.output_count > 0:
        arrays["bias"] = params.bias[: params.common.output_count]  # some tools pad it to whole blocks
    weights = {name: Weight.of(array) for name, array in arrays.items() if array is not None and array.size}
    if isinstance(params, s.Convolution2D) and _has_data(params.packed):
        weights["weight"] = read_packed_weight(op, params)
    elif "weight" in weights:
        shape = _resolve_shape(weights["weight"].size, _get_kernel_dims(op, params))
        weights["weight"] = Weight.of(arrays["weight"][: math.prod(shape)].reshape(shape))
    return replace(params, **dict.fromkeys(fields)), weights


def inline_weights(params: Any, weights: Mapping[str, Weight]) -> Any:
    """The inverse of `extract_weights`: a table that holds the weights itself."""
    if isinstance(params, s.Blob):
        return to_blob(weights["value"].load(), params.layout)
    stays_packed = isinstance(params, s.Convolution2D) and _has_data(params.packed)
    arrays = {name: w.load() for name, w in weights.items() if not (stays_packed and name == "weight")}
    return replace(params, **arrays) if arrays else params


def _has_data(packed: s.PackedWeights | None) -> bool:
    return packed is not None and any(a is not None and a.size for a in (packed.buffer, packed.index))


def _read_external_parts(params: Any, read_external: ExternalReader) -> list[np.ndarray]:
    extent = getattr(params, "external", None) or ()
    return read_external(extent[: 1 + _MAX_PARTS]) if len(extent) >= 2 else []


def _read_external_weights(params: Any, read_external: ExternalReader) -> Any:
    """Return the table with its external data, and that of its nested layers, as views of the weight file."""
    if isinstance(params, s.FusedLinear):
        convolutions = tuple(_read_external_weights(layer, read_external) for layer in params.convolutions)
        norm = _read_external_weights(params.norm, read_external)
        return replace(params, convolutions=convolutions, norm=norm)
    if isinstance(params, s.RoPE):
        q_norm = _read_external_weights(params.q_norm, read_external)
        k_norm = _read_external_weights(params.k_norm, read_external)
        return replace(params, q_norm=q_norm, k_norm=k_norm)
    parts = _read_external_parts(params, read_external)
    if not parts:
        return params

    def view_as(part: np.ndarray, dtype: str) -> np.ndarray | None:
        if len(part) % np.dtype(dtype).itemsize:
            raise FormatError(f"expected external data of type {dtype}, got {len(part)} bytes")
        return part.view(dtype) if len(part) else None

    packed = getattr(params, "packed", None)
    if packed is None:
        fields = WEIGHT_FIELDS[type(params)]
        arrays = {name: view_as(part, "<f4") for name, part in zip(fields, parts, strict=False)}
        return replace(params, external=None, **arrays)
    buffer, alpha, bias, index = [*parts, *[np.zeros(0, np.uint8)] * _MAX_PARTS][:_MAX_PARTS]
    half = packed.scale_storage == s.ScaleStorage.FP16
    scales = {"alpha_fp16": view_as(alpha, "<u2")} if half else {"alpha": view_as(alpha, "<f4")}
    packed = replace(packed, buffer=view_as(buffer, "i1"), index=view_as(index, "<u4"), **scales)
    return replace(
        params, external=None, packed=packed, bias=view_as(bias, "<f4") if len(bias) else params.bias
    )


def _get_kernel_dims(op: str, params: Any) -> tuple[int | None, ...]:
    """Return the weight's shape, with None for the dimension that follows from its size."""
    if isinstance(params, s.InnerProduct):
        return params.output_count, None
    common = params.common
    is_3d = isinstance(params, s.Convolution3D)
    window = (common.kernels or ()) if is_3d else (common.kernel_y, common.kernel_x)
    if op == "DeconvolutionDepthwise":
        return None, 1, *window
    if op == "ConvolutionDepthwise":
        return common.output_count, 1, *window
    if op in ("Deconvolution", "ConvTranspose3D"):
        return None, common.output_count // max(common.group, 1), *window
    return common.output_count, None, *window


def _resolve_shape(size: int, dims: tuple[int | None, ...]) -> tuple[int, ...]:
    """Fill in the None in `dims`. As in MNN, weights past the last complete kernel are padding."""
    fixed = [dim for dim in dims if dim is not None]
    if min(fixed) <= 0 or size < math.prod(fixed):
        raise FormatError(f"{size} weights don't fill a kernel of shape {list(dims)}")
    return tuple(size // math.prod(fixed) if dim is None else dim for dim in dims)
