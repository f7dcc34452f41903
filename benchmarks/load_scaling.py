"""Time and peak memory of loading, at a usual size and at ten times that. Each size gets a fresh process."""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import mnnjax

SIZES = {
    "100 MB of weights": (25, 1000),
    "1 GB of weights": (250, 1000),
    "1,600 ops": (1600, 4),
    "16,000 ops": (16_000, 4),
}


def write_chain(path, layers, channels):
    b, weight = mnnjax.GraphBuilder(), np.ones((channels, channels, 1, 1), np.float32)
    x = b.input("x", (1, channels, 1, 1), layout="NC4HW4")
    for _ in range(layers):
        x = b.conv(x, weight)
    mnnjax.load(b.build(x)).save(path)


def measure(path):
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    mnnjax.load(path)
    return time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024


def main():
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        path = Path(directory, "chain.mnn")
        for name, size in SIZES.items():
            fresh.submit(write_chain, path, *size).result()
            seconds, peak = fresh.submit(measure, path).result()
            print(f"{name:>18}: {seconds:.2f} s of CPU time, {peak / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
