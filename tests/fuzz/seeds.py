"""Small valid files to mutate, each with inputs that it takes."""

from pathlib import Path

import numpy as np
from raw_files import convolution, quantized_buffer

from mnnjax import GraphBuilder
from mnnjax import schema as s
from mnnjax.frontend.format.saving import serialize

IMAGE = np.linspace(-1, 1, 48, dtype=np.float32).reshape(1, 4, 4, 3)
WINDOW = s.ConvCommon(kernel_x=2, kernel_y=2, stride_x=2, stride_y=2, input_count=4, output_count=2)

# An op on the image: its type, table, further inputs and weights.
OPS = [
    ("Convolution", s.Convolution2D(common=WINDOW), [], {"weight": np.ones((2, 4, 2, 2)), "bias": [1.0, 2]}),
    ("Deconvolution", s.Convolution2D(common=WINDOW), [], {"weight": np.ones((4, 2, 2, 2))}),
    ("Pooling", s.Pool(kernel_x=2, kernel_y=2, stride_x=1, stride_y=2, pads=(1, 0, 0, 1)), [], {}),
    ("Interp", s.Interp(width_scale=2.0, height_scale=1.5, resize_type=2), [], {}),
    ("InnerProduct", s.InnerProduct(output_count=2), [], {"weight": np.ones((2, 48))}),
    ("Scale", s.Scale(channels=4), [], {"scale": np.ones(4), "bias": np.ones(4)}),
    ("LayerNorm", s.LayerNorm(axis=(-1,), epsilon=1e-5), [], {}),
    ("LRN", s.LRN(local_size=3, alpha=1.0, beta=0.75), [], {}),
    ("Softmax", s.Axis(axis=1), [], {}),
    ("Reduction", s.Reduction(axes=(1, 2)), [], {}),
    ("BinaryOp", s.BinaryOp(operation=s.Binary.MUL), [np.ones(3)], {}),
    ("MatMul", s.MatMul(transpose_b=True), [np.ones((2, 3))], {}),
    ("Reshape", s.Reshape(), [[0, -1, 6]], {}),
    ("Permute", s.Permute(dims=(0, 2, 3, 1)), [], {}),
    ("Padding", s.Pad(mode=s.PadFill.REFLECT), [[0, 0, 0, 0, 1, 1, 2, 0]], {}),
    ("Tile", None, [[1, 2, 1, 2]], {}),
    ("StridedSlice", s.StridedSlice(begin_mask=1), [[0, 1], [1, 4], [1, 2]], {}),
    ("Slice", s.Slice(axis=1, points=(1,)), [], {}),
    ("GatherV2", s.Axis(axis=1), [[0, 3]], {}),
    ("TopKV2", s.TopK(), [2], {}),
    ("DepthToSpace", s.DepthSpace(block_size=2), [], {}),
    ("Where", s.Extra(), [], {}),
]


def _build_single_op(kind, params, operands, weights):
    b = GraphBuilder()
    result = b.op(kind, b.input("x", IMAGE.shape), *operands, params=params, **weights)
    return serialize(b.build(b.op("ReLU", result, params=s.Relu())))


def _generate_encodings():
    steps = np.arange(16, dtype=np.int8).reshape(4, 4) % 5 - 2
    for fields in (
        {"type": 1, "buffer": quantized_buffer(steps), "alpha": np.ones(8), "read_type": 4},
        {"type": 2, "buffer": quantized_buffer(steps, sparse=True), "alpha": np.ones(8), "read_type": 4},
        {"type": 3, "buffer": steps.astype("<f2").view(np.int8)},
        {"type": 4, "buffer": steps},
        {"index": np.arange(4), "weight_size": 16},
    ):
        yield convolution(packed=s.PackedWeights(**{"alpha": np.ones(4), "quant_scale": 1.0} | fields))


def build_seeds():
    """(file, feeds) pairs."""
    return [
        (data, {"x": IMAGE}) for data in (*(_build_single_op(*row) for row in OPS), *_generate_encodings())
    ]


def read_seeds(directories, max_bytes=64 << 10):
    """Each NAME.mnn, fed from the arrays called "in:<input>" in NAME.npz where there is one."""
    seeds = []
    for path in sorted(path for directory in directories for path in Path(directory).glob("*.mnn")):
        if path.stat().st_size <= max_bytes:
            arrays = dict(np.load(path.with_suffix(".npz"))) if path.with_suffix(".npz").exists() else {}
            feeds = {key[3:]: value for key, value in arrays.items() if key.startswith("in:")}
            seeds.append((path.read_bytes(), feeds))
    return seeds
