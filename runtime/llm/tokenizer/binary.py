"""The body of tokenizer.mtok: a tokenizer.json in little-endian binary, without some of its options."""

import struct
from collections.abc import Callable
from typing import Any, BinaryIO

from mnnjax.runtime.llm.tokenizer.definition import (
    TEXT,
    Definition,
    Stage,
    create_bert_normalizer,
    create_bpe,
    create_byte_level,
    create_replace,
    create_split,
    create_word_piece,
)

_SPLIT_BEHAVIORS = ("Isolated", "Removed", "MergedWithPrevious")
_FI_LIGATURE = 0xFB01  # NFKC changes it, and NFC doesn't
# The file drops `ignore_merges`. Tokenizers from tiktoken, as Llama 3's, set it and have this pattern.
_TIKTOKEN_DIGITS = r"|\p{N}{1,3}|"


class _Reader:
    def __init__(self, stream: BinaryIO) -> None:
        self._data, self._offset = stream.read(), 0
        self.has_tiktoken_pattern = self.splits_whitespace = False

    @property
    def is_at_end(self) -> bool:
        return self._offset == len(self._data)

    def unpack(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{codes}", self._data, self._offset)
        self._offset += struct.calcsize(f"<{codes}")
        return values

    def read_number(self, code: str = "I") -> Any:
        return self.unpack(code)[0]

    def read_flag(self) -> bool:
        return self.read_number("?")

    def read_string(self, length_code: str = "H") -> str:
        length = self.read_number(length_code)
        start, self._offset = self._offset, self._offset + length
        if self._offset > len(self._data):
            raise ValueError(f"a string of {length} bytes passes the end of the file")
        return self._data[start : self._offset].decode()

    def read_sequence(self, key: str, read_stage: Callable[[], Stage | None]) -> Stage:
        stages = [read_stage() for _ in range(self.read_number())]
        return {"type": "Sequence", key: [stage for stage in stages if stage]}

    def read_table(self) -> dict[int, str]:
        return {self.read_number(): self.read_string() for _ in range(self.read_number())}

    def read_metaspace(self) -> Stage:
        """The file drops `split` and which words get the prefix. Split words need one each."""
        replacement, split = self.read_string(), self.splits_whitespace
        scheme = ("always" if split else "first") if self.read_flag() else "never"
        return {"type": "Metaspace", "replacement": replacement, "prepend_scheme": scheme, "split": split}

    def read_normalizer(self) -> Stage | None:
        match tag := self.read_number("B"):
            case 0:
                return None
            case 2:
                return {"type": "Prepend", "prepend": self.read_string()}
            case 3:
                pattern, content = self.read_string(), self.read_string()
                return create_replace(pattern, content) if pattern else None  # a regex is stored as ""
            case 4:
                return self.read_sequence("normalizers", self.read_normalizer)
            case 5 | 7:
                stage = create_bert_normalizer(*self.unpack("4?"))
                if tag == 7:
                    self.read_table()
                return stage
            case 6:
                return {"type": "NFKC" if _FI_LIGATURE in self.read_table() else "NFC"}
            case 8:
                return {"type": "Strip", "strip_left": self.read_flag(), "strip_right": self.read_flag()}
        raise ValueError(f"unknown normalizer {tag}")

    def read_pre_tokenizer(self) -> Stage | None:
        match tag := self.read_number("B"):
            case 0:
                return None
            case 1:
                return create_byte_level(self.read_flag())
            case 2:
                return {"type": "Digits", "individual_digits": self.read_flag()}
            case 3:
                return self.read_metaspace()
            case 4:
                pattern, invert = self.read_string(), self.read_flag()
                self.has_tiktoken_pattern |= _TIKTOKEN_DIGITS in pattern
                stage = create_split(pattern, _SPLIT_BEHAVIORS[self.read_number("B")], invert)
                if stage == create_split(r"\s+", "Removed"):
                    self.splits_whitespace = True
                    return {"type": "WhitespaceSplit"}
                return stage
            case 5:
                return {"type": "BertPreTokenizer"}
            case 6:
                return self.read_sequence("pretokenizers", self.read_pre_tokenizer)
        raise ValueError(f"unknown pre-tokenizer {tag}")

    def read_vocabulary(self, size: int) -> dict[str, int]:
        return {self.read_string(): self.read_number() for _ in range(size)}

    def read_model(self) -> tuple[Stage, dict[int, str], bool]:
        """Return the model, its pieces by id, and whether it maps bytes to characters itself."""
        tag, size = self.unpack("BI")
        if tag == 0:
            byte_fallback, is_byte_level, merge_count = self.unpack("??I")
            vocabulary = self.read_vocabulary(size)
            pieces = {token_id: piece for piece, token_id in vocabulary.items()}
            triples = sorted((self.unpack("III") for _ in range(merge_count)), key=lambda triple: triple[2])
            merges = [(pieces[left], pieces[right]) for left, right, _ in triples]
            options = {"byte_fallback": byte_fallback, "ignore_merges": self.has_tiktoken_pattern}
            return create_bpe(vocabulary, merges, **options), pieces, is_byte_level
        if tag == 1:
            unknown, prefix, max_word_length = self.read_string(), self.read_string(), self.read_number()
            vocabulary = self.read_vocabulary(size)
            pieces = {token_id: piece for piece, token_id in vocabulary.items()}
            return create_word_piece(vocabulary, unknown, prefix, max_word_length), pieces, False
        if tag == 2:
            unknown_id, byte_fallback = self.unpack("I?")
            entries: list[Any] = [(self.read_string(), *self.unpack("Id")) for _ in range(size)]
            entries.sort(key=lambda entry: entry[1])
            scored = [(piece, score) for piece, _, score in entries]
            model = {"type": "Unigram", "vocab": scored, "unk_id": unknown_id, "byte_fallback": byte_fallback}
            return model, {token_id: piece for piece, token_id, _ in entries}, False
        raise ValueError(f"unknown model {tag}")

    def read_decoder(self) -> Stage:
        match tag := self.read_number("B"):
            case 0:
                return create_byte_level(True)
            case 1:
                return {"type": "ByteFallback"}
            case 2:
                return self.read_metaspace()
            case 3:
                return {"type": "WordPiece", "prefix": self.read_string(), "cleanup": self.read_flag()}
            case 4:
                return {"type": "Fuse"}
            case 5:
                return create_replace(self.read_string(), self.read_string())
            case 6:
                content, (start, stop) = self.read_string(), self.unpack("II")
                if stop:  # the library panics on a token that is shorter than this
                    raise ValueError(f"expected a Strip decoder with stop=0, got {stop}")
                return {"type": "Strip", "content": content, "start": start, "stop": stop}
            case 7:
                return self.read_sequence("decoders", self.read_decoder)
        raise ValueError(f"unknown decoder {tag}")


def read_binary_body(stream: BinaryIO) -> Definition:
    reader = _Reader(stream)
    normalizer, pre_tokenizer = reader.read_normalizer(), reader.read_pre_tokenizer()
    model, pieces, is_byte_level = reader.read_model()
    if is_byte_level:
        stages = [stage for stage in (pre_tokenizer, create_byte_level(False)) if stage]
        pre_tokenizer = {"type": "Sequence", "pretokenizers": stages}
    definition = Definition(model, pieces, normalizer, pre_tokenizer, reader.read_decoder())
    for _ in range(reader.read_number()):
        token_id, *flags = reader.unpack("I???")
        definition.add_token(token_id, reader.read_string(), *flags)
    # Older files end before any of the following parts.
    if not reader.is_at_end:
        definition.chat_template, definition.eos_token = reader.read_string("I"), reader.read_string()
    if not reader.is_at_end:
        reader.read_flag()
    if not reader.is_at_end:
        definition.bos_token = reader.read_string()
    if not reader.is_at_end:
        definition.template = [
            reader.read_number() if reader.read_flag() else TEXT for _ in range(reader.read_number("H"))
        ]
    return definition
