"""Writes a seeded sweep of single convolutions, as models for `compare.py --models`.

Usage: python benchmarks/convolutions.py DIRECTORY [SEED]
"""

import math
import sys
from pathlib import Path

import numpy as np

import mnnjax

CASE_COUNT = 60
# Input channels, filters, image size, kernel, stride, dilation and groups.
FIXED_CASES = [
    (8, 1, (256, 256), (3, 3), 1, 1, 1),
    (8, 8, (64, 256), (3, 39), 1, 1, 1),
    (3, 16, (720, 1280), (3, 3), 2, 1, 1),
    (16, 16, (512, 512), (3, 3), 1, 1, 1),
    (256, 256, (5, 5), (3, 3), 1, 1, 1),
    (512, 128, (5, 5), (1, 1), 1, 1, 1),
]
MIN_FLOPS, MAX_FLOPS = 1e6, 3e9


def generate_cases(random):
    yield from FIXED_CASES
    while True:
        channel_count, filter_count = random.choice([1, 3, 8, 12, 16, 24, 32, 48, 64, 100, 128, 256, 512], 2)
        size = random.choice([5, 7, 14, 20, 28, 40, 56, 80, 112, 224, 384])
        kernel = [(1, 1), (1, 1), (3, 3), (3, 3), (3, 3), (5, 5), (7, 7), (1, 7), (2, 2)][random.integers(9)]
        stride, dilation = [(1, 1), (1, 1), (1, 1), (2, 1), (1, 2)][random.integers(5)]
        group_count = random.choice([1, 1, 1, 1, math.gcd(channel_count, filter_count, 8), channel_count])
        filter_count = channel_count if group_count == channel_count > 1 else filter_count
        flops = 2 * (size / stride) ** 2 * math.prod(kernel) * channel_count * filter_count / group_count
        if MIN_FLOPS <= flops <= MAX_FLOPS and size**2 * max(channel_count, filter_count) < 1e7:
            yield (
                *map(int, (channel_count, filter_count)),
                (int(size),) * 2,
                kernel,
                stride,
                dilation,
                int(group_count),
            )


def main(directory, seed=0):
    random = np.random.default_rng(int(seed))
    Path(directory).mkdir(parents=True, exist_ok=True)
    for _, case in zip(range(CASE_COUNT), generate_cases(random), strict=False):
        channel_count, filter_count, size, kernel, stride, dilation, group_count = case
        x = random.standard_normal((1, channel_count, *size), np.float32)
        weight = random.standard_normal((filter_count, channel_count // group_count, *kernel), np.float32)
        builder = mnnjax.GraphBuilder()
        y = builder.conv(
            builder.input("x", x.shape, layout="NC4HW4"),
            weight,
            random.standard_normal(filter_count, np.float32),
            stride=stride,
            dilation=dilation,
            group=group_count,
            pads=tuple(taps // 2 * dilation for taps in kernel) * 2,
            relu=True,
        )
        name = f"{channel_count}to{filter_count}-{size[0]}x{size[1]}-k{kernel[0]}x{kernel[1]}"
        path = Path(directory, f"{name}-s{stride}-d{dilation}-g{group_count}.mnn")
        mnnjax.load(builder.build(y)).save(path)
        np.savez(path.with_suffix(".npz"), **{"in:x": x, "tolerance": 1e-3})


if __name__ == "__main__":
    main(*sys.argv[1:])
