import json
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from compile_counts import record_all_compiles
from tiny_llm import EOS, HIDDEN_SIZE, VOCABULARY_SIZE, build_expert, create_moe_attributes, write_export
from typer.testing import CliRunner

import mnnjax
from mnnjax.frontend.format import encodings
from mnnjax.lowering.kernels.target import AVX2, AVX512, find_host_targets
from mnnjax.runtime.cli.commands import app
from mnnjax.runtime.xla import Executable

TOKEN_IDS = np.random.default_rng(0).integers(0, 256, 300).tolist()
GREEDY = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True}
RECURRENT = ("gated_delta_rule", "short_conv", "full")


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return write_export(tmp_path_factory.mktemp("llm"))


@pytest.fixture(scope="module")
def llm(export):
    return mnnjax.load_llm(export.directory)


@pytest.mark.parametrize(
    ("layers", "bits", "is_tied", "kernels"),
    [
        (("sliding", "full", "shared"), 4, True, "auto"),
        (RECURRENT, 8, False, "auto"),
        (("moe", "full"), 3, True, "auto"),
        (("full",), 16, False, "auto"),
        (("sliding", "shared", "moe", "short_conv", "gated_delta_rule"), 2, True, "xla"),
    ],
)
def test_steps_match_one_pass_over_the_sequence(tmp_path, layers, bits, is_tied, kernels):
    export = write_export(tmp_path, layers, bits, is_tied)
    llm = mnnjax.load_llm(tmp_path / "config.json", kernels=kernels)
    result = llm.generate(TOKEN_IDS[:150], **GREEDY)
    token_ids = TOKEN_IDS[:150] + result.token_ids + TOKEN_IDS[:45]  # ends with single steps
    expected = export.compute_logits(token_ids)
    assert result.token_ids == expected[149:155].argmax(1).tolist()
    np.testing.assert_allclose(llm.compute_logits(token_ids), expected, atol=1e-4)


def test_an_export_without_logits_index_scores_every_token(tmp_path):
    export = write_export(tmp_path, has_logits_index=False)
    llm, expected = mnnjax.load_llm(tmp_path), export.compute_logits(TOKEN_IDS[:20])
    np.testing.assert_allclose(llm.compute_logits(TOKEN_IDS[:20]), expected, atol=1e-4)
    assert llm.generate(TOKEN_IDS[:20], **GREEDY).token_ids[0] == expected[-1].argmax()


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_moe_sums_the_chosen_experts(kernels):
    rng, b = np.random.default_rng(0), mnnjax.GraphBuilder()
    experts = {f"/expert/0_{index}": build_expert(4, rng) for index in range(3)}
    x, weights = rng.standard_normal((2, HIDDEN_SIZE)), rng.random((1, 2, 2))
    indices = np.int32([[[2, 0], [1, 2]]])
    inputs = b.input("x", x.shape), b.input("w", weights.shape), b.input("i", indices.shape, np.int32)
    graph = b.build(b.op("MoE", *inputs, params=create_moe_attributes(3)), subgraphs=experts)
    results = np.stack([mnnjax.load(expert, kernels="xla")(x) for expert in experts.values()])
    expected = (results[indices[0], [[0], [1]]] * weights[0, :, :, None]).sum(1)
    np.testing.assert_allclose(mnnjax.load(graph, kernels=kernels)(x, weights, indices), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("layers", "reused_counts"), [(("full",), [0, 40, 25, 9]), (RECURRENT, [0, 32, 0, 0])]
)
def test_a_prompt_reuses_its_common_prefix(tmp_path, layers, reused_counts):
    llm = mnnjax.load_llm(write_export(tmp_path, layers).directory)
    prompts = [TOKEN_IDS[:40], TOKEN_IDS[:70], TOKEN_IDS[:25] + [256] * 30, TOKEN_IDS[:10]]
    results = [llm.generate(prompt, **GREEDY) for prompt in prompts]
    assert [result.reused_token_count for result in results] == reused_counts
    for prompt, result in zip(prompts, results, strict=True):
        llm.reset()
        assert llm.generate(prompt, **GREEDY).token_ids == result.token_ids


def test_no_length_compiles_again(llm):
    llm.compile()
    with record_all_compiles() as compiles:
        for length in (1, 9, 67, 300):
            assert llm.generate(TOKEN_IDS[-length:], **GREEDY).generated_token_count == 6
    assert not compiles


@pytest.mark.parametrize("layers", [("full",), RECURRENT])
def test_interleaved_and_interrupted_streams_leave_a_usable_model(tmp_path, layers):
    llm = mnnjax.load_llm(write_export(tmp_path, layers).directory)
    expected = [llm.generate(prompt, **GREEDY).token_ids for prompt in ("hello", TOKEN_IDS)]
    pairs = zip(llm.stream("hello", **GREEDY), llm.stream(TOKEN_IDS, **GREEDY), strict=True)
    assert np.transpose([[chunk.token_id for chunk in pair] for pair in pairs]).tolist() == expected
    run = Executable.__call__

    def run_and_interrupt(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    for interrupted_prompt in (TOKEN_IDS[:5] + [7] * 99, TOKEN_IDS):
        llm.generate(TOKEN_IDS[:297], max_new_tokens=1)
        with mock.patch.object(Executable, "__call__", run_and_interrupt), pytest.raises(KeyboardInterrupt):
            llm.generate(interrupted_prompt)
        assert llm.generate(TOKEN_IDS, **GREEDY).token_ids == expected[1]


def test_a_step_returns_only_logits_and_updates_its_states_in_place(tmp_path):
    llm, run, result_counts = (
        mnnjax.load_llm(write_export(tmp_path, RECURRENT).directory),
        Executable.__call__,
        set(),
    )
    states = [state.array for state in llm._decoder._states.values()]

    def run_and_count(*arguments):
        result_counts.add(len(results := run(*arguments)))
        return results

    with mock.patch.object(Executable, "__call__", run_and_count):
        llm.generate(TOKEN_IDS[:70], **GREEDY)
    assert result_counts == {1}
    assert len(states) == 4 and all(state.any() for state in states)


def test_finish_reasons(llm):
    result = llm.generate("hi", logit_bias={EOS: 99})
    assert (result.text, result.token_ids, result.finish_reason) == ("", [EOS], "stop")
    result = llm.generate("hi", logit_bias={ord("a"): 99}, stop="aaa")
    assert (result.text, len(result.token_ids), result.finish_reason) == ("", 3, "stop")
    result = llm.generate([1] * 398, ignore_eos=True)
    assert (len(result.token_ids), result.finish_reason) == (2, "length")
    assert llm.generate("hi", max_new_tokens=0).token_ids == []


def test_a_seed_repeats_a_reply_and_its_stream(llm):
    options = {"temperature": 2, "max_new_tokens": 40, "ignore_eos": True}
    result = llm.generate("hi", seed=1, **options)
    assert "".join(chunk.text for chunk in llm.stream("hi", seed=1, **options)) == result.text
    assert result.text == llm.tokenizer.compile().decode(result.token_ids)
    assert llm.generate("hi", seed=2, **options).token_ids != result.token_ids


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1] * 400, {}, "400 tokens, but context_length=400"),
        ("", {}, "at least one token"),
        ("\ud800", {}, "can't encode"),
        ([VOCABULARY_SIZE], {}, "token ids from 0 to 260"),
        ([0.5], {}, "expected text"),
        ([{"content": "hi"}], {}, "'role'"),
        ("hi", {"temprature": 1}, "did you mean 'temperature'"),
        ("hi", {"top_p": 2}, "top_p, got 2"),
        ("hi", {"logit_bias": {999: 1}}, "got 999"),
    ],
)
def test_invalid_requests_raise_before_streaming(llm, prompt, options, message):
    with pytest.raises(mnnjax.InputError, match=message):
        llm.stream(prompt, **options)


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"llm_weight": "../secret"}, mnnjax.FormatError, "a file inside"),
        ({"tokenizer_file": "/etc/passwd"}, mnnjax.FormatError, "a file inside"),
        ({"embedding_file": "link"}, mnnjax.FormatError, "a file inside"),
        ({"llm_weight": "tokenizer.mtok"}, mnnjax.FormatError, "truncated"),
        ({"llm_weight": "absent"}, mnnjax.FormatError, "missing"),
        ({"hidden_size": "64"}, mnnjax.FormatError, "hidden_size"),
        ({"tie_embeddings": [9, 3, 4, 4, 32]}, mnnjax.FormatError, "another model"),
        ({"is_single": False}, mnnjax.UnsupportedError, "is_single"),
        ({"attention_mask": "glm"}, mnnjax.UnsupportedError, "glm"),
    ],
)
def test_invalid_configs(tmp_path, config, error, message):
    directory = write_export(tmp_path / "export", **config).directory
    (tmp_path / "secret").write_bytes(bytes(128))
    (directory / "link").symlink_to(tmp_path / "secret")
    with pytest.raises(error, match=message):
        mnnjax.load_llm(directory)


def test_a_download_cache_of_links_loads(export, tmp_path):
    store, snapshot = shutil.copytree(export.directory, tmp_path / "blobs"), tmp_path / "snapshot"
    snapshot.mkdir()
    for path in store.iterdir():
        (snapshot / path.name).symlink_to(path)
    assert mnnjax.load_llm(snapshot).vocabulary_size == VOCABULARY_SIZE


def test_weights_are_never_decoded_and_files_are_not_needed_after_loading(export, llm, tmp_path):
    directory = shutil.copytree(export.directory, tmp_path / "copy")
    with mock.patch.object(encodings, "decode", side_effect=AssertionError):
        copy = mnnjax.load_llm(directory)
        for path in directory.iterdir():
            path.write_bytes(b"")
        assert copy.generate("hello", **GREEDY).token_ids == llm.generate("hello", **GREEDY).token_ids


def test_a_warm_cache_compiles_nothing_and_holds_no_weights(export, cache, monkeypatch):
    monkeypatch.setattr("mnnjax.runtime.cache.blobs._MIN_SHARED_BYTES", 8000)  # the output layer is larger
    cold = mnnjax.load_llm(export.directory)
    expected = cold.generate(TOKEN_IDS[:20], **GREEDY).token_ids
    layers = [node for node in cold._decoder.graph.nodes if node.op == "Convolution"]
    output_layer = layers[-1].weights["weight"].load.words.tobytes()
    assert not any(output_layer in path.read_bytes() for path in cache.iterdir())
    with record_all_compiles() as compiles:
        assert mnnjax.load_llm(export.directory).generate(TOKEN_IDS[:20], **GREEDY).token_ids == expected
    assert not compiles


def test_saved_programs_run_only_with_trust_and_only_for_their_weights(tmp_path):
    llm = mnnjax.load_llm(write_export(tmp_path).directory)
    expected = llm.generate("hi", **GREEDY).token_ids
    llm.export()
    for trust in (True, False):
        with record_all_compiles() as compiles:
            assert mnnjax.load_llm(tmp_path, trust=trust).generate("hi", **GREEDY).token_ids == expected
        assert bool(compiles) != trust
    assert "runs on this machine" in CliRunner().invoke(app, ["inspect", str(tmp_path)]).stdout
    write_export(tmp_path, bits=8)
    with pytest.warns(UserWarning, match="other weights"):
        mnnjax.load_llm(tmp_path, trust=True)


@pytest.mark.skipif(find_host_targets() != (AVX2,), reason="the machine must export for AVX2")
def test_saved_avx2_programs_run_on_an_avx512_machine(tmp_path, monkeypatch):
    llm = mnnjax.load_llm(write_export(tmp_path).directory)
    expected = llm.generate("hi", **GREEDY).token_ids
    assert mnnjax.inspect_export(llm.export(cpus=["avx512", "avx2"])).cpus == ("avx512", "avx2")
    with record_all_compiles() as compiles:
        assert mnnjax.load_llm(tmp_path, trust=True).generate("hi", **GREEDY).token_ids == expected
    assert not compiles
    llm.export()
    monkeypatch.setattr("mnnjax.lowering.kernels.target.find_host_targets", lambda: (AVX512, AVX2))
    with record_all_compiles() as compiles:
        assert mnnjax.load_llm(tmp_path, trust=True, threads=1).generate("hi", **GREEDY).token_ids == expected
    assert not compiles


def test_commands(export, llm, cache):
    def invoke(command, *arguments, **options):
        result = CliRunner().invoke(app, [command, str(export.directory), *arguments], **options)
        assert result.exit_code == 0, result.output
        return result.stdout

    text = llm.generate([{"role": "user", "content": "hi"}], max_new_tokens=6).text
    reply = invoke("generate", "hi", "-n", "6")
    assert reply == "".join(c if c.isprintable() or c in "\t\n" else ascii(c)[1:-1] for c in text) + "\n"
    assert invoke("chat", "-n", "6", input="hi\n/reset\nhi\n") == 2 * reply
    assert json.loads(invoke("inspect", "--json"))["encodings"] == ["int4"]
    assert json.loads(invoke("bench", "--seconds", "0", "--json"))["decode_tokens_per_second"] > 0


def test_any_model_keeps_its_compressed_linear_layers_packed_at_every_size():
    graph, rng = build_expert(4, np.random.default_rng(0)), np.random.default_rng(1)
    graph = replace(graph, inputs={"x": replace(graph.inputs["x"], shape=(None, HIDDEN_SIZE))})
    inputs = [rng.standard_normal((row_count, HIDDEN_SIZE)) for row_count in (1, 5, 2, 140, 17, 3)]
    expected = mnnjax.load(graph, kernels="xla")(np.concatenate(inputs))
    with mock.patch.object(encodings, "decode", side_effect=AssertionError):
        model = mnnjax.load(graph)
        np.testing.assert_allclose(np.concatenate([model(x) for x in inputs]), expected, atol=1e-5)


@pytest.mark.skipif(AVX2 not in find_host_targets(), reason="LLVM is only set up for the host's architecture")
def test_4_bit_layers_compile_to_avx512_byte_multiplications(monkeypatch):
    monkeypatch.setattr("mnnjax.lowering.kernels.target.find_host_targets", lambda: (AVX512,))
    explanation = mnnjax.load(build_expert(4, np.random.default_rng(0))).explain()
    assert "vpmaddubsw\t%zmm" in explanation.assembly(explanation["forms"][0]["op"])
