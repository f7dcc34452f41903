"""File size and output error of `Model.quantize`, beside MNN's converter at the same settings.

Usage: python benchmarks/quantization.py DIRECTORY [NAME...], with the files that networks.py writes.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import mnnjax
from mnnjax.runtime.converter.process import run_converter

SETTINGS = [(8, None), (4, None), (4, 64)]  # weight_bits, block_size
VIEWS_PER_PHOTOGRAPH = 16


def describe_model(model, feeds, expected):
    with TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model.mnn"))
        (actual,) = model.run(feeds).values()
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        return f"{path.stat().st_size:,} bytes, {error:.2%}"


def measure_network(path):
    model, arrays = mnnjax.load(path), np.load(path.with_suffix(".npz"))
    feeds = {name: arrays[name][:: 4 if name == "image" else 2] for name in model.inputs}
    (expected,) = model.run(feeds).values()
    for bits, block_size in SETTINGS:
        flags = ["--weightQuantBits", str(bits), f"--weightQuantBlock={block_size or -1}"]
        ours = model.quantize(weight_bits=bits, block_size=block_size)
        theirs = run_converter(path.with_suffix(".onnx"), "ONNX", flags)
        results = (describe_model(each, feeds, expected) for each in (ours, theirs))
        print(path.stem, f"{bits} bits, block {block_size}", *results, sep=" | ", flush=True)
    if "image" in arrays:  # calibrate on two photographs, and measure on the two others
        calibration, held_out = np.split(arrays["image"], [2 * VIEWS_PER_PHOTOGRAPH])
        for method in ("mse", "minmax"):
            int8 = model.quantize(calibration_data=np.split(calibration, 8), calibration_method=method)
            result = describe_model(int8, {"image": held_out}, model(held_out))
            print(path.stem, f"int8, {method}", result, sep=" | ", flush=True)


if __name__ == "__main__":
    for network in sys.argv[2:] or ["resnet18", "mobilenetv2", "minilm"]:
        measure_network(Path(sys.argv[1], f"{network}.mnn"))
