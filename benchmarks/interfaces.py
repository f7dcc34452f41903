"""Milliseconds that each of mnnjax's interfaces takes, on its first use and when it is repeated.

Usage: python benchmarks/interfaces.py MODEL.mnn...    (such as a small and a large model)
"""

import os
import subprocess
import sys
import tempfile
import timeit
from functools import cache
from pathlib import Path

import jax

import mnnjax

REPEAT_SECONDS = 0.3


def list_actions(path, directory):
    """Return functions by title. Those after `run` find its kernels already generated."""
    model, export_path = mnnjax.load(path), directory / "model.mnnjax"
    feeds = model.sample_feeds()
    shapes = {name: array.shape for name, array in feeds.items()}
    get_compiled = cache(lambda: mnnjax.load(path).compile(shapes))
    get_exported = cache(lambda: mnnjax.load(export_path, trust=True))
    function, params = model.to_jax()

    def run_command(name):
        subprocess.run(["mnnjax", name, path], check=True, stdout=subprocess.DEVNULL)

    return {
        "load": lambda: mnnjax.load(path),
        "run": lambda: model.run(feeds),
        "compile, and call": lambda: get_compiled().run(feeds),
        "export": lambda: model.export(export_path, shapes),
        "load the export, and run": lambda: get_exported().run(feeds),
        "to_jax, and call": lambda: jax.block_until_ready(jax.jit(function)(params, feeds)),
        "quantize weights": model.quantize,
        "quantize to int8": lambda: model.quantize(calibration_data=[feeds]),
        "summary": lambda: model.summary(shapes),
        "explain": lambda: model.explain(shapes),
        "probe": lambda: model.probe(feeds),
        "profile": lambda: model.profile(feeds),
        "mnnjax inspect": lambda: run_command("inspect"),
        "mnnjax run": lambda: run_command("run"),
    }


def measure_milliseconds(action):
    """Return the time of the first call, and of the fastest later one."""
    first, later = timeit.timeit(action, number=1), []
    while sum(later) < REPEAT_SECONDS:
        later.append(timeit.timeit(action, number=1))
    return 1e3 * first, 1e3 * min(later)


def main(*paths):
    os.environ["MNNJAX_CACHE"] = "off"
    for path in map(Path, paths):
        print(f"\n| {path.stem} | First ms | Repeated ms |\n|---|--:|--:|")
        with tempfile.TemporaryDirectory() as directory:
            for title, action in list_actions(path, Path(directory)).items():
                print("| {} | {:.0f} | {:.2f} |".format(title, *measure_milliseconds(action)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
