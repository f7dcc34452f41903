"""Post-training quantization of weights and activations."""

from collections.abc import Collection
from dataclasses import replace
from numbers import Integral
from typing import Any

from mnnjax.frontend.errors import InputError, UnsupportedError, check_name
from mnnjax.frontend.format.compression import FLOAT16_BITS
from mnnjax.frontend.graph import Graph
from mnnjax.runtime.base_model import BaseModel
from mnnjax.runtime.interface.feeds import as_names
from mnnjax.runtime.merging import merge_for_all_shapes
from mnnjax.runtime.quantize.budget import meet_error_budget
from mnnjax.runtime.quantize.calibration import METHODS, calibrate
from mnnjax.runtime.quantize.layers import Plan, Precision, Quantizer, list_layers
from mnnjax.runtime.quantize.matmuls import convert_matmuls
from mnnjax.runtime.workbench.partial_inference import iterate_feeds

# MNN's int8 kernels need the forms that the first two undo, and the last would add rounded partial sums.
_SKIPPED_RULES = ("matmul_from_conv", "grouped_conv_from_slices", "conv_before_upsampling")
_BLOCK_ALIGNMENT = 16  # MNN's kernels need it


def quantize(
    model: BaseModel,
    weight_bits: int,
    block_size: int | None,
    calibration_data: Any,
    calibration_method: str,
    nodes_to_exclude: Collection[str] | str,
    max_error: float | None,
    validation_data: Any,
) -> Graph:
    is_calibrated = calibration_data is not None
    _check_format(weight_bits, block_size, is_calibrated)
    if calibration_method not in METHODS:
        raise InputError(f"calibration_method must be one of {tuple(METHODS)}, got {calibration_method!r}")
    if max_error is None and validation_data is not None:
        raise InputError("validation_data is only used to meet max_error; pass max_error too")
    if max_error is not None and not (max_error > 0 and (is_calibrated or validation_data is not None)):
        raise InputError("max_error must be positive, and needs validation_data or calibration_data")
    if not model._graph.load().is_rewritable:
        raise UnsupportedError("the model is static or already computes in integers; use the float model")

    excluded = _find_excluded(model.graph, as_names(nodes_to_exclude))
    source = model
    if is_calibrated:  # a convolution's output is rounded, so its bias and activation must be fused first
        options = replace(model.options, skip_rules=(*model.options.skip_rules, *_SKIPPED_RULES))
        source = BaseModel(merge_for_all_shapes(model.graph, options), model.options)
    graph = source.graph if weight_bits == FLOAT16_BITS else convert_matmuls(source, excluded)
    layers = [node for node in list_layers(graph, weight_bits) if node.name not in excluded]
    if not layers:
        raise InputError("the model has no convolution or matrix product with weights to quantize")

    batches = list(iterate_feeds(model, calibration_data)) if is_calibrated else []
    float_model = BaseModel(graph, model.options)
    ranges = calibrate(float_model, layers, batches, calibration_method) if batches else {}
    quantizer = Quantizer(graph, ranges, None if block_size is None else int(block_size))
    plan: Plan = dict.fromkeys(layers, Precision(int(weight_bits), is_calibrated))
    if max_error is not None:
        batches = batches if validation_data is None else list(iterate_feeds(model, validation_data))
        plan = meet_error_budget(model, quantizer, plan, batches, max_error)
    return quantizer.apply(plan)


def _check_format(bits: int, block_size: int | None, is_calibrated: bool) -> None:
    if bits not in (*range(2, 9), FLOAT16_BITS):
        raise InputError(f"weight_bits must be 2 to 8, or 16 for float16, got {bits!r}")
    if block_size is not None:
        if not isinstance(block_size, Integral) or block_size <= 0 or block_size % _BLOCK_ALIGNMENT:
            raise InputError(f"block_size must be a positive multiple of 16, got {block_size!r}")
        if bits == FLOAT16_BITS:
            raise InputError("float16 weights have no scales; omit block_size")
    if is_calibrated and (bits != 8 or block_size):
        raise InputError("int8 activations need weight_bits=8 and no block_size; omit calibration_data")


def _find_excluded(graph: Graph, names: tuple[str, ...]) -> set[str]:
    """Return the names of the nodes that `names` identify, by their own name or an output's."""
    nodes = graph.all_nodes()
    known = {name: node.name for node in nodes for name in node.outputs} | {n.name: n.name for n in nodes}
    for name in names:
        check_name(name, known, "nodes_to_exclude: the model has no node")
    return {known[name] for name in names}
