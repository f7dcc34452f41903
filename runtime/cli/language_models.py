"""What the commands do with the directory of a language model."""

import re
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from mnnjax.frontend.errors import InputError
from mnnjax.runtime.cli.console import print_diagnostic
from mnnjax.runtime.llm.config import CONFIG_NAME
from mnnjax.runtime.llm.model import Chunk, Generation, LanguageModel
from mnnjax.runtime.workbench import formats
from mnnjax.runtime.workbench.content import Figure
from mnnjax.runtime.workbench.report import Report

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_BENCH_PROMPT_LENGTH, _BENCH_NEW_TOKEN_COUNT = 256, 128
_sampling = partial(Option, rich_help_panel="Sampling (defaults come from config.json)")

LanguageModelPath = Annotated[
    Path, Argument(metavar="DIRECTORY", help="From MNN's LLM exporter, or its config.json.", readable=False)
]
SystemPrompt = Annotated[str | None, Option("--system", help="The system message.")]
ContextLength = Annotated[int | None, Option(help="The most tokens in a prompt and its reply.")]


@dataclass
class Sampling:
    max_new_tokens: Annotated[int | None, _sampling("--max-new-tokens", "-n", help="The longest reply.")] = (
        None
    )
    temperature: Annotated[float | None, _sampling(help="0 takes the most likely token.")] = None
    top_k: Annotated[int | None, _sampling(help="Keep this many tokens; 0 keeps all.")] = None
    top_p: Annotated[float | None, _sampling(help="Keep the likeliest tokens with this total.")] = None
    min_p: Annotated[float | None, _sampling(help="Drop tokens below this share of the best.")] = None
    repetition_penalty: Annotated[float | None, _sampling(help="Above 1, discourages repeats.")] = None
    seed: Annotated[int | None, _sampling(help="Makes the reply repeatable.")] = None
    stop: Annotated[list[str] | None, _sampling(help="End the reply before this text. Repeatable.")] = None
    ignore_eos: Annotated[bool, _sampling("--ignore-eos", help="Continue past a stop token.")] = False


def is_language_model(path: Path) -> bool:
    return path.name == CONFIG_NAME or (path / CONFIG_NAME).is_file()


def create_history(system_prompt: str | None) -> list[dict[str, str]]:
    return [] if system_prompt is None else [{"role": "system", "content": system_prompt}]


def print_reply(chunks: Iterable[Chunk]) -> str:
    """Print each chunk as it arrives, and return the whole text. It can't send commands to the terminal."""
    texts = []
    for chunk in chunks:
        texts.append(chunk.text)
        print(_CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], chunk.text), end="", flush=True)
    print()
    return "".join(texts)


def run_chat(llm: LanguageModel, system_prompt: str | None, options: dict[str, Any]) -> None:
    """Reply to each line of standard input. A turn that fails or is interrupted is dropped."""
    llm.defaults.override(options)  # raises now for an invalid option
    history = create_history(system_prompt)
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line == "/reset":
            history = create_history(system_prompt)
        elif line:
            messages = [*history, {"role": "user", "content": line}]
            try:
                history = [
                    *messages,
                    {"role": "assistant", "content": print_reply(llm.stream(messages, **options))},
                ]
            except KeyboardInterrupt:
                print()
            except InputError as error:
                print_diagnostic("error", f"{error}; /reset clears the conversation")


def measure_generation(llm: LanguageModel, seconds: float) -> Report:
    """Generate from seeded token ids for about `seconds`, at least once, and report the median rates."""
    started = time.perf_counter()
    llm.compile()
    compiled, results = time.perf_counter(), list[Generation]()
    prompt_length = min(_BENCH_PROMPT_LENGTH, llm.context_length // 2)
    prompt = np.random.default_rng(0).integers(0, llm.vocabulary_size, prompt_length)
    while not results or time.perf_counter() < compiled + seconds:
        llm.reset()
        results.append(llm.generate(prompt, max_new_tokens=_BENCH_NEW_TOKEN_COUNT, ignore_eos=True, seed=0))
    rates = [(each.prefill_tokens_per_second, each.decode_tokens_per_second) for each in results]
    prefill_rate, decode_rate = np.median(rates, 0).tolist()
    figures = [
        Figure("compile_seconds", "Compile", compiled - started, formats.duration),
        Figure("prompt_token_count", "Prompt tokens", prompt_length),
        Figure("generated_token_count", "New tokens", results[0].generated_token_count),
        Figure("prefill_tokens_per_second", "Prefill tokens/s", prefill_rate, formats.number),
        Figure("decode_tokens_per_second", "Decode tokens/s", decode_rate, formats.number),
    ]
    return Report("Text generation", figures)
