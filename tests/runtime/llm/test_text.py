"""Tokenizer files, chat templates, sampling and streamed text."""

import struct
from base64 import b64encode
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_llm import MERGES, PIECES, TEMPLATE, create_mtok, pack_string

import mnnjax
from mnnjax.runtime.llm.chat import ChatFormat
from mnnjax.runtime.llm.config import Config
from mnnjax.runtime.llm.sampling import SamplingOptions, read_sampling_defaults, sample_token
from mnnjax.runtime.llm.text import TextStream
from mnnjax.runtime.llm.tokenizer import parse_tokenizer


def create_text_file(kind, lines, counts=None):
    return f"430 {kind}\n1 1 0\n257 257 \n{counts or len(lines)}\n".encode() + b"\n".join(lines) + b"\n"


_WORDS = [piece.encode() for piece in PIECES[256:]]
_SENTENCEPIECE = [*(b"<0x%02X>" % byte for byte in range(256)), *_WORDS, b"h", b"e", b"l", b" "]
_ENDING = struct.pack("<I", 1) + b"T" + pack_string("</s>") + b"\0" + pack_string("<s>")
FILES = {  # with the ids of "hello</s>"
    "mtok": (create_mtok(), [260, 111, 257]),
    "mtok with stages": (
        create_mtok(
            normalizer=b"\4\2\0\0\0\6\0\0\0\0\3" + pack_string("x") + pack_string("y"),
            pre_tokenizer=b"\6\3\0\0\0\2\1\4" + pack_string(r"\p{L}+") + b"\0\0\1\0",
            ending=_ENDING + struct.pack("<HBIB", 2, 1, 256, 0),
        ),
        [256, 260, 111, 257],
    ),
    "sentencepiece": (
        create_text_file(
            0, [b64encode(p) + b" %d %d" % (-i, 6 if i < 256 else 1) for i, p in enumerate(_SENTENCEPIECE)]
        ),
        [260, 111, 257],
    ),
    "tiktoken": (
        create_text_file(1, [b64encode(token) for token in [*(bytes([i]) for i in range(256)), *_WORDS]]),
        [260, 111, 257],
    ),
    "wordpiece": (
        create_text_file(
            2, [b64encode(p) for p in [b"[UNK]", *(b"p%d" % i for i in range(255)), *_WORDS, b"##o"]]
        ),
        [260, 261, 257],
    ),
    "bpe": (
        create_text_file(
            3, [x.encode() for x in [*PIECES, "#version: 0.2", *map(" ".join, MERGES)]], "261 4"
        ),
        [260, 111, 257],
    ),
}
BYTE_TOKENIZER = parse_tokenizer(create_mtok()).compiled


@pytest.mark.parametrize("name", FILES)
def test_tokenizer_files(name):
    data, expected_ids = FILES[name]
    file = parse_tokenizer(data)
    assert (file.compiled.encode("hello</s>").ids, file.stop_ids) == (expected_ids, {257})
    text = "hello" if name == "wordpiece" else "hello  12 héllo\n世界 🙂"
    assert file.compiled.decode(file.compiled.encode(text).ids) == text


def test_unigram_marks_each_word_after_a_whitespace_split():
    metaspace = pack_string("\u2581") + b"\1"
    splitter = b"\6\2\0\0\0\4" + pack_string(r"\s+") + b"\0\1\3" + metaspace
    pieces = [("\u2581a", 1), ("<unk>", 0), ("b", 2)]
    entries = b"".join(pack_string(piece) + struct.pack("<Id", token_id, -1) for piece, token_id in pieces)
    model = struct.pack("<BII?", 2, 3, 0, False) + entries
    tokenizer = parse_tokenizer(
        b"430 4\n0 0 0\n\n\0" + splitter + model + b"\2" + metaspace + bytes(4)
    ).compiled
    assert tokenizer.encode("ab  a").ids == [1, 2, 1]
    assert tokenizer.decode([1, 2, 1]) == "ab a"


@pytest.mark.parametrize("name", FILES)
def test_mutated_tokenizer_files_load_or_raise_our_errors(name):
    data, rng, loaded_count = FILES[name][0], np.random.default_rng(0), 0
    for index in range(150):
        # The header and the stages are at both ends.
        start = int(rng.integers(*[(0, len(data)), (0, 70), (len(data) - 70, len(data))][index % 3]))
        mutated = data[:start] + rng.bytes(rng.integers(3)) + data[start + rng.choice([0, 1, 2, len(data)]) :]
        with suppress(mnnjax.FormatError, mnnjax.UnsupportedError):
            parse_tokenizer(mutated).compiled.decode([104, 200, 257, 260])
            loaded_count += 1
    assert 0 < loaded_count < 150


@settings(derandomize=True, deadline=None)
@given(st.text("ab é世🙂\ufffd", max_size=12), st.lists(st.text("ab世", min_size=1, max_size=3), max_size=1))
def test_streamed_text_has_whole_characters_and_ends_before_a_stop_string(text, stop_strings):
    stream, streamed = TextStream(BYTE_TOKENIZER.decode, stop_strings), ""
    expected = text.partition(*stop_strings)[0] if stop_strings else text
    for token_id in text.encode():
        streamed += stream.add_token(token_id)
        assert expected.startswith(streamed)
        if stream.is_stopped:
            break
    assert streamed + stream.flush() == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"min_p": 0.4}, [0, 4, 2, 3]),
        ({"repetition_penalty": 2}, [1, 2, 2, 3]),
        ({"logit_bias": {1: -np.inf}}, [1, 0, 2, 3]),
    ],
)
def test_sampled_frequencies(options, expected):
    rng, options = np.random.default_rng(0), SamplingOptions(**options)
    samples = [sample_token(np.log(np.float32([1, 4, 2, 3])), [1, 1], options, rng) for _ in range(2000)]
    frequencies = np.bincount(samples, minlength=4) / 2000
    np.testing.assert_allclose(frequencies, np.divide(expected, sum(expected)), atol=0.03)
    assert (frequencies > 0).tolist() == [count > 0 for count in expected]


def test_sampling_defaults_follow_the_listed_samplers(tmp_path):
    values = {
        "sampler_type": "mixed",
        "temperature": 0.7,
        "topK": 5,
        "top_p": 0.5,
        "min_p": 0,
        "penalty": 1.5,
    }
    assert read_sampling_defaults(Config(tmp_path, values)) == SamplingOptions(
        temperature=0.7, top_k=5, top_p=0.5
    )
    defaults = read_sampling_defaults(Config(tmp_path, values | {"mixed_samplers": ["penalty", "greedy"]}))
    assert defaults == SamplingOptions(temperature=0, repetition_penalty=1.5)


def render(template="", **values):
    chat = ChatFormat.from_config(Config(Path("absent/config.json"), values), template, "<s>", "</s>")
    return chat.render([{"role": "user", "content": "é {{ 1 }}"}], {})


def test_chat_templates():
    assert render(TEMPLATE, system_prompt="Hi") == "<s>system\nHi</s><s>user\né {{ 1 }}</s><s>assistant\n"
    jinja = {"chat_template": "{% generation %}{{ a | tojson }}{% endgeneration %}{{ eos_token }}"}
    assert render(TEMPLATE, jinja=jinja | {"context": {"a": ["<é"]}}) == '["<é"]</s>'
    assert render(user_prompt_template="Q:%s\n", assistant_prompt_template="A:%s\n") == "<s>Q:é {{ 1 }}\nA:"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ 'a' * 2**25 }}", "characters"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "limit"),
    ],
)
def test_templates_are_confined(template, message):
    with pytest.raises(mnnjax.Error, match=message):
        render(template)
