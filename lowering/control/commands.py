"""While with a `Loop` table: repeats of strided copies, unary and binary ops and matrix products."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError, GraphError, UnsupportedError
from mnnjax.frontend.format.blobs import runtime_dtype
from mnnjax.frontend.schema.codes import OP_NAMES
from mnnjax.lowering.algorithms.indexing.regions import View, read, write
from mnnjax.lowering.algorithms.matmul import matmul
from mnnjax.lowering.interpreter import Array, Call, Tensor, align_operands, namespace
from mnnjax.lowering.ops.binary import apply_binary, apply_binary_op
from mnnjax.lowering.ops.raster import make_zeros
from mnnjax.lowering.ops.scatter import scatter_rows
from mnnjax.lowering.ops.unary import lower_unary

Slots = dict[int, Tensor]

_FUSED = {0: s.Binary.ADD, 1: s.Binary.SUB, 2: s.Binary.MUL}


def run_commands(call: Call[s.Loop], inputs: Sequence[Tensor]) -> list[Tensor]:
    loop = call.params
    slots = dict(zip(loop.input_indexes or (), inputs, strict=True))
    outputs = loop.output_indexes or ()
    for position, slot in enumerate(outputs):
        slots[slot] = _allocate_output(call, position)
    for command in (*loop.init_commands, *loop.commands):
        if not command.indexes or command.indexes[0] not in outputs or not slots.keys() >= {*command.indexes}:
            raise GraphError(f"a command uses the tensors {command.indexes}, but it may write only {outputs}")
    for command in loop.init_commands:
        target, *sources = command.indexes or ()
        if command.op is None:
            slots[target] = slots[target].like(call.xp.zeros_like(slots[target].data))
        else:
            into, out_of = _get_views(call, command)
            slots[target] = write(slots[target], into, read(slots[sources[0]], out_of))
    call.flops = sum(_count_flops(command) for command in loop.commands) * max(loop.loop_count, 0)
    if loop.loop_count > 0 and all(all(command.size or ()) for command in loop.commands):
        if loop.loop_count == 1 or (len(loop.commands) == 1 and _is_parallel(call, loop.commands[0])):
            for command in loop.commands:
                slots |= _run_vectorized(call, command, slots)
        else:
            slots |= _run_sequentially(call, slots)
    return [slots[slot] for slot in outputs]


def _allocate_output(call: Call[s.Loop], position: int) -> Tensor:
    extra = call.params.extra_tensors
    described = extra[position] if extra else call.graph.described.get(call.node.outputs[position])
    if described is None or described.blob is None:
        raise FormatError("the shape of its result is missing from the file")
    blob = described.blob
    return make_zeros(call, blob.dims or (), runtime_dtype(blob.dtype), blob.layout)


def _get_command_kind(command: s.RegionCommand) -> str:
    """A copy is stored as a UnaryOp without a table."""
    if command.op is None or (OP_NAMES.get(command.op.type) == "UnaryOp" and command.op.params is None):
        return "copy"
    return OP_NAMES.get(command.op.type, "op")


def _count_flops(command: s.RegionCommand) -> int:
    return {"copy": 0, "MatMul": 2}.get(_get_command_kind(command), 1) * math.prod(command.size or ())


def _get_views(call: Call, command: s.RegionCommand) -> list[View]:
    """Return the result's view, then the operands', for the first iteration."""
    sizes, params = command.size or (), command.op and command.op.params
    if not isinstance(params, s.MatMul):
        views = [View(view.offset, sizes, view.stride or ()) for view in command.views]
    else:
        rows, depth, columns = sizes

        def matrix(height: int, width: int, transposed: bool) -> View:
            return View(0, (height, width), (1, height) if transposed else (width, 1))

        matrices = (
            matrix(rows, columns, (command.views[0].stride or ())[0] == 1),
            matrix(rows, depth, params.transpose_a),
            matrix(depth, columns, params.transpose_b),
            matrix(1, columns, False),
        )
        views = [view.moved(stored.offset) for view, stored in zip(matrices, command.views, strict=False)]
    for view in views:
        call.check_size(view.sizes)
    return views[: len(command.indexes or ())]


def _list_accesses(call: Call, command: s.RegionCommand) -> list[tuple[int, View, int]]:
    """Return the slot, the view and the step per iteration of the result and of each operand."""
    return list(zip(command.indexes or (), _get_views(call, command), command.steps or (), strict=False))


def _get_index_slots(command: s.RegionCommand) -> tuple[int, ...]:
    """For each view, the tensor that holds its iteration numbers, or -1 for the counter."""
    return command.iter_indexes or (-1,) * len(command.indexes or ())


def _is_parallel(call: Call[s.Loop], command: s.RegionCommand) -> bool:
    target, *sources = command.indexes or ()
    whole = _get_views(call, command)[0].repeated(call.params.loop_count, (command.steps or ())[0])
    return target not in sources and (whole.is_distinct or _get_index_slots(command)[0] >= 0)


def _apply_command(call: Call, command: s.RegionCommand, operands: list[Tensor]) -> Tensor:
    params = command.op and command.op.params
    if _get_command_kind(command) == "copy":
        return operands[0]
    if isinstance(params, s.UnaryOp):
        return lower_unary(call, params.operation, operands[0])
    if isinstance(params, s.BinaryOp):
        lead, (a, b) = align_operands(*operands)
        return lead.like(apply_binary_op(call, params, a, b))
    if isinstance(params, s.MatMul):
        a, b, *bias = (operand.dense for operand in operands)
        shared = b.ndim == 3 and b.shape[0] == 1
        return Tensor(sum(bias, matmul(call, a, call.prepare_weight(b[0] if shared else b))))
    raise UnsupportedError(f"its {_get_command_kind(command)} command is not one that MNN runs")


def _store_result(command: s.RegionCommand, x: Tensor, view: View, value: Tensor) -> Tensor:
    if command.fuse >= 0:
        lead, (old, new) = align_operands(read(x, view), value)
        value = lead.like(apply_binary(_get_combiner(command), old, new))
    return write(x, view, value.like(value.data.astype(x.dtype)))


def _get_combiner(command: s.RegionCommand) -> s.Binary:
    if command.fuse not in _FUSED:
        raise UnsupportedError(f"a command combines results by the binary operation {command.fuse}")
    return _FUSED[command.fuse]


def _run_vectorized(call: Call[s.Loop], command: s.RegionCommand, slots: Slots) -> Slots:
    """Independent iterations become one more axis."""
    count = call.params.loop_count
    accesses, lookups = [], _get_index_slots(command)
    for (slot, view, step), lookup in zip(_list_accesses(call, command), lookups, strict=False):
        call.check_size((count, *view.sizes), slots[slot].dtype)
        indices = None if lookup < 0 else slots[lookup].dense.reshape(-1)[:count].reshape(count)
        accesses.append((slots[slot], view, step, indices))
    operands = [
        read(x, view.repeated(count, step)) if indices is None else _gather_regions(x, view, step, indices)
        for x, view, step, indices in accesses[1:]
    ]
    value, (x, view, step, indices) = _apply_command(call, command, operands), accesses[0]
    if indices is None:
        return {(command.indexes or ())[0]: _store_result(command, x, view.repeated(count, step), value)}
    return {(command.indexes or ())[0]: _scatter_regions(call, command, x, view, step, indices, value)}


def _clip_region_indices(x: Tensor, view: View, step: int, indices: Array) -> tuple[View, Array, Array]:
    """Return `view` repeated as often as fits in `x`, the clipped `indices`, and which were in bounds."""
    view.check_inside(x)
    if step <= 0:
        raise GraphError(f"expected a positive step between indexed regions, got {step}")
    count = (x.size - view.bounds[1]) // step + 1
    indices = indices.reshape(-1, *[1] * len(view.sizes))
    return view.repeated(count, step), indices.clip(0, count - 1), (indices >= 0) & (indices < count)


def _gather_regions(x: Tensor, view: View, step: int, indices: Array) -> Tensor:
    """Regions outside the tensor give zeros."""
    xp = namespace(x.data, indices)
    choices, indices, inside = _clip_region_indices(x, view, step, indices)
    if choices.is_nested:
        taken = xp.take(read(x, choices).dense, indices.reshape(-1), 0, mode="clip")
    else:
        taken = xp.take(x.dense.reshape(-1), indices * step + view.positions(xp), mode="clip")
    return Tensor(xp.where(inside, taken, x.dtype.type(0)))


def _scatter_regions(
    call: Call, command: s.RegionCommand, x: Tensor, view: View, step: int, indices: Array, value: Tensor
) -> Tensor:
    """Regions outside the tensor are dropped."""
    xp = namespace(x.data, indices, value.data)
    _, indices, inside = _clip_region_indices(x, view, step, indices)
    positions = xp.where(inside, indices * step + view.positions(xp), x.size)
    positions, values = xp.broadcast_arrays(positions, value.dense.astype(x.dtype))
    operation = s.Binary.NONE if command.fuse < 0 else _get_combiner(command)
    return scatter_rows(call, x.reshaped((x.size,)), [positions], Tensor(values), operation).reshaped(x.shape)


def _run_sequentially(call: Call[s.Loop], slots: Slots) -> Slots:
    """Iterations that depend on each other. Each command works on the spans that its views reach."""
    loop, count = call.params, call.params.loop_count
    call.count_iterations(count)
    programs = []
    for command in loop.commands:
        if max(_get_index_slots(command)) >= 0:
            raise UnsupportedError("indexed regions in iterations that depend on each other are unsupported")
        accesses = _list_accesses(call, command)
        for slot, view, step in accesses:
            view.repeated(count, step).check_inside(slots[slot])
        programs.append((command, accesses))
    flat = {slot: x.dense.reshape(-1) for slot, x in slots.items()}

    def iteration(index: Array, written: dict[int, Array]) -> dict[int, Array]:
        for command, accesses in programs:
            spans = [
                _slice_span(written.get(slot, flat[slot]), view, step and index * step)
                for slot, view, step in accesses
            ]
            value = _apply_command(call, command, [read(*span) for span in spans[1:]])
            slot, view, step = accesses[0]
            span, start = _store_result(command, *spans[0], value).data, view.bounds[0] + index * step
            if call.xp is np:
                written[slot][start : start + len(span)] = span
            else:
                written = written | {slot: jax.lax.dynamic_update_slice(written[slot], span, [start])}
        return written

    written = {slot: call.xp.array(flat[slot]) for slot in loop.output_indexes or ()}
    if call.xp is np:
        for index in range(count):
            iteration(index, written)
    else:
        written = jax.lax.fori_loop(0, count, iteration, written)
    return {slot: Tensor(x.reshape(slots[slot].shape), slots[slot].layout) for slot, x in written.items()}


def _slice_span(flat: Array, view: View, distance: Array) -> tuple[Tensor, View]:
    """Return the elements within the bounds of `view` moved by `distance`, and the view within them."""
    low, high = view.bounds
    if isinstance(distance, int):
        return Tensor(flat[low + distance : high + distance]), view.moved(-low)
    return Tensor(jax.lax.dynamic_slice(flat, [low + distance], [high - low])), view.moved(-low)
