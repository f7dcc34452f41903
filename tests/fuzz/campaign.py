"""Sends mutated files through `load` or `run`. Anything but a result or a `mnnjax.Error` is a finding.

    PYTHONPATH=tests/helpers python tests/fuzz/campaign.py load 100000 [DIRECTORY ...]
    PYTHONPATH=tests/helpers python tests/fuzz/campaign.py run 5000 [DIRECTORY ...] --save findings

A case is decided by its number and the seed files. It runs in a worker with caps on memory and CPU time.
"""

import argparse
import os
import random
import resource
import signal
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from mutations import with_attributes_changed, with_bytes_changed
from seeds import build_seeds, read_seeds

import mnnjax

MEMORY_BYTES = 4 << 30
CPU_SECONDS = 20
EXPECTED = ("passed", "rejected at load", "rejected at run")
_BYTE_SHARE = {"load": 0.8, "run": 0.1}  # few files with changed bytes would reach the compiler


@cache
def _load_seeds(directories):
    return [
        seeds for seeds in (build_seeds(), *(read_seeds([directory]) for directory in directories)) if seeds
    ]


def generate_case(stage, number, directories=()):
    """A mutated file and its seed's inputs."""
    rng, groups = random.Random(f"{stage}{number}"), _load_seeds(directories)
    data, feeds = rng.choice(rng.choices(groups, [len(seeds) ** 0.5 for seeds in groups])[0])
    mutate = with_bytes_changed if rng.random() < _BYTE_SHARE[stage] else with_attributes_changed
    return mutate(data, rng), feeds


def load_fully(data):
    model = mnnjax.load(data)
    for node in model.graph.all_nodes():
        for weight in node.weights.values():
            assert weight.load().shape == weight.shape
    return model


def _make_small_input(spec):
    return np.ones([min(size or 1, 8) for size in spec.shape or ()][:6], spec.dtype)


def _run_case(stage, number, directories):
    data, feeds = generate_case(stage, number, directories)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # ends the process, even inside XLA
    step = "load"
    try:
        model = load_fully(data)
        if stage == "run":
            step = "run"
            model.run({name: feeds.get(name, _make_small_input(spec)) for name, spec in model.inputs.items()})
    except mnnjax.Error:
        return f"rejected at {step}"
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if "site-packages" not in frame.filename][-1]
        return f"{Path(ours.filename).name}:{ours.lineno}: {type(error).__name__}: {str(error)[:200]!r}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "passed"


def _set_resource_limits():
    os.environ["MNNJAX_CACHE"] = "off"
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def run_cases(stage, numbers, directories=()):
    """Each case's number and outcome. A worker that dies costs one case."""
    remaining = iter(numbers)
    while True:
        with ProcessPoolExecutor(1, get_context("spawn"), _set_resource_limits) as worker:
            for number in remaining:
                try:
                    yield number, worker.submit(_run_case, stage, number, directories).result()
                except BrokenProcessPool:
                    yield number, "crashed or ran out of time"
                    break
            else:
                return


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=list(_BYTE_SHARE))
    parser.add_argument("count", type=int)
    parser.add_argument("directories", nargs="*", help="further seeds; files over 64 KB are left out")
    parser.add_argument("--first", type=int, default=0, help="the first case's number")
    parser.add_argument("--save", type=Path, help="a directory for the findings' files and inputs")
    arguments = parser.parse_args()
    counts, directories = Counter(), tuple(arguments.directories)
    for number, outcome in run_cases(
        arguments.stage, range(arguments.first, arguments.first + arguments.count), directories
    ):
        counts[outcome if outcome in EXPECTED else "findings"] += 1
        if outcome not in EXPECTED:
            print(number, outcome, flush=True)
            if arguments.save:
                data, feeds = generate_case(arguments.stage, number, directories)
                arguments.save.mkdir(exist_ok=True)
                (arguments.save / f"{number}.mnn").write_bytes(data)
                np.savez(arguments.save / f"{number}.npz", **{f"in:{name}": x for name, x in feeds.items()})
    print(dict(counts))
    return bool(counts["findings"])


if __name__ == "__main__":
    sys.exit(main())
