"""Converts an ONNX model, and verifies the result against ONNX's reference implementation."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mnnjax.frontend.errors import Error, InputError, UnsupportedError
from mnnjax.runtime.converter.process import run_converter
from mnnjax.runtime.model import Model
from mnnjax.runtime.workbench import formats
from mnnjax.runtime.workbench.compare import compare_source_tensors
from mnnjax.runtime.workbench.metrics import ErrorSums
from mnnjax.runtime.workbench.onnx_reference import OnnxReference
from mnnjax.runtime.workbench.partial_inference import prepare_feeds

Arrays = Mapping[str, np.ndarray]

_EXACT_GELU = ("--useGeluApproximation", "0")
_NATIVE_RNN = "--useOriginRNNImpl"
_TOLERANCE = 1e-3
_QUANTIZED_TOLERANCE = 0.05  # values near a tie round either way
_SAMPLE_LENGTH = 2  # of a dynamic first axis; 1 would hide faults across a batch or a sequence


def convert_onnx(source: Path, verify: bool, feeds: Any, tolerance: float | None) -> Model:
    reference = OnnxReference(source)
    nodes = list(_walk_nodes(reference.model.graph))
    if verify:
        _check_dilated_pools(nodes)
    is_recurrent = any(node.op_type in ("GRU", "LSTM") for node in nodes)
    model = run_converter(source, "ONNX", [*_EXACT_GELU, *[_NATIVE_RNN] * is_recurrent])
    if verify:
        is_quantized = any("Quantize" in node.op_type or "QLinear" in node.op_type for node in nodes)
        default_tolerance = _QUANTIZED_TOLERANCE if is_quantized else _TOLERANCE
        _verify(model, reference, feeds, default_tolerance if tolerance is None else tolerance)
    return model


def _walk_nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _walk_nodes(attribute.g)


def _describe(node: Any) -> str:
    return f"{node.op_type} {node.name or node.output[0]!r}"


def _check_dilated_pools(nodes: list[Any]) -> None:
    for node in nodes:
        dilations = [size for each in node.attribute if each.name == "dilations" for size in each.ints]
        if node.op_type.endswith("Pool") and max(dilations, default=1) > 1:
            raise UnsupportedError(f"MNN's converter drops the dilations {dilations} of {_describe(node)}")


def _verify(model: Model, reference: OnnxReference, feeds: Any, tolerance: float) -> None:
    try:
        feeds, expected = _evaluate_samples(model, reference, feeds)
    except UnsupportedError as error:
        raise UnsupportedError(
            f"can't verify the conversion: {error}. Pass real inputs as feeds, or turn verification off"
        ) from None
    outputs = [output.name for output in reference.model.graph.output if output.name in expected]
    try:
        actual = model.run(feeds, outputs)
    except Error as error:
        raise UnsupportedError(
            f"the converted model fails on inputs that its source accepts: {error}"
        ) from None
    for name in outputs:
        sums = ErrorSums()
        sums.add(actual[name], expected[name])
        if (row := sums.summarize() | {"tensor": name})["relative"] > tolerance:
            first = compare_source_tensors(model, [(feeds, expected)], tolerance).first or row
            cause = first["mismatch"] or f"relative error {formats.error(first['relative'])}"
            raise UnsupportedError(
                f"MNN's converter changed the model: the first tensor that differs is {first['tensor']!r}, "
                f"from {_describe(reference.producers[first['tensor']])}, with {cause}"
            )


def _evaluate_samples(model: Model, reference: OnnxReference, feeds: Any) -> tuple[Arrays, Arrays]:
    """Return `feeds`, or by default the first noise that gives finite outputs, and the source's tensors."""
    if feeds is not None:
        feeds = prepare_feeds(model, feeds)
        return feeds, reference.evaluate(feeds)
    unit_noise = model.sample_feeds()
    shapes = {name: array.shape for name, array in unit_noise.items()}
    for name, tensor_type in reference.inputs.items():
        if name in shapes and tensor_type.shape.dim and tensor_type.shape.dim[0].dim_value <= 0:
            shapes[name] = (_SAMPLE_LENGTH, *shapes[name][1:])
    longer = model.sample_feeds(shapes)
    signed = {name: 4 * x - 2 if x.dtype.kind == "f" else x for name, x in longer.items()}
    for candidate in (signed, longer):
        try:
            tensors = reference.evaluate(candidate)
        except UnsupportedError, InputError:
            continue
        if all(np.isfinite(tensors.get(output.name, 0)).all() for output in reference.model.graph.output):
            return candidate, tensors
    return unit_noise, reference.evaluate(unit_noise)
