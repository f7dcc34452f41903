"""Opens the directory of a language model."""

import os
from importlib.util import find_spec
from numbers import Integral
from typing import Any

from mnnjax.frontend.errors import InputError, UnsupportedError
from mnnjax.frontend.limits import Limits
from mnnjax.frontend.options import Options
from mnnjax.runtime.interface.options import override_options
from mnnjax.runtime.llm.chat import ChatFormat
from mnnjax.runtime.llm.config import read_config
from mnnjax.runtime.llm.model import LanguageModel
from mnnjax.runtime.llm.sampling import read_sampling_defaults

_DEFAULT_CONTEXT_LENGTH = 32768
_MAX_CONTEXT_LENGTH = 1 << 24


def load_llm(
    directory: str | os.PathLike[str],
    *,
    context_length: int | None = None,
    threads: int | None = None,
    kernels: str = "auto",
    trust: bool = False,
    limits: Limits | None = None,
) -> LanguageModel:
    """Read a directory that MNN's LLM exporter wrote. Its files are not needed afterwards.

    Args:
        directory: The directory, or its config.json.
        context_length: The most tokens in a prompt and its reply. By default the model's own, up to 32,768.
        threads: The most threads that a step uses. By default, one per core.
        kernels: "xla" turns the generated kernels off, and decodes the weights to float32.
        trust: Run the machine code that `LanguageModel.export` saved. Trust it as you would a program.
        limits: Bounds on the memory and work that the model may require.

    Raises:
        FormatError: A file is missing or corrupt.
        InputError: An argument is invalid.
        UnsupportedError: The export has a layout that mnnjax doesn't implement, or a library is missing.
    """
    if missing := [name for name in ("tokenizers", "jinja2") if not find_spec(name)]:
        raise UnsupportedError(f"language models need {' and '.join(missing)}: pip install 'mnnjax[llm]'")
    if not isinstance(directory, str | os.PathLike):
        raise InputError(f"expected a path for directory, got a {type(directory).__name__}")
    from mnnjax.runtime.llm.programs_file import load_decoder, read_programs
    from mnnjax.runtime.llm.tokenizer import read_tokenizer

    options = override_options(
        Options(), {"threads": threads, "kernels": kernels, "limits": limits or Limits()}
    )
    config = read_config(directory)
    length: Any = context_length
    if length is None:
        length = min(
            config.get("max_position_embeddings", 0) or _DEFAULT_CONTEXT_LENGTH, _DEFAULT_CONTEXT_LENGTH
        )
    if not isinstance(length, Integral) or not 2 <= int(length) <= _MAX_CONTEXT_LENGTH:
        raise InputError(
            f"expected an integer from 2 to {_MAX_CONTEXT_LENGTH} for context_length, got {length!r}"
        )
    tokenizer = read_tokenizer(config.resolve_file("tokenizer_file", "tokenizer.txt"))
    chat = ChatFormat.from_config(config, tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token)
    defaults = read_sampling_defaults(config)

    programs = read_programs(config.path.parent) if trust is True else None
    decoder = load_decoder(config, int(length), options, programs)
    return LanguageModel(config.path.parent, decoder, tokenizer, chat, defaults)
