"""Scans that become the recurrent kernel, and those that must stay with XLA."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from guarded_kernels import TARGETS, run_guarded, select
from oracle import assert_close, noise

pytestmark = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)


@pytest.fixture(autouse=True)
def _split_small_launches(monkeypatch):
    monkeypatch.setattr("mnnjax.lowering.kernels.library.recurrent_cell._ROUND_CYCLES", -1_000_000)


def create_weight(unit_count, gate_count):
    return noise(unit_count, gate_count * unit_count, seed=gate_count) / unit_count**0.5


def step_lstm(multiply, hidden, cell, x):
    unit_count = hidden.shape[1]
    i, o, f, c = jnp.split(x + multiply(hidden, create_weight(unit_count, 4)), 4, 1)
    cell = jax.nn.sigmoid(i) * jnp.tanh(c) + jax.nn.sigmoid(f + 1) * cell
    return jax.nn.sigmoid(o + cell * noise(unit_count)) * jnp.tanh(cell), cell


def step_gru(multiply, hidden, _, x):
    unit_count = hidden.shape[1]
    gates = jax.nn.sigmoid(x[:, : 2 * unit_count] + multiply(hidden, create_weight(unit_count, 2)))
    update, reset = gates[:, :unit_count], gates[:, unit_count:]
    candidate = jnp.tanh(x[:, 3 * unit_count :] + multiply(reset * hidden, create_weight(unit_count, 1)))
    return candidate + update * (hidden - candidate), hidden


def step_rnn(multiply, hidden, total, x):
    unit_count = hidden.shape[1]
    hidden = jnp.maximum(x[:, :unit_count] + multiply(hidden, create_weight(unit_count, 1)), 0)
    return hidden, total + hidden


def run_layer(step, is_reverse, kernels, hidden, cell, x):
    """Return the last states, then a value of each step that is no state, in both orders."""

    def scan_step(states, item):
        states = step(kernels.matmul if kernels else jnp.matmul, *states, item)
        return states, states[0] - states[1]

    states, outputs = jax.lax.scan(scan_step, (hidden, cell), x, reverse=is_reverse)
    return jnp.concatenate([states[0][None], states[1][None], outputs, jax.lax.rev(outputs, [0])])


def create_inputs(step_count, row_count, unit_count):
    return [*noise(2, row_count, unit_count), noise(step_count, row_count, 4 * unit_count)]


def count_scans(function, inputs, target):
    return sum(each.primitive.name == "scan" for each in select(function, inputs, target)[0].eqns)


@pytest.mark.parametrize(
    ("step", "is_reverse", "sizes"),
    [
        (step_lstm, False, (4, 1, 37)),
        (step_lstm, True, (3, 7, 3)),
        (step_gru, True, (4, 2, 42)),
        (step_gru, False, (1, 5, 1)),
        (step_rnn, False, (3, 9, 72)),
    ],
)
def test_a_cell_runs_without_a_scan(target, step, is_reverse, sizes):
    function, inputs = partial(run_layer, step, is_reverse), create_inputs(*sizes)
    assert count_scans(function, inputs, target) == 0
    assert_close(run_guarded(function, inputs, target), np.array(function(None, *inputs)))


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x.T,
        lambda x: x - x.max(1, keepdims=True),
        lambda x: x * x[:, :1],
        lambda x: x.reshape(2, 8)[:, :4].reshape(2, 4).repeat(2, 0),
        jnp.sin,
    ],
)
def test_a_scan_that_mixes_units_or_has_no_formula_stays(target, mix):
    def step(multiply, *inputs):
        hidden, cell = step_lstm(multiply, *inputs)
        return mix(hidden), cell

    assert count_scans(partial(run_layer, step, False), create_inputs(3, 4, 4), target) == 1
