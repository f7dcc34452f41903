"""Write a language model with random 4-bit weights: python benchmarks/seeded_llm.py DIRECTORY

It has the sizes of Qwen2.5-1.5B, and the ops and the weight layout of an export with default settings.
"""

import base64
import json
import sys
from pathlib import Path

import numpy as np

from mnnjax import GraphBuilder
from mnnjax import schema as s
from mnnjax.frontend.format.saving import save_graph

HIDDEN_SIZE, INTERMEDIATE_SIZE, VOCABULARY_SIZE, LAYER_COUNT = 1536, 8960, 151936, 28
HEAD_COUNT, KEY_HEAD_COUNT, HEAD_SIZE = 12, 2, 128
BITS, BLOCK_SIZE = 4, 64


class ModelBuilder(GraphBuilder):
    def __init__(self, weight_file):
        super().__init__()
        self.weight_file, self.rng, self.last_location = weight_file, np.random.default_rng(0), None

    def add_linear(self, x, input_size, output_size):
        """Append the layer's header, codes and scales to the weight file."""
        size, offset = input_size * output_size, self.weight_file.tell()
        header = (
            b"\2" + np.uint32([output_size, input_size]).tobytes() + np.int8([16, *range(-8, 8)]).tobytes()
        )
        stored, scale = header + self.rng.bytes(size * BITS // 8), 0.2 / input_size**0.5
        alpha = np.tile(np.float16([scale / 2, scale]), size // BLOCK_SIZE).tobytes()
        self.weight_file.writelines([stored, alpha])
        self.last_location = [offset + len(header), offset + len(stored), len(alpha), BITS, BLOCK_SIZE, 1]
        packed = s.PackedWeights(
            type=1,
            quant_scale=1.0,
            a_max_or_bits=BITS,
            a_min=1,
            read_type=size // BLOCK_SIZE,
            shape_int32=True,
            scale_storage=s.ScaleStorage.FP16,
        )
        common = s.ConvCommon(output_count=output_size, input_count=input_size)
        extent = (offset, len(stored), len(alpha), 0, 0)
        return self.op(
            "Convolution", x, params=s.Convolution2D(common=common, packed=packed, external=extent)
        )

    def add_norm(self, *inputs):
        """With two inputs, return their sum and its norm."""
        gamma, beta = np.ones(HIDDEN_SIZE), np.zeros(HIDDEN_SIZE)
        return self.multi_op(
            "LayerNorm",
            *inputs,
            outputs=len(inputs),
            axis=(-1,),
            rms=True,
            epsilon=1e-6,
            gamma=gamma,
            beta=beta,
        )


def build_graph(b):
    x = b.op("Reshape", b.input("input_ids", (None, 1, HIDDEN_SIZE)), dims=(-1, HIDDEN_SIZE, 1, 1))
    x, positions = b.convert(x, "NC4HW4"), b.input("position_ids", (1, None), np.int32)
    frequencies = np.tile(1e6 ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False), 2)
    angles = b.binary("MUL", b.op("Reshape", positions, dims=(-1, 1)), frequencies)
    rotation, (hidden,) = (b.unary("COS", angles), b.unary("SIN", angles)), b.add_norm(x)
    for _ in range(LAYER_COUNT):
        q, k, v = (
            b.add_linear(hidden, HIDDEN_SIZE, count * HEAD_SIZE)
            for count in (HEAD_COUNT, KEY_HEAD_COUNT, KEY_HEAD_COUNT)
        )
        q, k = b.multi_op(
            "RoPE", q, k, *rotation, outputs=2, heads=HEAD_COUNT, kv_heads=KEY_HEAD_COUNT, head_dim=HEAD_SIZE
        )
        mixed = b.op("Attention", q, k, v, output_c4=True)
        x, hidden = b.add_norm(x, b.add_linear(mixed, HIDDEN_SIZE, HIDDEN_SIZE))
        gated = b.binary(
            "MUL_SILU", *(b.add_linear(hidden, HIDDEN_SIZE, INTERMEDIATE_SIZE) for _ in range(2))
        )
        x, hidden = b.add_norm(x, b.add_linear(gated, INTERMEDIATE_SIZE, HIDDEN_SIZE))
    start = b.input("logits_index", (1,), np.int32)
    kept = b.op("StridedSlice", hidden, start, *np.int32([[1 << 30], [0], [1]]), from_type=1)
    logits = b.convert(b.add_linear(kept, HIDDEN_SIZE, VOCABULARY_SIZE), "NCHW")
    return b.build(b.op("Reshape", logits, dims=(1, -1, VOCABULARY_SIZE), name="logits"))


def main(directory):
    directory.mkdir(parents=True, exist_ok=True)
    with open(directory / "llm.mnn.weight", "wb") as weight_file:
        builder = ModelBuilder(weight_file)
        save_graph(build_graph(builder), directory / "llm.mnn")
    config = {"hidden_size": HIDDEN_SIZE, "tie_embeddings": builder.last_location, "sampler_type": "mixed"}
    (directory / "config.json").write_text(json.dumps(config))
    pieces = [base64.b64encode(bytes([byte])) for byte in range(256)]
    (directory / "tokenizer.txt").write_bytes(b"\n".join([b"430 1", b"0 0 0", b"", b"256", *pieces]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
