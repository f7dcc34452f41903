"""Rebuilds a Hugging Face tokenizer from MNN's tokenizer.mtok or tokenizer.txt."""

import io
import json
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import CompiledTokenizer, Tokenizer

from mnnjax.frontend.errors import FormatError, UnsupportedError
from mnnjax.frontend.io.files import check_is_downloaded, read_file
from mnnjax.runtime.llm.tokenizer.binary import read_binary_body
from mnnjax.runtime.llm.tokenizer.text import TEXT_READERS

_MAGIC_NUMBER, _BINARY_TYPE = 430, 4


@dataclass(frozen=True)
class TokenizerFile:
    tokenizer: Tokenizer
    compiled: CompiledTokenizer
    stop_ids: frozenset[int]
    chat_template: str
    bos_token: str
    eos_token: str


def read_tokenizer(path: Path) -> TokenizerFile:
    data = read_file(path)
    check_is_downloaded(data, repr(str(path)))
    return parse_tokenizer(bytes(data), str(path))


def parse_tokenizer(data: bytes, name: str = "the tokenizer") -> TokenizerFile:
    """Raises FormatError or UnsupportedError for any `data` that isn't a valid file."""
    stream = io.BytesIO(data)
    try:
        magic_number, kind = map(int, stream.readline().split())
        if magic_number != _MAGIC_NUMBER:
            raise ValueError(f"expected the magic number {_MAGIC_NUMBER}, got {magic_number}")
        special_count, stop_count, prefix_count = map(int, stream.readline().split())
        ids = list(map(int, stream.readline().split()))
        if len(ids) != special_count + stop_count + prefix_count:
            raise ValueError(f"expected {special_count + stop_count + prefix_count} ids, got {len(ids)}")
        if kind != _BINARY_TYPE and kind not in TEXT_READERS:
            raise UnsupportedError(f"{name!r} has the tokenizer type {kind}, which mnnjax doesn't know")
        special_ids, prefix_ids = ids[:special_count], ids[special_count + stop_count :]
        definition = (
            read_binary_body(stream) if kind == _BINARY_TYPE else TEXT_READERS[kind](stream, special_ids)
        )
        description = definition.to_json(special_ids, prefix_ids)
    except (ValueError, LookupError, struct.error, RecursionError) as error:
        raise FormatError(f"{name!r} is not a valid tokenizer file: {error}") from None
    stop_ids = frozenset(ids[special_count : special_count + stop_count])
    tokenizer, compiled = _build_tokenizer(description, name)
    return TokenizerFile(
        tokenizer, compiled, stop_ids, definition.chat_template, definition.bos_token, definition.eos_token
    )


def _build_tokenizer(description: dict[str, Any], name: str) -> tuple[Tokenizer, CompiledTokenizer]:
    try:
        tokenizer = Tokenizer.from_str(json.dumps(description))
        return tokenizer, tokenizer.compile()
    except KeyboardInterrupt, SystemExit:
        raise
    except BaseException as error:  # a Rust panic is no Exception
        raise FormatError(f"{name!r} is not a valid tokenizer file: {error}") from None
