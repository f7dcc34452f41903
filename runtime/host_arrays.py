"""The NumPy arrays that kernels read and write in place."""

from typing import TYPE_CHECKING, Any

import numpy as np

from mnnjax.lowering.kernels.execution.handler import HostArrays

if TYPE_CHECKING:
    import jax


class SharedArray:
    """An input that programs use without a copy, so that kernels can update it. It is 64-byte aligned."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.buffers: dict[jax.Device, jax.Array] = {}


def create_host_arrays(types: HostArrays, arrays: list[Any]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the row-major inputs that kernels read in place, and new arrays for the results they write."""
    inputs = []
    for index, (shape, dtype) in types.input_types.items():
        array = arrays[index]
        inputs.append(array := array.array if type(array) is SharedArray else np.asarray(array, dtype, "C"))
        if array.shape != shape:
            raise ValueError(f"expected an input of shape {shape}, got {array.shape}")
    return inputs, [np.empty(shape, dtype) for shape, dtype in types.result_types.values()]
