"""Writes `.mnn` files table by table, including ones that `GraphBuilder` would never make."""

import numpy as np

from mnnjax import schema as s
from mnnjax.frontend.format.writer import write
from mnnjax.frontend.schema.codes import OP_CODES, params_code


def op(kind, inputs, outputs, params=None, **fields):
    fields = {"type": OP_CODES.get(kind, kind), "params_type": params_code(kind, params)} | fields
    return s.Op(inputs=inputs, outputs=outputs, params=params, **fields)


def input_op(*dims, index=0, layout="NCHW"):
    return op("Input", None, (index,), s.Input(dims=dims, layout=s.Layout(layout)))


def negate(source, target):
    return op("UnaryOp", (source,), (target,), s.UnaryOp(operation=s.Unary.NEG))


def net(*ops, names=("x", "y"), **fields):
    return write(s.Net(ops=ops, tensor_names=tuple(names), **fields))


def convolution(channels=4, outputs=4, kind="Convolution", path="", common=None, **fields):
    """A file with one 1x1 convolution from `x` to `y`, whose table has `fields`."""
    common = s.ConvCommon(**{"input_count": channels, "output_count": outputs} | (common or {}))
    params = s.Convolution2D(**{"common": common, "bias": np.zeros(outputs)} | fields)
    return net(input_op(1, channels, 2, 2, layout="NC4HW4"), op(kind, (0,), (1,), params, external_path=path))


def packed_bits(numbers, width):
    bits = np.unpackbits(np.asarray(numbers, np.uint8)[:, None], axis=1)[:, 8 - width :]
    return np.packbits(bits).tobytes()


def quantized_buffer(values, *, sparse=False, dim_type="<u2"):
    """The buffer of weight encoding 1, or of 2 with the zeros left out, for a matrix of int8 values."""
    data, flat = bytes([2]) + np.array(values.shape, dim_type).tobytes(), values.ravel()
    if sparse:
        steps, flat = np.diff(np.flatnonzero(flat), prepend=0), flat[flat != 0]
        data += np.uint32(len(flat)).tobytes() + bytes([5]) + packed_bits(steps, 5)
    table, indices = np.unique(flat.astype(np.int8), return_inverse=True)
    width = max(1, (len(table) - 1).bit_length())
    data += bytes([len(table) % 256]) + table.tobytes() + packed_bits(indices, width)
    return np.frombuffer(data, np.int8)
