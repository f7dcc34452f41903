"""Lowerings and merge rules that users register."""

from contextlib import suppress
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from oracle import noise
from workbench_models import network, with_custom_op

import mnnjax
from mnnjax import GraphBuilder
from mnnjax.frontend.format.saving import serialize

X = noise(2, 3)


@pytest.fixture(autouse=True)
def unregistered():
    yield
    for name in ("Mystery", "ReLU", "Scale", "wrong_rule"):
        with suppress(mnnjax.InputError):
            mnnjax.unregister(name)


@pytest.mark.parametrize("op", ["Extra", "Plugin"])
def test_a_model_loaded_before_sees_each_change(op):
    model = with_custom_op(op, gain=3.0)
    with pytest.raises(mnnjax.UnsupportedError, match="Mystery"):
        model(X)
    for function in (jnp.sin, jnp.cos):
        mnnjax.op("Mystery")(lambda x, *, gain, function=function: gain * function(x))
        np.testing.assert_allclose(model(X), 3 * function(np.maximum(X, 0)) + 1, rtol=1e-6)
    assert model.outputs["y"].shape == (2, 3)
    mnnjax.unregister("Mystery")
    with pytest.raises(mnnjax.UnsupportedError, match="Mystery"):
        model(X)


def test_an_attribute_is_never_ignored():
    mnnjax.op("Mystery")(lambda x: x)
    with pytest.raises(mnnjax.UnsupportedError, match=r"'custom'.*attributes \['gain'\]"):
        with_custom_op(gain=3.0)(X)


def test_replacing_a_built_in_op_bypasses_the_disk_cache(cache):
    b = GraphBuilder()
    data = serialize(b.build(b.op("ReLU", b.input("x", (2, 3))), b.op("ReLU", X)))
    mnnjax.load(data)(X)
    mnnjax.op("ReLU")(lambda x: -x)
    np.testing.assert_array_equal(mnnjax.load(data)(X), [-X, -X])  # the second is folded
    mnnjax.unregister("ReLU")
    np.testing.assert_array_equal(mnnjax.load(data)(X), [X.clip(0)] * 2)


def test_no_built_in_rule_merges_a_replaced_op_away():
    b = GraphBuilder()
    conv = b.conv(b.input("x", (1, 2, 3, 3)), noise(2, 2, 1, 1), name="conv")
    model, x = mnnjax.load(b.build(b.op("ReLU", conv))), noise(1, 2, 3, 3)
    expected = model.run({"x": x}, "conv")["conv"]
    mnnjax.op("ReLU")(lambda x: -x)
    np.testing.assert_allclose(model(x), -expected, rtol=1e-6)
    mnnjax.unregister("ReLU")
    assert [row["rule"] for row in model.explain()["fired"]] == ["activation_into_conv"]


def test_weights_arrive_as_keywords():
    model = network().cut("a", "scale")
    expected = model(x := noise(1, 6, 8, 8))
    mnnjax.op("Scale")(lambda x, *, scale, bias: 2 * (x * scale[:, None, None] + bias[:, None, None]))
    np.testing.assert_allclose(model(x), 2 * expected, rtol=1e-5, atol=1e-6)


def test_compare_catches_a_wrong_rule():
    model = network()
    before = model(x := noise(1, 6, 8, 8))

    @mnnjax.rule("Convolution")
    def wrong_rule(graph, node):
        return [replace(node, op="TanH", params=None, weights={})] if node.name == "c" else None

    assert not np.allclose(model(x), before)
    assert model.compare(model.variant(skip_rules="wrong_rule"), x).first["op"] == "c"
    mnnjax.unregister("wrong_rule")
    np.testing.assert_array_equal(model(x), before)
