"""A tokenizer's stages, in the JSON form of the tokenizers library."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

type Stage = dict[str, Any]

TEXT = None  # in a post-processor's template: the position of the encoded text
_MAX_ID = 1 << 24


def create_byte_level(use_regex: bool) -> Stage:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}


def create_split(pattern: str, behavior: str = "Isolated", invert: bool = False) -> Stage:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def create_replace(pattern: str, content: str) -> Stage:
    return {"type": "Replace", "pattern": {"String": pattern}, "content": content}


def create_bert_normalizer(*flags: bool) -> Stage:
    names = "clean_text", "handle_chinese_chars", "strip_accents", "lowercase"
    return {"type": "BertNormalizer", **dict(zip(names, flags, strict=True))}


def create_word_piece(vocabulary: dict[str, int], unknown: str, prefix: str, max_word_length: int) -> Stage:
    options = {"continuing_subword_prefix": prefix, "max_input_chars_per_word": max_word_length}
    return {"type": "WordPiece", "vocab": vocabulary, "unk_token": unknown, **options}


def create_bpe(vocabulary: dict[str, int], merges: Sequence[Sequence[str]], **options: Any) -> Stage:
    for left, right in merges:
        if left + right not in vocabulary:
            raise ValueError(f"the merge of {left!r} and {right!r} isn't in the vocabulary")
    unknown = "<unk>" if "<unk>" in vocabulary else None
    return {
        "type": "BPE",
        "vocab": vocabulary,
        "merges": merges,
        "unk_token": unknown,
        "fuse_unk": True,
        **options,
    }


@dataclass
class Definition:
    model: Stage
    pieces: dict[int, str]  # by id
    normalizer: Stage | None = None
    pre_tokenizer: Stage | None = None
    decoder: Stage | None = None
    added_tokens: dict[int, Stage] = field(default_factory=dict)
    template: list[int | None] = field(default_factory=list)  # special ids around TEXT
    chat_template: str = ""
    bos_token: str = ""
    eos_token: str = ""

    def add_token(
        self, token_id: int, content: str, special: bool, lstrip: bool = False, rstrip: bool = False
    ) -> None:
        flags = {
            "special": special,
            "lstrip": lstrip,
            "rstrip": rstrip,
            "single_word": False,
            "normalized": False,
        }
        self.added_tokens[token_id] = {"id": token_id, "content": content, **flags}
        self.pieces.setdefault(token_id, content)
        if isinstance(self.model["vocab"], dict):  # the library numbers any other token by its own rule
            self.model["vocab"].setdefault(content, token_id)

    def to_json(self, special_ids: Sequence[int], prefix_ids: Sequence[int]) -> dict[str, Any]:
        if not self.pieces or max(self.pieces) >= _MAX_ID:
            raise ValueError(f"expected token ids below {_MAX_ID}, got {max(self.pieces, default=None)}")
        for token_id in special_ids:
            if token_id in self.pieces and token_id not in self.added_tokens:
                # tokenizer.txt lists every added token here. Decoding omits special ones.
                piece = self.pieces[token_id]
                self.add_token(token_id, piece, special=bool(piece.replace("\u2581", "").strip()))
        return {
            "version": "1.0",
            "added_tokens": [self.added_tokens[token_id] for token_id in sorted(self.added_tokens)],
            "normalizer": self.normalizer,
            "pre_tokenizer": self.pre_tokenizer,
            "model": self.model,
            "post_processor": self._create_post_processor(self.template or [*prefix_ids, TEXT]),
            "decoder": self.decoder,
        }

    def _create_post_processor(self, template: list[int | None]) -> Stage | None:
        if template == [TEXT]:
            return None
        single = [
            {"Sequence": {"id": "A", "type_id": 0}}
            if each is TEXT
            else {"SpecialToken": {"id": str(each), "type_id": 0}}
            for each in template
        ]
        tokens = {
            str(each): {"id": str(each), "ids": [each], "tokens": [self.pieces[each]]}
            for each in template
            if each is not None
        }
        pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
        return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}
