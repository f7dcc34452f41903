"""Arithmetic on sizes, which may be symbolic. It imports no JAX, so that a warm start needs none."""

from typing import Any


def ceil_div(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def compute_dilated_size(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1
