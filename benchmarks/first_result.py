"""Seconds from `load` to the first result, each time in a new process that has imported JAX and mnnjax.

Usage: python benchmarks/first_result.py MODEL.mnn 1,3,224,224    (the shape of every input)

If MODEL.onnx exists too, ONNX Runtime and OpenVINO are timed beside them.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from engines import ENGINES

ROUNDS = 5
PEERS = {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino"}


def first_result(path, shape, cache, export_to=None):
    import jax  # noqa: F401
    import numpy as np

    import mnnjax

    os.environ["MNNJAX_CACHE"] = cache
    start = time.perf_counter()
    model = mnnjax.load(path, trust=True)
    outputs = model.run({name: np.ones(shape, spec.dtype) for name, spec in model.inputs.items()})
    seconds = time.perf_counter() - start
    if export_to:
        model.export(export_to, dict.fromkeys(model.inputs, shape))
    return seconds, b"".join(array.tobytes() for array in outputs.values())


def create_onnx_feeds(path, shape):
    import numpy as np
    import onnx

    types = {each.name: each.type.tensor_type.elem_type for each in onnx.load(path).graph.input}
    return {name: np.ones(shape, onnx.helper.tensor_dtype_to_np_dtype(code)) for name, code in types.items()}


def time_peer(engine, path, feeds):
    open_model = ENGINES[engine]()
    start = time.perf_counter()
    open_model(path)(feeds)
    return time.perf_counter() - start


def main(path, sizes):
    shape = tuple(map(int, sizes.split(",")))
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        exported, new, warm, empty = (
            f"{directory}/{x}" for x in ("model.mnnjax", "new.mnn", "warm", "empty")
        )
        _, expected = pool.submit(first_result, path, shape, warm, exported).result()
        ways = {
            "cache off": (path, "off"),
            "empty cache": (path, empty),
            "kernels cached": (new, warm),
            "warm cache": (path, warm),
            "trusted export": (exported, "off"),
        }
        runs = {label: [] for label in ways}
        onnx_path, peer_times = Path(path).with_suffix(".onnx"), {}
        for index in range(ROUNDS):  # interleaved, so that the machine's drift reaches every way alike
            Path(new).write_bytes(Path(path).read_bytes() + bytes(index + 1))  # a new model to the cache
            for label, (file, cache) in ways.items():
                runs[label].append(pool.submit(first_result, file, shape, cache).result())
                shutil.rmtree(empty, ignore_errors=True)
            if onnx_path.exists():
                feeds = create_onnx_feeds(onnx_path, shape)
                for label, engine in PEERS.items():
                    seconds = pool.submit(time_peer, engine, onnx_path, feeds).result()
                    peer_times.setdefault(label, []).append(seconds)
    times = {label: [seconds for seconds, _ in results] for label, results in runs.items()}
    for label, seconds in times.items():
        median, same = statistics.median(seconds), all(bits == expected for _, bits in runs[label])
        print(
            f"{label:15} {median:.3f} s ({min(seconds):.3f} to {max(seconds):.3f}), "
            f"{statistics.median(times['cache off']) / median:.1f}x, same bits: {same}"
        )
    for label, seconds in peer_times.items():
        print(f"{label:15} {statistics.median(seconds):.3f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
