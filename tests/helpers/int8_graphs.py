"""Parts of int8 graphs."""

import numpy as np
from oracle import noise

from mnnjax import GraphBuilder
from mnnjax import schema as s

SHAPE = (2, 6, 9, 8)


def integers(*shape, bound=127):
    return np.random.default_rng(shape).integers(-bound, bound + 1, shape).astype(np.int8)


def nearest(x):
    return np.trunc(np.asarray(x, np.float64) + np.copysign(0.5, x))


def common_of(weight, group=1, **fields):
    outputs, per_group, height, width = weight.shape
    return s.ConvCommon(
        output_count=outputs,
        input_count=per_group * group,
        group=group,
        kernel_y=height,
        kernel_x=width,
        **fields,
    )


def packed_conv(b, x, shape, *, groups_of_scales=1, asymmetric=False, name=None, packing=None, **common):
    """A convolution with 8-bit weights, as MNN's quantizer writes it."""
    values, count = integers(*shape), shape[0] * groups_of_scales
    header = np.uint8([2]).tobytes() + np.uint16([count, values.size // count]).tobytes()
    table = bytes(1) + np.arange(-128, 128).astype(np.int8).tobytes()
    buffer = np.frombuffer(header + table + (values.view(np.uint8) ^ 128).tobytes(), np.int8)
    alpha = (1 + abs(noise(count))) / np.float32(120 * np.sqrt(values[0].size))
    if asymmetric:
        alpha = np.stack([alpha * (10 * noise(count, seed=1) - 128), alpha], 1).ravel()
    fields = {"quant_scale": 1.0, "a_min": -128, "read_type": count * asymmetric} | (packing or {})
    params = s.Convolution2D(
        common=common_of(values, **common),
        packed=s.PackedWeights(buffer=buffer, alpha=alpha, type=1, **fields),
        int8=None if packing else s.Int8Params(),
    )
    op = "ConvolutionDepthwise" if shape[1] == 1 else "Convolution"
    return b.op(op, x, params=params, name=name, bias=noise(shape[0]) / 3)


def described(**infos):
    """Each value is a scale, or a scale and a zero point."""
    pairs = {name: np.append(info, 0) for name, info in infos.items()}
    quants = {
        n: s.TensorQuantInfo(scale=p[0], zero=p[1], min=-127, dtype=s.DataType.INT8) for n, p in pairs.items()
    }
    return {name: s.TensorDescribe(quant=quant) for name, quant in quants.items()}


def start(shape=SHAPE):
    b = GraphBuilder()
    return b, b.input("x", shape, layout="NC4HW4")


def pool(kind, **fields):
    return s.Pool(type=kind, kernel_x=2, kernel_y=2, stride_x=2, stride_y=2, **fields)


def small_network():
    b, x = start((1, 3, 24, 24))
    stem = packed_conv(b, x, (16, 3, 3, 3), stride_x=2, stride_y=2, pad_mode="SAME", relu=True, name="stem")
    wide = packed_conv(b, stem, (32, 16, 1, 1), relu6=True, name="wide")
    deep = packed_conv(b, wide, (32, 1, 3, 3), group=32, pad_mode="SAME", relu6=True, name="deep")
    total = b.binary("ADD", packed_conv(b, deep, (16, 32, 1, 1), name="narrow"), stem, name="total")
    pooled = b.op("Pooling", total, params=pool("AVERAGE"), name="pooled")
    head = packed_conv(b, pooled, (10, 16, 3, 3), name="head")
    infos = described(
        x=0.03, stem=(0.02, -127), wide=0.04, deep=0.04, narrow=(0.03, 4), total=0.05, head=0.06
    )
    return b.build(b.convert(head, "NCHW"), described=infos)
