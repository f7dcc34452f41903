import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from oracle import noise
from samples import (
    count_down,
    no_compiling,
    record_compiles,
    reshaped_by_input,
    run_in_new_process,
    sized_by_data,
    wide,
    with_external_weights,
)

import mnnjax
from mnnjax.frontend.format.reader import read
from mnnjax.frontend.format.saving import serialize
from mnnjax.lowering.kernels.target import find_host_targets
from mnnjax.runtime import extensions
from mnnjax.runtime.cache import blobs, fingerprint
from mnnjax.runtime.cache.directory import clear_cache
from mnnjax.runtime.compiler.program import Artifact

WIDE, X = Path("wide.mnn"), noise(1, 160)


@pytest.fixture(autouse=True)
def model_file(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("models"))
    WIDE.write_bytes(serialize(wide()))


def save_graph(graph):
    path = Path("model.mnn")
    path.write_bytes(serialize(graph))
    return path


def build_product(size):
    b = mnnjax.GraphBuilder()
    return b.build(b.op("MatMul", b.input("x", (1, size)), noise(size, size)))


def compiles(data=WIDE, x=X, **options):
    with record_compiles() as counter:
        mnnjax.load(data, **options)(x)
    return counter.call_count


@pytest.mark.parametrize(
    ("graph", "feeds"),
    [
        (wide, {"x": X}),
        (sized_by_data, {"x": np.arange(100) % 2}),
    ],
)
def test_a_warm_cache_skips_every_step_and_gives_the_same_bits(cache, graph, feeds):
    data = save_graph(graph())
    cold = mnnjax.load(data).run(feeds)["y"]
    with no_compiling():
        np.testing.assert_array_equal(mnnjax.load(data).run(feeds)["y"], cold)


def test_a_new_model_reuses_the_kernels_of_another(cache):
    script = """if True:
        import sys, numpy, mnnjax
        from unittest import mock
        from mnnjax.lowering.kernels import assembler
        with mock.patch.object(assembler, "compile_to_object", wraps=assembler.compile_to_object) as spy:
            model = mnnjax.load(sys.argv[1])
            print(model(numpy.ones(model.inputs["x"].shape)).sum(), spy.call_count)
    """

    def count_compiled_modules(size):
        command = [sys.executable, "-c", script, save_graph(build_product(size))]
        total, count = subprocess.run(command, capture_output=True, check=True).stdout.split()
        assert float(total) == pytest.approx(noise(size, size).sum(), abs=1e-2)
        return int(count)

    assert count_compiled_modules(64) == 2  # the handler and the product
    assert count_compiled_modules(128) == 0
    for path in cache.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert count_compiled_modules(128) == 2


def parses(data=WIDE, **options):
    with mock.patch("mnnjax.frontend.format.loading.read", side_effect=read) as reader:
        mnnjax.load(data, **options)(X)
    return reader.call_count


def test_a_warm_start_parses_the_ops_only_when_they_are_needed(cache):
    assert parses() and not parses()
    warm, cold = mnnjax.load(WIDE), mnnjax.Model(wide())
    assert (warm.inputs, repr(warm.outputs)) == (cold.inputs, repr(cold.outputs))
    assert [node.op for node in warm.graph.nodes] == ["Const", "MatMul"]
    np.testing.assert_array_equal(mnnjax.load(WIDE)(noise(3, 160)), cold(noise(3, 160)))


def test_a_warm_start_keeps_to_its_own_limits(cache):
    compiles()
    with pytest.raises(mnnjax.LimitError, match="ops=1"):
        mnnjax.load(WIDE, limits=mnnjax.Limits(ops=1))


def test_any_corrupt_file_is_written_again(cache):
    expected = mnnjax.load(WIDE)(X)
    for path in list(cache.iterdir()):
        path.write_bytes(b"corrupt")
        np.testing.assert_array_equal(mnnjax.load(WIDE)(X), expected)
        assert (compiles(), parses()) == (0, 0)


def test_a_cached_program_still_shows_its_text(cache):
    compiles()
    compiled = mnnjax.load(WIDE).compile({"x": X.shape})
    assert "mnnjax_kernel" in compiled.stablehlo()
    assert "ENTRY" in compiled.hlo()


def test_the_key_covers_content_options_shapes_and_host(cache, monkeypatch):
    assert (compiles(), compiles()) == (1, 0)
    changed = bytearray(WIDE.read_bytes())
    changed[len(changed) // 2] ^= 1
    Path("changed.mnn").write_bytes(changed)
    assert compiles("changed.mnn") == 1
    assert compiles(precision="bfloat16") == 1
    assert compiles(x=noise(3, 160)) >= 1
    for part in ("system", "jaxlib", "mnnjax build"):
        other = fingerprint.compute_fingerprint(mnnjax.load(WIDE).options) | {part: "another"}
        with mock.patch.object(fingerprint, "compute_fingerprint", return_value=other):
            assert compiles() == 1
    with mock.patch.object(fingerprint, "describe_cpu", return_value="another"):
        assert compiles() == 1


def test_the_key_covers_external_weights(cache, tmp_path):
    for factor in (2, 3):
        model = mnnjax.load(with_external_weights(tmp_path, factor))
        assert model(np.ones((1, 4)))[0].tolist() == [factor] * 4


def test_entries_hold_no_copy_of_the_weights(cache):
    model_path, x = save_graph(build_product(600)), noise(1, 600)
    expected = mnnjax.load(model_path)(x)
    assert sum(path.stat().st_size for path in cache.iterdir()) < model_path.stat().st_size / 10
    with no_compiling():
        np.testing.assert_array_equal(mnnjax.load(model_path)(x), expected)


def test_shapes_share_the_weights_that_are_stored(cache):
    compiles(), compiles(x=noise(2, 160))
    assert sum(path.stat().st_size == 160 * 160 * 4 for path in cache.iterdir()) == 1


def test_a_registered_rule_turns_the_cache_off(cache):
    compiles()

    @extensions.rule("MatMul")
    def keep(graph, node):
        return None

    try:
        assert (compiles(), compiles()) == (1, 1)
    finally:
        extensions.unregister("keep")


def test_nothing_is_written_after_the_code_changed_under_the_process(cache):
    with mock.patch.object(fingerprint, "_stat_code", return_value=[]):
        compiles()
    assert not cache.exists()


@pytest.mark.parametrize("index", [-2, -1], ids=["program", "weight"])
@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]]
)
def test_a_corrupt_file_costs_one_compile(cache, index, damage):
    expected = mnnjax.load(WIDE)(X)
    path = sorted(cache.iterdir(), key=lambda path: path.stat().st_size)[index]
    path.write_bytes(damage(path.read_bytes()))
    np.testing.assert_array_equal(mnnjax.load(WIDE)(X), expected)
    assert compiles() == 0


def test_a_cache_that_cannot_be_written_costs_a_compile(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MNNJAX_CACHE", str(tmp_path / "file" / "cache"))
    assert (compiles(), compiles()) == (1, 1)


def test_files_that_others_could_have_written_are_not_loaded(cache):
    compiles()
    assert {path.stat().st_mode & 0o777 for path in (cache, *cache.iterdir())} == {0o700, 0o600}
    for path in cache.iterdir():
        path.chmod(0o666)
    assert (compiles(), compiles()) == (1, 0)
    with mock.patch("os.geteuid", return_value=os.geteuid() + 1), pytest.warns(match="others can write"):
        assert compiles() == 1
    cache.chmod(0o777)
    with pytest.warns(match="others can write"):
        assert compiles() == 1


def test_the_least_recently_used_go_first(cache, monkeypatch):
    monkeypatch.setenv("MNNJAX_CACHE_MB", "1")
    model = mnnjax.load(WIDE)
    for row_count in (1, 2, 3):
        model(noise(row_count, 160))
    assert len(list(cache.iterdir())) == 4


def test_clearing_leaves_other_files_alone(cache):
    compiles()
    (cache / "notes.txt").touch()
    byte_count = sum(path.stat().st_size for path in cache.iterdir())
    assert clear_cache() == byte_count > 0
    assert [path.name for path in cache.iterdir()] == ["notes.txt"]


def test_off_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    compiles()
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv("MNNJAX_CACHE")
    compiles()
    assert list(tmp_path.rglob("programs/*"))


def test_an_interrupted_write_leaves_a_usable_model_and_a_sound_cache(cache):
    model = mnnjax.load(WIDE)
    with mock.patch("os.replace", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        model(X)
    assert not list(cache.iterdir())
    expected = model(X)
    with no_compiling():
        np.testing.assert_array_equal(mnnjax.load(WIDE)(X), expected)


def test_another_process_fills_the_cache(cache):
    code = """
        import mnnjax, oracle
        print(mnnjax.load("wide.mnn")(oracle.noise(1, 160)).tobytes().hex())
    """
    printed = run_in_new_process(code)
    with no_compiling():
        assert mnnjax.load(WIDE)(X).tobytes().hex() == printed.strip()


def test_programs_for_input_values_stay_in_memory(cache):
    model = mnnjax.load(save_graph(reshaped_by_input()))
    with (
        record_compiles() as counter,
        mock.patch.object(blobs, "to_blobs", side_effect=blobs.to_blobs) as store,
    ):
        for row_count in (2, 3, 2):
            assert model(noise(12), [row_count, -1]).shape == (row_count, 12 // row_count)
    assert counter.call_count == 2
    assert store.called and not any(isinstance(call.args[1], Artifact) for call in store.call_args_list)


def test_model_from_memory_writes_nothing_to_cache(cache):
    model = mnnjax.load(WIDE.read_bytes())
    model(X)
    pickle.loads(pickle.dumps(model))(X)
    for source in (model, mnnjax.load(wide())):
        source.export("wide.mnnjax", {"x": X.shape})
    mnnjax.load(Path("wide.mnnjax").read_bytes())(X)
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("decrypted"), "wb", buffering=0) as file:
            file.write(WIDE.read_bytes())
            mnnjax.load(f"/proc/self/fd/{file.fileno()}")(X)
    assert not cache.exists()


@pytest.mark.parametrize("value", ["0", "false", "No", "OFF", "1", "true"])
def test_boolean_setting_is_not_a_directory_name(value, monkeypatch):
    monkeypatch.delenv("MNNJAX_CACHE")
    expected = mnnjax.cache_folder() if value in ("1", "true") else None
    monkeypatch.setenv("MNNJAX_CACHE", value)
    assert mnnjax.cache_folder() == expected


def test_op_registered_with_library_function_is_not_cached(cache):
    builder = mnnjax.GraphBuilder()
    path = save_graph(builder.build(builder.binary("MUL", builder.input("x", (1, 2)), np.ones((2, 2)))))
    mnnjax.op("BinaryOp")(mnnjax.fully_connected)
    try:
        assert mnnjax.load(path)([[2, 3]]).tolist() == [[5, 5]]
    finally:
        mnnjax.unregister("BinaryOp")
    assert mnnjax.load(path)([[2, 3]]).tolist() == [[2, 3], [2, 3]]


def test_cached_program_is_checked_against_other_limits(cache):
    x = noise(300, 160)
    compiles(x=x, threads=1)
    assert compiles(x=x, threads=1, limits=mnnjax.Limits(tensor_bytes=1 << 20, loop_iterations=5)) == 0
    builder = mnnjax.GraphBuilder()
    path = save_graph(builder.build(builder.op("Tile", builder.input("x", (1, 160)), [100, 1])))
    compiles(path)
    with pytest.raises(mnnjax.LimitError, match="tensor_bytes"):
        compiles(path, limits=mnnjax.Limits(tensor_bytes=1000))


def test_cached_loop_follows_higher_iteration_limit(cache):
    path = save_graph(count_down())
    with pytest.raises(mnnjax.LimitError, match="loop_iterations"):
        mnnjax.load(path, limits=mnnjax.Limits(loop_iterations=5))([20])
    assert mnnjax.load(path)([20]).tolist() == [0]


@pytest.mark.skipif(not find_host_targets(), reason="this CPU has no kernel target")
def test_a_warm_start_of_kernels_alone_imports_no_jax(cache):
    """The weights are large enough to be packed again, not stored."""
    builder = mnnjax.GraphBuilder()
    y = builder.conv(builder.input("x", (1, 192, 24, 24)), noise(192, 192, 3, 3), pad=1, relu=True)
    path = save_graph(builder.build(builder.conv(y, noise(64, 192, 1, 1))))
    script = """if True:
        import sys, numpy, mnnjax
        print(mnnjax.load(sys.argv[1])(numpy.ones((1, 192, 24, 24))).sum(), "jax" in sys.modules)
    """
    cold, warm = (subprocess.check_output([sys.executable, "-c", script, path]).split() for _ in range(2))
    assert (cold[1], warm) == (b"True", [cold[0], b"False"])
