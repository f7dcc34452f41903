"""Time mnnjax beside MNN, ONNX Runtime and OpenVINO, NumPy in to NumPy out, and print Markdown tables."""

import argparse
import statistics
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from networks import SIX
from roofline import compute_roofline_seconds, measure_byte_rate
from turns import EngineProcess, measure_latencies

MNN, ONNX_PEERS = ("mnn1", "mnn2"), ("onnxruntime", "openvino")
PEERS, LOOP = (*MNN, *ONNX_PEERS), "multiply-add"
# Error norm against MNN, as a share of the output's. The ONNX files keep the erf GELU; the converter doesn't.
TOLERANCE = {"bfloat16": 0.2, "onnxruntime": 1e-2, "openvino": 1e-2}


@dataclass
class Case:
    name: str
    path: Path
    feeds: dict
    tolerance: float = 1e-3
    latencies: dict = field(default_factory=dict)
    flop_rate: float = 0  # of the multiply-add loop, beside this case

    def measure(self, processes, round_count):
        if not self.path.with_suffix(".onnx").exists():
            processes = {name: process for name, process in processes.items() if name not in ONNX_PEERS}
        outputs = {name: process.open_model(self.path, self.feeds) for name, process in processes.items()}
        flops = outputs.pop(LOOP)["flops"]
        for engine, results in outputs.items():
            for name, expected in outputs["mnn1"].items():
                actual = results[name].reshape(expected.shape)  # the converter may add a unit axis
                error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
                if not error <= TOLERANCE.get(engine, self.tolerance):
                    message = f"{self.name}: {engine} is off by {error:.1e} on {name!r}"
                    if engine not in ONNX_PEERS:  # those run another file
                        raise SystemExit(message)
                    print(message, file=sys.stderr)
        self.latencies = measure_latencies(processes, round_count)
        self.flop_rate = flops / self.latencies[LOOP]

    def get_best_ms(self, *engines):
        return 1e3 * min((self.latencies[each] for each in engines if each in self.latencies), default=np.nan)


def list_network_cases(directory, names, batch_sizes):
    random = np.random.default_rng(0)
    for batch_size in batch_sizes:
        for name in names:
            feeds = {"image": random.standard_normal((batch_size, 3, 224, 224), np.float32)}
            if name == "minilm":
                ids = random.integers(1000, 20000, (batch_size, 128))
                feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
            yield Case(f"{name}, batch {batch_size}", directory / f"{name}.mnn", feeds)


def list_stored_cases(directory, names):
    for path in [directory / f"{name}.npz" for name in names or ()] or sorted(directory.glob("*.npz")):
        stored = np.load(path)
        feeds = {key.removeprefix("in:"): stored[key] for key in stored if key.startswith("in:")}
        yield Case(path.stem, path.with_suffix(".mnn"), feeds, float(stored["tolerance"]))


def print_table(cases, engines, round_count):
    times = {"MNN" if engine in MNN else engine: MNN if engine in MNN else (engine,) for engine in engines}
    ratios = {"x MNN": MNN} | ({"x fastest": PEERS} if "onnxruntime" in engines else {})
    print(
        "\n| Model |",
        *(f"{title} ms |" for title in times),
        *(f"{title} |" for title in [*ratios, "x roofline"]),
    )
    print("|---|" + "--:|" * (len(times) + len(ratios) + 1))
    rows, flop_rates = [], []
    with ExitStack() as stack:
        processes = {engine: stack.enter_context(EngineProcess(engine)) for engine in (*engines, LOOP)}
        for case in cases:
            case.measure(processes, round_count)
            rows.append([case.get_best_ms(*peers) / case.get_best_ms("mnnjax") for peers in ratios.values()])
            rows[-1].append(
                compute_roofline_seconds(case.path, case.feeds, case.flop_rate) / case.latencies["mnnjax"]
            )
            flop_rates.append(case.flop_rate)
            cells = [
                *(f"{case.get_best_ms(*each):.3g}".replace("nan", "") for each in times.values()),
                *map("{:.2f}".format, rows[-1]),
            ]
            print(f"| {case.name} |", " | ".join(cells), "|", flush=True)
    for title, summarize in (("Geometric mean", statistics.geometric_mean), ("Lowest", min)):
        print(
            f"| {title} |" + " |" * len(times),
            *(f"{summarize(column):.2f} |" for column in zip(*rows, strict=True)),
        )
    gflops, gigabytes = statistics.median(flop_rates) / 1e9, measure_byte_rate() / 1e9
    print(f"\nThe roofline is {gflops:.0f} GFLOP/s (the median) and {gigabytes:.0f} GB/s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", type=Path, help="the directory that networks.py filled")
    parser.add_argument("--names", nargs="+", help="only these networks or models")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument(
        "--models",
        type=Path,
        help="NAME.mnn files, each with NAME.npz (in:<input> arrays and a tolerance) and maybe NAME.onnx",
    )
    parser.add_argument(
        "--also", nargs="+", default=[], choices=["bfloat16", "xla"], help="other settings to time"
    )
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if not (arguments.networks or arguments.models):
        parser.error("give --networks, --models or both")
    ours = ["mnnjax", *arguments.also]
    if arguments.networks:
        cases = list_network_cases(arguments.networks, arguments.names or SIX, arguments.batches)
        print_table(cases, [*ours, *PEERS], arguments.rounds)
    if arguments.models:
        peers = PEERS if any(arguments.models.glob("*.onnx")) else MNN
        print_table(list_stored_cases(arguments.models, arguments.names), [*ours, *peers], arguments.rounds)


if __name__ == "__main__":
    main()
