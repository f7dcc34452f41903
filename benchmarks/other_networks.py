"""Convert networks of many architectures, and check that mnnjax and MNN agree on them.

    python benchmarks/other_networks.py convert DIRECTORY [NAME...]
    python benchmarks/other_networks.py compare DIRECTORY [NAME...]

`convert` needs the packages that networks.py needs, and writes a directory for `compare.py --models`.
`compare` prints each output's error, as the norm of the difference over the norm of MNN's result.
"""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from mnn_engine import MnnEngine, convert_onnx


def generate_noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def generate_tokens(vocabulary_size, *shape):
    return np.random.default_rng(0).integers(1, vocabulary_size, shape)


def export_module(module, forward, feeds, path, **keywords):
    """Write `forward(module, *feeds)` to `path`, and its ONNX graph beside it."""
    import torch

    class Traced(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.module = module

        def forward(self, *inputs):
            return forward(self.module, *inputs)

    inputs, source = tuple(map(torch.from_numpy, feeds.values())), path.with_suffix(".onnx")
    torch.onnx.export(
        Traced().eval(), inputs, source, input_names=list(feeds), opset_version=17, dynamo=False, **keywords
    )
    convert_onnx(source, path)


def use_pretrained(class_name, repository, forward, **keywords):
    def write(feeds, path):
        import transformers

        module = getattr(transformers, class_name).from_pretrained(repository, attn_implementation="eager")
        export_module(module, forward, feeds, path, **keywords)

    return write


def use_seeded(constructor_name, forward=lambda module, x: module(x)):
    """`constructor_name` is in architectures.py or torchvision."""

    def write(feeds, path):
        import architectures
        import torch
        import torchvision

        torch.manual_seed(0)
        module = (vars(torchvision.models) | vars(architectures))[constructor_name]()
        # Fit the batch normalizations, or the activations of a deep network underflow.
        torch.optim.swa_utils.update_bn([torch.from_numpy(*feeds.values())], module)
        export_module(module, forward, feeds, path)

    return write


def use_quantized(name, calibrate=False, **options):
    """The network `name`, which must be converted first."""

    def write(feeds, path):
        import mnnjax

        model = mnnjax.load(path.with_stem(name))
        model.quantize(calibration_data=[feeds] if calibrate else None, **options).save(path)

    return write


def write_piper(feeds, path):
    """A VITS voice: it draws noise, and its output's length depends on the predicted durations."""
    from huggingface_hub import hf_hub_download

    voice, source = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", path.with_suffix(".onnx")
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), source)
    convert_onnx(source, path)


def encode_short_audio(whisper, mel):
    """Whisper's encoder, with its position table cut to the length of `mel`."""
    encoder = whisper.encoder
    encoder.config.max_source_positions = position_count = int(mel.shape[-1]) // 2
    table = encoder.embed_positions
    table.weight.data, table.num_embeddings = table.weight.data[:position_count], position_count
    return encoder(mel).last_hidden_state


def get_hidden_state(module, x):
    return module(x).last_hidden_state


@dataclass(frozen=True)
class Network:
    write: Callable[[dict, Path], None]
    feeds: dict
    tolerance: float = 1e-3  # MNN's GELU is itself up to 2e-4 from the formula
    is_timed: bool = True


IMAGE = {"image": generate_noise(1, 3, 224, 224)}
FRAMES = {"frames": generate_noise(1, 200, 80)}
SHORT_TEXT, LONG_TEXT = ({"ids": generate_tokens(30000, 1, length)} for length in (16, 512))
INT8_TOLERANCE = 0.05  # later layers amplify the values that the engines round to different sides of a tie
NETWORKS = {
    "bilstm": Network(use_seeded("create_tagger"), {"ids": generate_tokens(1000, 2, 40)}),
    "lstm": Network(use_seeded("create_lstm"), FRAMES),
    "gru": Network(use_seeded("create_gru"), FRAMES),
    "vit": Network(use_seeded("create_vision_transformer"), IMAGE),
    "unet": Network(use_seeded("UNet"), {"image": generate_noise(1, 3, 256, 256)}),
    "yolo": Network(use_seeded("Detector"), {"image": generate_noise(1, 3, 640, 640)}),
    "superresolution": Network(
        use_seeded("create_super_resolution"), {"image": generate_noise(1, 3, 180, 240)}
    ),
    "separator": Network(use_seeded("create_audio_separator"), {"audio": generate_noise(1, 1, 16000)}),
    "bert16": Network(use_seeded("create_bert", get_hidden_state), SHORT_TEXT),
    "bert512": Network(use_seeded("create_bert", get_hidden_state), LONG_TEXT),
    "shufflenet": Network(use_seeded("shufflenet_v2_x1_0"), IMAGE),
    "efficientnet": Network(use_seeded("efficientnet_b0"), IMAGE),
    "dinov2": Network(
        use_pretrained("AutoModel", "facebook/dinov2-small", get_hidden_state),
        {"image": generate_noise(1, 3, 112, 112)},
    ),
    "whisper": Network(
        use_pretrained("AutoModel", "openai/whisper-tiny", encode_short_audio),
        {"mel": generate_noise(1, 80, 1000)},
    ),
    "distilgpt2": Network(
        use_pretrained(
            "AutoModelForCausalLM",
            "distilbert/distilgpt2",
            lambda module, ids: module(ids, attention_mask=ids >= 0, use_cache=False).logits,
            dynamic_axes={"ids": {1: "length"}},
        ),
        SHORT_TEXT,
    ),
    "detr": Network(
        use_pretrained(
            "AutoModelForObjectDetection", "facebook/detr-resnet-50", lambda module, x: module(x)[:2]
        ),
        {"image": generate_noise(1, 3, 192, 256)},
    ),
    "wav2vec2": Network(
        use_pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h", lambda module, x: module(x).logits),
        {"audio": generate_noise(1, 8000)},
    ),
    "piper": Network(
        write_piper,
        {
            "input": generate_tokens(60, 1, 21),
            "input_lengths": np.array([21]),
            "scales": np.float32([0.667, 1, 0.8]),
        },
        is_timed=False,  # the engines draw different noise after their first call
    ),
}
NETWORKS |= {
    f"{name}-int8": Network(use_quantized(name, calibrate=True), NETWORKS[name].feeds, INT8_TOLERANCE)
    for name in ("unet", "superresolution")
} | {
    f"{name}-4bit": Network(use_quantized(name, weight_bits=4, block_size=64), NETWORKS[name].feeds)
    for name in ("bert16", "vit")
}


def convert_network(network, path):
    network.write(network.feeds, path)
    if network.is_timed:
        inputs = {f"in:{name}": array for name, array in network.feeds.items()}
        np.savez(path.with_suffix(".npz"), tolerance=network.tolerance, **inputs)
    return path.exists()


def compare_network(network, path):
    import mnnjax

    outputs, errors = mnnjax.load(path).run(network.feeds), []
    for name, expected in MnnEngine(path, winograd=False).run(network.feeds).items():
        same_shape = outputs[name].shape == expected.shape
        error = np.linalg.norm(outputs[name] - expected) / np.linalg.norm(expected) if same_shape else np.inf
        errors.append(error)
        print(f"{path.stem:22}{name:12}{list(expected.shape)!s:20}{error:.1e}", flush=True)
    return all(error < network.tolerance for error in errors)


def main(command, directory, *names):
    Path(directory).mkdir(parents=True, exist_ok=True)
    action = {"convert": convert_network, "compare": compare_network}[command]
    failed = [
        name for name in names or NETWORKS if not action(NETWORKS[name], Path(directory, f"{name}.mnn"))
    ]
    return f"failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
