"""Compare the networks with PyTorch in float64. Usage: python benchmarks/accuracy.py DIRECTORY

DIRECTORY is the one that networks.py filled. Errors are norms of the difference over the norm of the result.
"""

import sys
from pathlib import Path

import numpy as np
from networks import SIX

import mnnjax


def worst_error(got, want):
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(got, want, strict=True))


def same_best(got, want, count):
    """How many images have the same best classes, in the same order."""
    if want.ndim != 2:
        return ""
    ranks = [np.argsort(-scores)[:, :count] for scores in (got, want)]
    return f"{np.all(ranks[0] == ranks[1], axis=1).sum()} of {len(want)}"


def main(directory):
    print("| Network | float32 error | Same top 5 | bfloat16 error | Same top 1 |\n|---|--:|--:|--:|--:|")
    for name in SIX:
        feeds = dict(np.load(Path(directory, name + ".npz")))
        want, cells = feeds.pop("expected"), []
        for precision, count in (("float32", 5), ("bfloat16", 1)):
            model = mnnjax.load(
                Path(directory, name + ".mnn"),
                precision=precision,
                kernels="auto" if precision == "float32" else "xla",
            )
            (batch,) = model.run(feeds).values()
            (single,) = model.run({key: value[:1] for key, value in feeds.items()}).values()
            cells += [
                f"{max(worst_error(batch, want), worst_error(single, want[:1])):.1e}",
                same_best(batch, want, count),
            ]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
