"""Static models hold loops that update a tensor in place. Here each update becomes a new tensor."""

import math
from dataclasses import replace

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError
from mnnjax.frontend.schema.codes import OP_CODES


def remove_in_place_updates(net: s.Net) -> s.Net:
    """Return `net` with each in-place loop writing to a copy, which takes the tensor's name."""
    if not any(isinstance(op.params, s.Loop) for op in net.ops):
        return net
    names, described = list(net.tensor_names), {entry.index: entry for entry in net.described}
    latest: dict[int, int] = {}  # each tensor written so far, and the index of its present value
    ops = []
    for op in net.ops:
        inputs, outputs = [latest.get(i, i) for i in op.inputs or ()], list(op.outputs or ())
        if isinstance(op.params, s.Loop):
            loop, slots = _merge_aliased_slots(op.params, op)
            written = {(command.indexes or (-1,))[0] for command in (*loop.init_commands, *loop.commands)}
            outputs = list(dict.fromkeys((*outputs, *(i for i in slots if slots[i] in written))))
            reads = {slots[i]: latest.get(i, i) for i in op.inputs or () if i not in outputs}
            copies, free_slot = [], max(loop.tensor_count, *(slot + 1 for slot in slots.values()), 0)
            for index in (index for index in outputs if index in latest):
                blob = described.get(index, s.TensorDescribe()).blob
                if blob is None or not 0 <= index < len(names):
                    raise FormatError(f"the shape of the tensor that the loop {op.name!r} updates is missing")
                copies.append(_make_copy_command(free_slot, slots[index], math.prod(blob.dims or ())))
                old = reads[free_slot] = latest[index]
                latest[index], free_slot = len(names), free_slot + 1
                described[len(names)] = replace(described[index], index=len(names), regions=())
                names.append(names[old])
                names[old] = ""
            inputs = list(reads.values())
            loop = replace(
                loop,
                tensor_count=free_slot,
                input_indexes=tuple(reads),
                output_indexes=tuple(slots[index] for index in outputs),
                init_commands=(*copies, *loop.init_commands),
            )
            op, outputs = replace(op, params=loop), [latest.setdefault(index, index) for index in outputs]
        else:
            latest |= {index: index for index in outputs}
        ops.append(replace(op, inputs=tuple(inputs), outputs=tuple(outputs)))
    return replace(net, ops=tuple(ops), tensor_names=tuple(names), described=tuple(described.values()))


def _merge_aliased_slots(loop: s.Loop, op: s.Op) -> tuple[s.Loop, dict[int, int]]:
    """Return the loop with one slot for a tensor that had several, and each tensor's slot."""
    tensors = (*(op.inputs or ()), *(op.outputs or ()))
    given = (*(loop.input_indexes or ()), *(loop.output_indexes or ()))
    if len(tensors) != len(given):
        raise FormatError(f"the loop {op.name!r} has {len(given)} slots for {len(tensors)} tensors")
    slots = dict(zip(tensors, given, strict=True))
    chosen = {slot: slots[tensor] for tensor, slot in zip(tensors, given, strict=True)}

    def renumber_slots(command: s.RegionCommand) -> s.RegionCommand:
        indexes = tuple(chosen.get(slot, slot) for slot in command.indexes or ())
        lookups = command.iter_indexes and tuple(chosen.get(slot, slot) for slot in command.iter_indexes)
        return replace(command, indexes=indexes, iter_indexes=lookups)

    commands, init_commands = (tuple(map(renumber_slots, x)) for x in (loop.commands, loop.init_commands))
    return replace(loop, commands=commands, init_commands=init_commands), slots


def _make_copy_command(source: int, target: int, count: int) -> s.RegionCommand:
    whole = s.View(stride=(count, count, 1))
    return s.RegionCommand(
        op=s.Op(type=OP_CODES["UnaryOp"]), size=(1, 1, count), indexes=(target, source), views=(whole, whole)
    )
