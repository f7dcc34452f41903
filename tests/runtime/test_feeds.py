"""Inputs that are wrong, and inputs that only look different."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, noise

import mnnjax
from mnnjax import schema as s


def identity(shape, dtype=np.float32, layout="NCHW", **options):
    b = mnnjax.GraphBuilder()
    return mnnjax.load(b.build(b.op("Identity", b.input("image", shape, dtype, layout))), **options)


FLOATS, INTEGERS = identity((2, 3)), identity((2,), np.int32)
NCHW, NHWC = identity((1, 3, 8, 8)), identity((None, None, None, 3), layout="NHWC")
VALUES = np.float32([[0, 1, 1], [1, 0, 0]])


@pytest.mark.parametrize(
    ("model", "value", "message"),
    [
        (FLOATS, np.ones((1, 2, 3)), r"takes f32\[2,3\] NCHW, but got the shape \[1, 2, 3\]"),
        (NCHW, np.ones((3, 8, 8)), "add the batch axis"),
        (NCHW, np.ones((1, 8, 8, 3)), r"move the channels with \.transpose\(0, 3, 1, 2\)"),
        (NCHW, np.ones((1, 20, 30, 3)), r"transpose\(0, 3, 1, 2\)"),
        (NHWC, np.ones((1, 3, 8, 8)), r"transpose\(0, 2, 3, 1\)"),
        (INTEGERS, np.ones(2), r"takes i32\[2\], but got float64; pass integers"),
        (INTEGERS, np.int64([1, 2**31]), "2147483648 doesn't fit"),
        (identity((2,), np.uint8), [1, -1], "-1 doesn't fit"),
        (FLOATS, np.full((2, 3), 1e300), "too large"),
        (FLOATS, VALUES * 1j, "complex"),
        (FLOATS, "photo.jpg", "values of type"),
        (FLOATS, None, "values of type object"),
        (FLOATS, [[1, 2, 3], [4]], "not an array"),
    ],
)
def test_a_wrong_array_is_explained(model, value, message):
    with pytest.raises(mnnjax.InputError, match=message):
        model(value)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, r"inputs \['image'\] are missing"),
        ({"images": VALUES}, "no input 'images'.*did you mean 'image'"),
        ({"image": VALUES, "mask": VALUES}, "no input 'mask'"),
        (VALUES, "expected a dict of arrays"),
    ],
)
def test_wrong_names_are_explained(feeds, message):
    with pytest.raises(mnnjax.InputError, match=message):
        FLOATS.run(feeds)


def test_a_tracer_is_pointed_to_the_jax_function():
    with pytest.raises(mnnjax.InputError, match="to_jax"):
        jax.jit(FLOATS)(VALUES)


def test_a_huge_input_shape_is_rejected_before_compiling():
    with pytest.raises(mnnjax.LimitError, match=r"the input 'image' needs.*tensor_bytes"):
        NHWC.compile({"image": (2**40, 2**40, 1, 3)})


@pytest.mark.parametrize(
    "value",
    [
        *(VALUES.astype(dtype) for dtype in (np.float64, np.int64, bool, ">f4", np.float16, jnp.bfloat16)),
        np.asfortranarray(VALUES),
        VALUES.repeat(2, 1)[:, ::2],
        VALUES[::-1].copy()[::-1],
        np.frombuffer(b"\0" + VALUES.tobytes(), np.float32, offset=1).reshape(2, 3),
        VALUES.tolist(),
        memoryview(VALUES),
    ],
)
def test_any_array_of_numbers_is_accepted(value):
    np.testing.assert_array_equal(FLOATS(value), VALUES)


@pytest.mark.parametrize(
    ("declared", "given"), [((1, 3, 3, 3), (1, 3, 8, 8)), ((1, 32, 32, 32), (1, 32, 5, 5))]
)
def test_another_image_size_is_not_taken_for_another_axis_order(declared, given):
    assert identity(declared)(np.ones(given)).shape == given


def flattening_sum():
    """A file that declares a batch of 1 and whose Reshape would run a larger batch's rows together."""
    b = mnnjax.GraphBuilder()
    x = b.binary("ADD", b.input("x", (1, 2, 3, 1)), b.input("z", (1, 2, 3, 1)))
    flat = b.op("Reshape", x, params=s.Reshape(dims=(1, -1)))
    return mnnjax.load(b.build(b.op("Softmax", flat, params=s.Axis(axis=-1))))


@pytest.mark.parametrize("rows_of_z", [3, 1])
def test_each_row_of_a_batch_gets_its_own_answer(rows_of_z):
    x, z = noise(3, 2, 3, 1), noise(rows_of_z, 2, 3, 1, seed=1)
    powers = np.exp(x + z).reshape(3, 6)
    assert_close(flattening_sum()(x, z), powers / powers.sum(1, keepdims=True))


def test_batches_of_different_sizes_are_rejected():
    with pytest.raises(mnnjax.Error, match=r"f32\[2,2,3,1\] and f32\[3,2,3,1\]"):
        flattening_sum()(noise(2, 2, 3, 1), noise(3, 2, 3, 1))
