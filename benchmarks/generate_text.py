"""Time text generation from an export, beside MNN and llama.cpp, on two threads.

The engines take turns, each in a process of its own, and the table has the median of each one's turns. mnnjax
samples with the export's settings. MNN has its default settings, but takes the most likely token, so that its
reply can't stop early by chance. llama-bench samples nothing.
"""

import argparse
import json
import os
import resource
import subprocess
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np

THREAD_COUNT = 2


def create_prompt(encode, length):
    return encode(" ".join(f"On day {day} the ship sailed further north." for day in range(1, length)))[
        :length
    ]


def get_peak_mib(who=resource.RUSAGE_SELF):
    return resource.getrusage(who).ru_maxrss / 1024


@cache
def load_mnnjax(directory):
    import mnnjax

    llm = mnnjax.load_llm(directory, threads=THREAD_COUNT)
    llm.compile()
    return llm


def time_mnnjax(directory, prompt_length, new_token_count):
    llm = load_mnnjax(directory)
    llm.reset()
    prompt = create_prompt(lambda text: llm.tokenizer.compile().encode(text).ids, prompt_length)
    result = llm.generate(prompt, max_new_tokens=new_token_count, ignore_eos=True, seed=0)
    return result.prefill_tokens_per_second, result.decode_tokens_per_second, get_peak_mib()


def count_bytes(directory, prompt_length, new_token_count):
    """Return the bytes of weights and of cache that an average step reads, in a dense model."""
    cache_bytes = load_mnnjax(directory).summary()["cache_bytes_per_token"] * (
        prompt_length + new_token_count / 2
    )
    return (directory / "llm.mnn.weight").stat().st_size, cache_bytes


@cache
def load_mnn(directory):
    import MNN

    llm = MNN.llm.create(str(directory / "config.json"))
    llm.set_config(json.dumps({"thread_num": THREAD_COUNT, "sampler_type": "greedy"}))
    llm.load()
    return llm


def time_mnn(directory, prompt_length, new_token_count):
    llm = load_mnn(directory)
    llm.generate_init()
    count = len(llm.generate(create_prompt(llm.tokenizer_encode, prompt_length), new_token_count))
    context = llm.get_context()
    decode_rate = 1e6 * count / (context["decode_us"] + context["sample_us"])
    return 1e6 * prompt_length / context["prefill_us"], decode_rate, get_peak_mib()


def time_llama_cpp(path, prompt_length, new_token_count):
    def measure_rate(options):
        command = ["llama-bench", "-m", path, *f"-t {THREAD_COUNT} -r 1 -o json {options}".split()]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ts"]

    prefill_rate = measure_rate(f"-p {prompt_length} -n 0")
    decode_rate = measure_rate(f"-p 0 -d {prompt_length} -n {new_token_count}")
    return prefill_rate, decode_rate, get_peak_mib(resource.RUSAGE_CHILDREN)


def measure_bandwidth():
    """Return the bytes per second that `THREAD_COUNT` cores read from memory, in the best of 7 passes."""
    import roofline

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREAD_COUNT])
    return roofline.measure_byte_rate.__wrapped__()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--mnn", action="store_true", help="time MNN's wheel too")
    parser.add_argument("--gguf", help="time llama-bench, from PATH, on this file too")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    sizes = arguments.prompt_tokens, arguments.new_tokens
    timers = {"mnnjax": partial(time_mnnjax, arguments.directory, *sizes)}
    if arguments.mnn:
        timers["MNN"] = partial(time_mnn, arguments.directory, *sizes)
    if arguments.gguf:
        timers["llama.cpp"] = partial(time_llama_cpp, arguments.gguf, *sizes)
    timers["bandwidth"] = measure_bandwidth
    with ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for name in timers}
        rounds = [
            {name: pools[name].submit(timer).result() for name, timer in timers.items()}
            for _ in range(arguments.rounds)
        ]
        weight_bytes, cache_bytes = pools["mnnjax"].submit(count_bytes, arguments.directory, *sizes).result()
    turns = {name: np.array([each[name] for each in rounds]) for name in timers}
    bandwidths = turns.pop("bandwidth")
    print(
        "| Engine | Prefill tokens/s | Decode tokens/s | Slowest and fastest turn | Peak MiB |\n"
        + "|---" * 5
        + "|"
    )
    for name, each in turns.items():
        prefill, decode, peak = each.T
        spread = f"{decode.min():.1f} to {decode.max():.1f}"
        print(
            f"| {name} | {np.median(prefill):.0f} | {np.median(decode):.1f} | {spread} | {peak.max():.0f} |"
        )
    byte_rate = (weight_bytes + cache_bytes) * np.median(turns["mnnjax"][:, 1])
    print(f"A token reads {weight_bytes / 2**20:.0f} MiB of weights, {cache_bytes / 2**20:.0f} MiB of cache")
    print(f"Memory bandwidth in GB/s: {np.sort(bandwidths / 1e9).round(1)}")
    print(f"mnnjax reads {byte_rate / 1e9:.1f} GB/s, {byte_rate / np.median(bandwidths):.0%} of the median")


if __name__ == "__main__":
    main()
