"""Seconds for one pass over inputs of many sizes, after the first call, and the peak memory of the process.

Usage: python benchmarks/input_sizes.py DIRECTORY    (made by networks.py, with minilm and mobilenetv2)
"""

import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from engines import ENGINES

ROUND_COUNT = 3
PEERS = {"minilm": "onnxruntime", "mobilenetv2": "mnn2"}


def generate_feeds(network, is_one_size):
    """Yield a first input, and then 300 sentences of 4 to 90 tokens, or 60 images of 128 to 320 pixels."""
    rng = np.random.default_rng(0)
    if network == "minilm":
        for length in [48, *rng.integers(4, 91, 300)]:
            ids = rng.integers(1000, 20000, (1, 48 if is_one_size else length))
            yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    else:
        for sides in [(240, 240), *rng.integers(128, 321, (60, 2))]:
            yield {"image": rng.standard_normal((1, 3, *((240, 240) if is_one_size else sides)), np.float32)}


def measure_pass(path, engine, cache="off", is_one_size=False):
    """Return the seconds after the first call, and the peak resident megabytes."""
    open_model = ENGINES[engine]()
    os.environ["MNNJAX_CACHE"] = cache
    run, seconds = open_model(path), []
    for feeds in generate_feeds(path.stem, is_one_size):
        start = time.perf_counter()
        run(feeds)
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return sum(seconds[1:]), peak / 2 ** (20 if sys.platform == "darwin" else 10)


def main(directory):
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for network, peer in PEERS.items():
            path, results = Path(directory, f"{network}.mnn"), {}
            for _ in range(ROUND_COUNT):  # interleaved, so that the machine's drift affects all alike
                with tempfile.TemporaryDirectory() as cache:
                    for label, arguments in {
                        peer: (peer,),
                        "empty cache": ("mnnjax", cache),
                        "warm cache": ("mnnjax", cache),
                        "one size": ("mnnjax", "off", True),
                    }.items():
                        result = pool.submit(measure_pass, path, *arguments).result()
                        results.setdefault(label, []).append(result)
            for label, rounds in results.items():
                seconds, megabytes = map(statistics.median, zip(*rounds, strict=True))
                print(f"{network:12} {label:12} {seconds:6.2f} s {megabytes:5.0f} MB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
