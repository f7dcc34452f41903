"""The bodies of tokenizer.txt. They hold only a vocabulary, so the other stages are the usual ones."""

from base64 import b64decode
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import BinaryIO

from mnnjax.runtime.llm.tokenizer.definition import (
    Definition,
    create_bert_normalizer,
    create_bpe,
    create_byte_level,
    create_replace,
    create_split,
    create_word_piece,
)

_SPACE_MARK = "\u2581"
_NORMAL_PIECE, _USER_PIECE = 1, 4
_MAX_MERGED_LENGTH = 256
_WORD_PATTERN = (  # Qwen's, which MNN applies to every model of these types
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UNPRINTABLE_BYTES = [*range(33), *range(127, 161), 173]
_BYTE_CHARACTERS = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE_BYTES)}


def _read_lines(stream: BinaryIO, count: int, may_end_early: bool = False) -> list[bytes]:
    lines: list[bytes] = []
    while len(lines) < count and (line := stream.readline()):
        lines.append(line.rstrip(b"\r\n"))
    if len(lines) < count - may_end_early:
        raise ValueError(f"expected {count} lines, got {len(lines)}")
    return lines


def _index_pieces(pieces: Sequence[str]) -> dict[str, int]:
    """A piece that occurs twice keeps its first id."""
    return {piece: token_id for token_id, piece in reversed(list(enumerate(pieces)))}


def _derive_merges(ranked_pieces: Iterable[str], vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    """Return every way to form each piece from two others, in the order of the pieces."""
    return [
        (piece[:cut], piece[cut:])
        for piece in ranked_pieces
        for cut in range(1, min(len(piece), _MAX_MERGED_LENGTH))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]


def _define_byte_level(
    pieces: Sequence[str], merges: Sequence[Sequence[str]], ignore_merges: bool
) -> Definition:
    model = create_bpe(_index_pieces(pieces), merges, ignore_merges=ignore_merges)
    splitter = {"type": "Sequence", "pretokenizers": [create_split(_WORD_PATTERN), create_byte_level(False)]}
    return Definition(model, dict(enumerate(pieces)), None, splitter, create_byte_level(True))


def _read_sentencepiece(stream: BinaryIO, special_ids: Sequence[int]) -> Definition:
    # Gemma 3's count includes a token that has no line.
    rows = [line.split(b" ") for line in _read_lines(stream, int(stream.readline()), may_end_early=True)]
    pieces = [b64decode(row[0]).decode().replace(" ", _SPACE_MARK) for row in rows]
    vocabulary, specials = _index_pieces(pieces), set(special_ids)
    ids = [
        i for i, row in enumerate(rows) if int(row[2]) in (_NORMAL_PIECE, _USER_PIECE) and i not in specials
    ]
    merges = _derive_merges((pieces[i] for i in sorted(ids, key=lambda i: -float(rows[i][1]))), vocabulary)
    stages = [create_replace(_SPACE_MARK, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    return Definition(
        create_bpe(vocabulary, merges, byte_fallback=True),
        dict(enumerate(pieces)),
        normalizer=create_replace(" ", _SPACE_MARK),
        decoder={"type": "Sequence", "decoders": stages},
    )


def _read_tiktoken(stream: BinaryIO, special_ids: Sequence[int]) -> Definition:
    tokens, specials = list(map(b64decode, _read_lines(stream, int(stream.readline())))), set(special_ids)
    pieces = [
        token.decode(errors="replace")
        if token_id in specials
        else token.decode("latin-1").translate(_BYTE_CHARACTERS)
        for token_id, token in enumerate(tokens)
    ]
    ranked = (piece for token_id, piece in enumerate(pieces) if token_id not in specials)
    return _define_byte_level(pieces, _derive_merges(ranked, _index_pieces(pieces)), ignore_merges=True)


def _read_word_piece(stream: BinaryIO, special_ids: Sequence[int]) -> Definition:
    pieces = [b64decode(line).decode() for line in _read_lines(stream, int(stream.readline()))]
    is_uncased = "A" not in pieces
    return Definition(
        create_word_piece(_index_pieces(pieces), "[UNK]", "##", 100),
        dict(enumerate(pieces)),
        create_bert_normalizer(True, True, is_uncased, is_uncased),
        {"type": "BertPreTokenizer"},
        {"type": "WordPiece", "prefix": "##", "cleanup": True},
    )


def _read_byte_level_bpe(stream: BinaryIO, special_ids: Sequence[int]) -> Definition:
    piece_count, merge_count = map(int, stream.readline().split())
    pieces = [line.decode() for line in _read_lines(stream, piece_count)]
    lines = (line.decode() for line in _read_lines(stream, merge_count))
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    return _define_byte_level(pieces, merges, ignore_merges=False)


TEXT_READERS: dict[int, Callable[[BinaryIO, Sequence[int]], Definition]] = {
    0: _read_sentencepiece,
    1: _read_tiktoken,
    2: _read_word_piece,
    3: _read_byte_level_bpe,
}
