"""The Arm Compute Library's fully connected layer, as a function of arrays."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mnnjax.frontend.errors import InputError

if TYPE_CHECKING:
    import jax


class Quantization(NamedTuple):
    """`real = scale * (quantized - zero_point)`, for uint8 values."""

    scale: float
    zero_point: int = 0


def fully_connected(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    input_quantization: tuple[float, int] | None = None,
    weight_quantization: tuple[float, int] | None = None,
    output_quantization: tuple[float, int] | None = None,
) -> jax.Array:
    """Compute `x @ weight.T + bias`. Floats are summed in float32, and uint8 is rescaled in fixed point.

    Args:
        x: float32, float16 or uint8. Its last axes are flattened to the depth of `weight`.
        weight: [outputs, depth], in the dtype of `x`.
        bias: [outputs]; int32 for uint8 inputs.
        input_quantization, weight_quantization, output_quantization: For uint8, (scale, zero point).

    Returns:
        [batch..., outputs], in the dtype of `x`.

    Raises:
        InputError: The shapes, dtypes or quantizations don't match.
    """
    import jax.numpy as jnp

    from mnnjax.lowering.interpreter.core import use_default_jax_config

    with use_default_jax_config():
        x, weight = jnp.asarray(x), jnp.asarray(weight)
        if weight.ndim != 2 or weight.dtype != x.dtype or x.dtype.name not in ("float32", "float16", "uint8"):
            raise InputError(
                "the input and a weight of rank 2 must both be float32, float16 or uint8, "
                f"got {x.dtype} and {weight.dtype} {list(weight.shape)}"
            )
        quantized, (outputs, depth) = x.dtype == np.uint8, weight.shape
        bias = jnp.zeros(outputs, np.int32) if bias is None else jnp.asarray(bias)
        if bias.shape != (outputs,) or (quantized and not jnp.issubdtype(bias.dtype, np.integer)):
            expected = "integers" if quantized else "numbers"
            raise InputError(f"the bias must be {outputs} {expected}, got {bias.dtype} {list(bias.shape)}")
        pairs = (input_quantization, weight_quantization, output_quantization)
        if any((pair is None) == quantized for pair in pairs):
            raise InputError("uint8 needs all three quantizations, and floats take none")

        batch = _get_batch_shape(x.shape, depth)
        rows = x.reshape(math.prod(batch), depth)
        if quantized:
            quantizations = [_validate_quantization(pair) for pair in pairs if pair is not None]
            result = _multiply_quantized(rows, weight, bias, *quantizations)
        else:
            result = jnp.matmul(rows.astype(np.float32), weight.T.astype(np.float32), precision="highest")
            result = (result + bias.astype(np.float32)).astype(x.dtype)
        return result.reshape(*batch, outputs)


def _get_batch_shape(shape: tuple[int, ...], depth: int) -> tuple[int, ...]:
    for rank in reversed(range(len(shape))):
        if math.prod(shape[rank:]) == depth:
            return shape[:rank]
    raise InputError(f"the last axes of an input of shape {list(shape)} don't flatten to {depth} values")


def _validate_quantization(pair: tuple[float, int]) -> Quantization:
    scale, zero_point = pair
    if not 0 < np.float32(scale) < math.inf or zero_point not in range(256):
        raise InputError(f"a scale must be positive and a zero point within 0 to 255, got {tuple(pair)}")
    return Quantization(scale, int(zero_point))


def _multiply_quantized(
    rows: Any, weight: Any, bias: Any, source: Quantization, filters: Quantization, target: Quantization
) -> Any:
    import jax.numpy as jnp

    from mnnjax.lowering.algorithms.quantized.arithmetic import to_signed
    from mnnjax.lowering.algorithms.quantized.fixed_point import requantize

    signed = to_signed(weight)
    sums = jnp.matmul(to_signed(rows), signed.T, preferred_element_type=np.int32) + bias.astype(np.int32)
    sums -= (source.zero_point - 128) * signed.sum(1, np.int32)
    sums -= (filters.zero_point - 128) * (rows.astype(np.int32) - source.zero_point).sum(1, keepdims=True)
    multiplier = np.float32(source.scale) * np.float32(filters.scale) / np.float32(target.scale)
    return requantize(sums, float(multiplier), target.zero_point)
