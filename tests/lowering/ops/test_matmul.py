import numpy as np
import pytest
from oracle import noise
from single_op import SingleOp, assert_cases, integers, parametrize_cases

from mnnjax import schema as s


def matmul(*operands, flip="", kind=s.MatMul, **options):
    params = kind(transpose_a="a" in flip, transpose_b="b" in flip)
    return SingleOp.from_arrays(kind.__name__, *operands, params=params, **options)


def inner_product(x, bias=True, mnn_is_right=False, **options):
    weight, bias = noise(7, x[0].size), noise(7) if bias else None
    expected = x.reshape(len(x), -1).astype(float) @ weight.T + (0 if bias is None else bias)
    expected = None if mnn_is_right else expected.reshape(expected.shape + (1,) * (x.ndim - 2))
    params = s.InnerProduct(output_count=7, bias_term=int(bias is not None), weight_size=weight.size)
    return SingleOp.from_arrays(
        "InnerProduct", x, params=params, expected=expected, weight=weight, bias=bias, **options
    )


@parametrize_cases(
    matmul(noise(3, 5), noise(5, 4)),
    matmul(noise(5, 3), noise(4, 5), flip="ab", input_layout="NHWC"),
    matmul(noise(3, 5), noise(4, 5).tolist(), noise(4), flip="b"),
    matmul(noise(2, 3, 5), noise(5, 4).tolist(), noise(4)),
    matmul(noise(3, 5).tolist(), noise(2, 5, 4)),
    matmul(noise(2, 1, 3, 5), noise(3, 5, 4)),
    matmul(noise(5), noise(2, 5, 4)),
    matmul(noise(2, 3, 5), noise(5)),
    matmul(noise(5), noise(5), expected=np.dot),
    matmul(noise(3, 0), noise(0, 4), expected=np.zeros((3, 4))),
    matmul(integers(3, 5), integers(5, 4), expected=np.matmul),
    matmul(noise(2, 5, 3), noise(2, 5, 4), flip="a", kind=s.BatchMatMul),
    matmul(noise(2, 2, 3, 5), noise(2, 1, 4, 5), flip="b", kind=s.BatchMatMul),
    inner_product(noise(1, 5), mnn_is_right=True),
    inner_product(noise(3, 5)),
    inner_product(noise(3, 5), bias=False),
    inner_product(noise(3, 5, 2, 3), input_layout="NC4HW4"),
)
def test_product(case):
    assert_cases(case)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (matmul(noise(3, 5), noise(4, 4)), "inner sizes"),
        (
            SingleOp.from_arrays(
                "InnerProduct", noise(2, 5), params=s.InnerProduct(output_count=3), weight=noise(3, 4)
            ),
            "4 values",
        ),
    ],
    ids=str,
)
def test_rejected(case, message):
    case.assert_raises(message)
