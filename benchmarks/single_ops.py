"""Writes single gathers, rankings, samplings and detection heads, as models for `compare.py --models`.

Usage: python benchmarks/single_ops.py DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np

import mnnjax
from mnnjax import schema as s

random = np.random.default_rng(0)


def generate_noise(*shape):
    return random.standard_normal(shape, np.float32)


def generate_indices(stop, *shape):
    return random.integers(0, stop, shape, np.int32)


def generate_boxes(count):
    """Corners within the unit square, in clusters as a detector's are."""
    centers = random.choice(random.random((count // 20, 2)), count) + 0.01 * generate_noise(count, 2)
    radii = random.uniform(0.04, 0.06, (count, 2))
    return np.hstack([centers - radii, centers + radii]).astype(np.float32)


def generate_scores(*shape):
    """Distinct numbers from 0 to 1, most of them small."""
    size = np.prod(shape)
    return (1 / (1 + 300 * random.permutation(size) / size)).astype(np.float32).reshape(shape)


def list_cases():
    """Yield each case's name, op, input arrays, constants and attributes."""
    table, rows = generate_noise(30000, 256), generate_noise(512, 256)
    yield "gather-rows", "GatherV2", [table, generate_indices(30000, 512)], [0], None
    yield "gather-columns", "GatherV2", [generate_noise(84, 8400), generate_indices(8400, 1000)], [1], None
    yield "gather-elements", "GatherElements", [rows, generate_indices(256, 512, 256)], [1], None
    yield "gather-nd", "GatherND", [generate_noise(64, 64, 64), generate_indices(64, 4096, 2)], [], None
    for shape, k in (((1, 1000), 5), ((1, 24000), 300), ((1, 150000), 50), ((512, 64), 4), ((256, 1024), 20)):
        yield f"topk-{k}-of-{shape[0]}x{shape[1]}", "TopKV2", [generate_noise(*shape)], [k], s.TopK()
    for count, limit in ((300, 100), (3000, 100), (8400, 300)):
        arrays = [generate_boxes(count), generate_scores(count)]
        yield f"nms-{limit}-of-{count}", "NonMaxSuppressionV2", arrays, [limit, 0.5, 0.01], None
    for channel_count, size in ((3, 256), (32, 64), (256, 32)):
        image, grid = generate_noise(1, channel_count, size, size), 0.5 * generate_noise(1, size, size, 2)
        yield f"gridsample-{channel_count}x{size}x{size}", "GridSample", [image, grid], [], s.GridSample()
    for count, threshold in ((1917, 0.25), (8732, 0.05)):
        priors = np.stack([generate_boxes(count), np.full((count, 4), 0.1, np.float32)]).reshape(1, 2, -1, 1)
        arrays = [generate_noise(1, 4 * count, 1, 1), generate_scores(1, 21 * count, 1, 1), priors]
        params = s.DetectionOutput(
            class_count=21, nms_threshold=0.45, keep_top_k=100, confidence_threshold=threshold
        )
        yield f"detectionoutput-{count}", "DetectionOutput", arrays, [], params


def main(directory):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for name, op, arrays, constants, params in list_cases():
        builder, feeds = mnnjax.GraphBuilder(), {f"x{index}": array for index, array in enumerate(arrays)}
        is_packed = {"GridSample": [True, False], "DetectionOutput": [True] * 3}.get(op, [False] * len(feeds))
        inputs = [
            builder.input(key, array.shape, dtype=array.dtype, layout="NC4HW4" if packed else "NCHW")
            for (key, array), packed in zip(feeds.items(), is_packed, strict=True)
        ]
        outputs = builder.multi_op(op, *inputs, *constants, outputs=1 + (op == "TopKV2"), params=params)
        mnnjax.load(builder.build(*outputs)).save(Path(directory, f"{name}.mnn"))
        np.savez(
            Path(directory, name), tolerance=1e-4, **{f"in:{key}": array for key, array in feeds.items()}
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
