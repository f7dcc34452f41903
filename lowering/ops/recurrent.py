"""Recurrent layers. Inputs are projected for all steps at once, which leaves one product per step."""

from collections.abc import Sequence
from itertools import batched

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError, GraphError, UnsupportedError
from mnnjax.lowering.algorithms.formulas import clip, sigmoid
from mnnjax.lowering.algorithms.matmul import matmul
from mnnjax.lowering.control.iteration import scan_sequence
from mnnjax.lowering.interpreter import Array, Call, Tensor, batch_rules, namespace, op

_GRU_WEIGHTS = 5  # inputs per direction
# Where the gates i, o, f, c are in the two orders of Caffe's table.
_FROM_IFOC, _FROM_IFCO = [0, 2, 1, 3], [0, 3, 1, 2]


def _as_sequence(x: Tensor) -> Array:
    if x.ndim != 3:
        raise GraphError(f"expected [steps, batch, features], got {x}")
    return x.dense


def _get_initial_state(call: Call, state: Tensor | None, shape: tuple[int, int, int]) -> Array:
    """[directions, batch, units]. An omitted state is zeros."""
    call.check_size(shape)
    if state is None or state.size == 0:
        return call.xp.zeros(shape, np.float32)
    return call.xp.broadcast_to(state.dense.reshape(shape[0], -1, shape[2]), shape)


def _stack_directions(call: Call, directions: Sequence[Sequence[Array]]) -> list[Array]:
    """Each direction's outputs and last states, as [steps, directions, ...] and [directions, ...]."""
    outputs, *states = zip(*directions, strict=True)
    joined = call.xp.concatenate([output[:, None] for output in outputs], 1)
    return [joined, *(call.xp.concatenate([each[None] for each in state]) for state in states)]


def _run_layer(call: Call, x: Array, w: Array, r: Array, bias: Array, *states: Tensor | None) -> list[Array]:
    """An LSTM, with gates in the order i, o, f, c, or with one state a plain tanh layer."""
    gates = 4 if len(states) == 2 else 1
    (steps, batch, features), count, units = x.shape, w.shape[0], r.shape[-1]
    rows = (count, gates * units)
    if count not in (1, 2) or w.shape != (*rows, features) or r.shape != (*rows, units):
        raise GraphError(f"expected weights for {features} features, got {list(w.shape)} and {list(r.shape)}")
    call.flops = 2 * steps * batch * (w.size + r.size)
    initial = [_get_initial_state(call, state, (count, batch, units)) for state in states]
    xp, bias = call.xp, bias.reshape(count, gates * units)

    def run(direction: int) -> list[Array]:
        recurrent = call.prepare_weight(r[direction].T)

        def step(state: list[Array], projected: Array) -> tuple[list[Array], Array]:
            total = projected + matmul(call, state[0], recurrent)
            if gates == 1:
                hidden = xp.tanh(total)
                return [hidden], hidden
            i, o, f, c = xp.split(total, 4, -1)
            cell = sigmoid(i) * xp.tanh(c) + sigmoid(f) * state[1]
            hidden = sigmoid(o) * xp.tanh(cell)
            return [hidden, cell], hidden

        projected = matmul(call, x, call.prepare_weight(w[direction].T)) + bias[direction]
        first = [state[direction] for state in initial]
        last, outputs = scan_sequence(call, step, first, [projected], reverse=direction == 1)
        return [outputs, *last]

    return _stack_directions(call, [run(direction) for direction in range(count)])


@op("RNN", params=s.LSTM, batch_rule=batch_rules.recurrent)
def rnn(
    call: Call, x: Tensor, w: Tensor, r: Tensor, bias: Tensor, hidden: Tensor | None = None
) -> list[Array]:
    return _run_layer(call, _as_sequence(x), w.dense, r.dense, bias.dense, hidden)


@op("LSTM", params=s.LSTM, batch_rule=batch_rules.recurrent)
def lstm(call: Call[s.LSTM], x: Tensor, *inputs: Tensor) -> list[Array] | Array:
    """ONNX's form takes W, R, the summed biases and the first states. Caffe's has them in its table."""
    if len(inputs) > 1:
        w, r, bias, hidden, cell, *_ = *inputs, None, None
        if bias is None or len(inputs) > 5:
            raise GraphError(f"expected 4 to 6 inputs, got {len(inputs) + 1}")
        return _run_layer(call, _as_sequence(x), w.dense, r.dense, bias.dense, hidden, cell)
    if inputs:
        raise UnsupportedError("Caffe's second input, which marks where sequences start, is not implemented")
    if x.ndim != 4 or x.shape[2] != 1:
        raise GraphError(f"expected [batch, steps, 1, features], got {x}")
    sequence = x.dense[:, :, 0].swapaxes(0, 1)
    weight, recurrent, biases = _read_caffe_weights(call.params, x.shape[3])
    outputs = _run_layer(call, sequence, weight, recurrent, biases, None, None)[0]
    return outputs.transpose(2, 0, 1, 3)


def _read_caffe_weights(params: s.LSTM, features: int) -> list[np.ndarray]:
    """W, R and the bias in ONNX's form. Without R of its own, the table holds them all in W."""
    blobs = params.weight_input, params.weight_hidden, params.bias
    w, r, bias = (blob.float32s if blob else None for blob in blobs)
    units, order = params.output_count, _FROM_IFOC
    if w is None or units <= 0:
        raise FormatError("its weights are missing from the file")
    if r is None:
        if w.size != 4 * units * (features + units + 2):
            raise GraphError(f"expected weights for {units} units and {features} features, got {w.size}")
        w, r, packed_bias, _ = np.split(w, 4 * units * np.cumsum([features, units, 1]))
        bias, order = packed_bias if bias is None else bias, _FROM_IFCO
    bias = np.zeros_like(r[: 4 * units]) if bias is None else bias.reshape(-1, 4 * units).sum(0)
    return [array.reshape(4, units, -1)[order].reshape(1, 4 * units, -1) for array in (w, r, bias)]


@op("RNNSequenceGRU", params=s.GRU, batch_rule=batch_rules.recurrent)
def gru(call: Call[s.GRU], x: Tensor, *inputs: Tensor) -> list[Array]:
    """Per direction: the gates' weight and bias, the candidate's, and the recurrent bias. Gates are z, r."""
    count, units, sequence = 1 + call.params.bidirectional, call.params.units, _as_sequence(x)
    weights, states = inputs[: count * _GRU_WEIGHTS], inputs[count * _GRU_WEIGHTS :]
    (steps, batch, features), rows = x.shape, x.shape[2] + units
    sizes = [rows * 2 * units, 2 * units, rows * units, units, 3 * units] * count
    if units <= 0 or [weight.size for weight in weights] != sizes:
        raise GraphError(f"expected weights for {units} units and {features} features, got {list(weights)}")
    call.flops = 2 * steps * batch * count * rows * 3 * units
    initial = _get_initial_state(call, states[-1] if states else None, (count, batch, units))
    groups = enumerate(batched(weights, _GRU_WEIGHTS, strict=True))
    directions = [_run_gru(call, sequence, initial[i], i == 1, group) for i, group in groups]
    return _stack_directions(call, directions)[0 if call.params.keep_all_outputs else 1 :]


def _run_gru(
    call: Call[s.GRU], x: Array, hidden: Array, reverse: bool, weights: Sequence[Tensor]
) -> list[Array]:
    xp, features, units = call.xp, x.shape[-1], call.params.units
    gate_weight, gate_bias, weight, bias, recurrent_bias = (each.dense.reshape(-1) for each in weights)
    parts = [gate_weight.reshape(-1, 2 * units), weight.reshape(-1, units)]
    both = namespace(*parts).hstack(parts)
    biases = xp.concatenate([gate_bias + recurrent_bias[: 2 * units], bias])
    projected = matmul(call, x, call.prepare_weight(both[:features])) + biases
    linear = call.params.linear_before_reset
    matrices = [both[features:]] if linear else [both[features:, : 2 * units], both[features:, 2 * units :]]
    matrices = [call.prepare_weight(matrix) for matrix in matrices]

    def step(hidden: Array, projected: Array) -> tuple[Array, Array]:
        product = matmul(call, hidden, matrices[0])
        update, reset = xp.split(sigmoid(projected[:, : 2 * units] + product[:, : 2 * units]), 2, -1)
        if linear:
            recalled = reset * (product[:, 2 * units :] + recurrent_bias[2 * units :])
        else:
            recalled = matmul(call, reset * hidden, matrices[1]) + recurrent_bias[2 * units :]
        candidate = xp.tanh(projected[:, 2 * units :] + recalled)
        hidden = candidate + update * (hidden - candidate)
        return hidden, hidden

    last, outputs = scan_sequence(call, step, hidden, [projected], reverse)
    return [outputs, last]


@op("LSTMBlockCell", params=s.LSTMBlockCell)
def lstm_block_cell(
    call: Call[s.LSTMBlockCell],
    x: Tensor,
    cell: Tensor,
    hidden: Tensor,
    weight: Tensor,
    input_peephole: Tensor,
    forget_peephole: Tensor,
    output_peephole: Tensor,
    bias: Tensor,
) -> list[Array]:
    """TensorFlow's single step, with gates in the order i, c, f, o."""
    xp, params = call.xp, call.params
    call.flops = 2 * x.shape[0] * weight.size

    def gate(total: Array, state: Array, peephole: Tensor) -> Array:
        return sigmoid(total + state * peephole.dense if params.use_peephole else total)

    joined = xp.concatenate([x.dense, hidden.dense], 1)
    total = matmul(call, joined, call.prepare_weight(weight.dense)) + bias.dense
    i, c, f, o = xp.split(total, 4, 1)
    i, f = gate(i, cell.dense, input_peephole), gate(f + params.forget_bias, cell.dense, forget_peephole)
    candidate = xp.tanh(c)
    state = candidate * i + cell.dense * f
    if params.cell_clip > 0:
        state = clip(state, -params.cell_clip, params.cell_clip)
    o, squashed = gate(o, state, output_peephole), xp.tanh(state)
    return [i, state, f, o, candidate, squashed, squashed * o]
