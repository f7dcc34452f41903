"""Writes tiny language-model exports, and computes their logits in one pass without any cache."""

import json
import struct
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

import mnnjax
from mnnjax import GraphBuilder
from mnnjax import schema as s
from mnnjax.frontend.format.compression import compress_weight
from mnnjax.frontend.format.saving import save_graph
from mnnjax.frontend.format.weights import synchronize_weights

HIDDEN_SIZE, VOCABULARY_SIZE, WINDOW, SCALE, EOS = 64, 261, 5, 0.3, 257
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_PIECES = [chr(byte if byte in _PRINTABLE else 256 + _OTHERS.index(byte)) for byte in range(256)]
PIECES = [*BYTE_PIECES, "<s>", "</s>", "he", "ll", "hell"]
MERGES = [("h", "e"), ("l", "l"), ("he", "ll")]


def pack_string(text):
    return struct.pack("<H", len(text.encode())) + text.encode()


def create_mtok(normalizer=b"\0", pre_tokenizer=b"\1\1", decoder=b"\0", ending=b""):
    vocabulary = b"".join(pack_string(piece) + struct.pack("<I", i) for i, piece in enumerate(PIECES))
    merges = [struct.pack("<III", *map(PIECES.index, pair), rank) for rank, pair in enumerate(MERGES)]
    model = (
        struct.pack("<BI??I", 0, len(PIECES), False, False, len(MERGES)) + vocabulary + b"".join(merges[::-1])
    )
    added = [struct.pack("<I???", i, True, False, False) + pack_string(PIECES[i]) for i in (256, EOS)]
    body = normalizer + pre_tokenizer + model + decoder + struct.pack("<I", 2) + b"".join(added)
    return b"430 4\n2 1 0\n256 257 257\n" + body + ending


class _Builder(GraphBuilder):
    def __init__(self, bits, rng):
        super().__init__()
        self.bits, self.rng = bits, rng

    def draw(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def linear(self, x, input_size, output_size):
        result = self.conv(
            x, self.draw(output_size, input_size, 1, 1) / input_size**0.5, self.draw(output_size) / 9
        )
        node = compress_weight(self._nodes[-1], self.bits, 32)
        if self.bits != 16:  # as the exporter writes them: the zero is the value of the middle code
            packed = node.params.packed
            lowest, scale = packed.alpha.reshape(-1, 2).T
            alpha = np.stack([lowest - packed.a_min * scale, scale], 1).ravel()
            packed = replace(packed, alpha=alpha, a_min=1)
            node = synchronize_weights(replace(node, params=replace(node.params, packed=packed)))
        self._nodes[-1] = node
        return result

    def reshape(self, x, *shape):
        return self.op("Reshape", x, np.array(shape, np.int32))

    def to_packed(self, x):
        return self.convert(self.reshape(x, -1, HIDDEN_SIZE, 1, 1), "NC4HW4")

    def from_packed(self, x, *shape):
        return self.reshape(self.convert(x, "NCHW"), *shape)

    def normalize(self, x):
        return self.op("LayerNorm", x, axis=(-1,), epsilon=1e-5, rms=True)


def build_expert(bits, rng):
    b = _Builder(bits, rng)
    hidden = b.unary("SILU", b.linear(b.to_packed(b.input("x", (1, HIDDEN_SIZE))), HIDDEN_SIZE, 32))
    scaled = b.binary("MUL", b.linear(hidden, 32, HIDDEN_SIZE), 0.5)  # which a merge rule could fold
    return b.build(b.from_packed(scaled, -1, HIDDEN_SIZE))


def create_moe_attributes(expert_count):
    values = {"layer_id": 0, "num_experts": expert_count, "top_k": 2}
    return s.Extra(attributes=tuple(s.Attribute(key=key, integer=value) for key, value in values.items()))


def _build_graph(layers, bits, is_reference, has_logits_index=True):
    b, subgraphs, size = _Builder(bits, np.random.default_rng(0)), {}, HIDDEN_SIZE
    x = b.to_packed(b.input("input_ids", (None, 1, size)))
    mask = b.input("attention_mask", (2, 1, 1, None, None))
    positions = b.op("Cast", b.input("position_ids", (1, None), np.int32), target="FLOAT")
    x = b.binary(
        "ADD", x, b.to_packed(b.unary("SIN", b.binary("MUL", b.reshape(positions, -1, 1), b.draw(size))))
    )
    for index, layer in enumerate(layers):
        h = b.normalize(x)
        if layer in ("full", "sliding", "shared"):
            q = b.from_packed(b.linear(h, size, size), 1, -1, 4, 16)
            params = s.Attention(layer_index=index, output_c4=True, scale=SCALE * is_reference)
            if layer != "shared":
                keys_and_values = [b.from_packed(b.linear(h, size, 32), 1, -1, 2, 16) for _ in range(2)]
            elif not is_reference:
                params, keys_and_values = replace(params, kv_shared_layer_index=index - 1), [q, q]
            plane = b.op("GatherV2", mask, np.int32(layer == "sliding"), np.int32(0))
            h = b.op("Attention", q, *keys_and_values, plane, params=params)
        elif layer == "moe":
            subgraphs = {f"/expert/0_{i}": build_expert(bits, b.rng) for i in range(3)}
            scores = b.op("Softmax", b.from_packed(b.linear(h, size, 3), 1, -1, 3), axis=-1)
            choices = b.multi_op("TopKV2", scores, np.int32(2), outputs=2)
            h = b.to_packed(
                b.op("MoE", b.from_packed(h, -1, size), *choices, params=create_moe_attributes(3))
            )
        else:
            channel_count = 3 * size if layer == "short_conv" else 2 * size
            kernel = b.draw(size if layer == "short_conv" else channel_count, 1, 4)
            rate = b.op("Sigmoid", b.linear(h, size, 4))
            params = s.LinearAttention(
                type=layer, key_heads=2, value_heads=4, key_dim=16, value_dim=16, qk_l2norm=True
            )
            inputs = b.linear(h, size, channel_count), b.unary("NEG", rate), rate, kernel
            h = b.to_packed(b.convert(b.op("LinearAttention", *inputs, params=params), "NCHW"))
        x = b.binary("ADD", x, h)
    if has_logits_index:
        start = b.input("logits_index", (1,), np.int32)
        x = b.normalize(b.op("StridedSlice", x, start, *np.int32([[1 << 30], [0], [1]]), from_type=1))
    else:  # as before MNN 3.1
        last_row = b.op("GatherV2", b.from_packed(x, -1, size), np.int32(-1), np.int32(0))
        x = b.to_packed(b.normalize(b.reshape(last_row, 1, 1, size)))
    logits = b.convert(b.linear(x, size, VOCABULARY_SIZE), "NCHW")
    logits = b.op("Reshape", logits, np.int32([1, -1, VOCABULARY_SIZE]), name="logits")
    return b.build(logits, subgraphs=subgraphs)


@dataclass
class TinyExport:
    directory: object
    reference: mnnjax.Graph
    embeddings: np.ndarray

    def compute_logits(self, token_ids):
        distance = np.arange(len(token_ids))[:, None] - np.arange(len(token_ids))
        visible = np.stack([distance >= 0, (distance >= 0) & (distance < WINDOW)])
        feeds = {
            "input_ids": self.embeddings[token_ids, None],
            "attention_mask": np.where(visible, 0, -np.inf)[:, None, None],
            "position_ids": np.arange(len(token_ids))[None],
            "logits_index": [0],
        }
        feeds = {name: feeds[name] for name in self.reference.inputs}
        return mnnjax.load(self.reference, kernels="xla", batch="whole").run(feeds)["logits"][0]


def write_export(directory, layers=("full",), bits=4, is_tied=False, has_logits_index=True, **config):
    directory.mkdir(exist_ok=True)
    graph = _build_graph(layers, bits, is_reference=False, has_logits_index=has_logits_index)
    save_graph(graph, directory / "llm.mnn", external_weights=True)
    model_config = {"hidden_size": HIDDEN_SIZE, "attention_mask": "float", "attention_type": "mix"}
    model_config |= {"sliding_window": WINDOW, "attn_scale": SCALE, "max_position_embeddings": 400}
    model_config["jinja"] = {"chat_template": TEMPLATE}
    if is_tied:
        weight = [node for node in graph.nodes if node.op == "Convolution"][-1].weights["weight"]
        embeddings, stored = weight.load()[:, :, 0, 0], (directory / "llm.mnn.weight").read_bytes()
        codes = weight.packed.buffer[-weight.size * bits // 8 :].tobytes()
        offset, alpha_size = stored.index(codes), weight.packed.alpha.nbytes
        model_config["tie_embeddings"] = [offset, offset + len(codes), alpha_size, bits, 32]
    else:
        table = (
            np.random.default_rng(1)
            .standard_normal((VOCABULARY_SIZE, HIDDEN_SIZE))
            .astype(ml_dtypes.bfloat16)
        )
        (directory / "embeddings_bf16.bin").write_bytes(table.tobytes())
        embeddings = table.astype(np.float32)
    (directory / "tokenizer.mtok").write_bytes(create_mtok())
    (directory / "config.json").write_text(json.dumps({"tokenizer_file": "tokenizer.mtok"}))
    (directory / "llm_config.json").write_text(json.dumps(model_config | config))
    return TinyExport(directory, _build_graph(layers, bits, is_reference=True), embeddings)
