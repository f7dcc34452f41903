import pickle
import zipfile
from unittest import mock

import jax
import numpy as np
import pytest
from command_line import cli, report
from oracle import assert_close, noise
from samples import classifier, no_compiling, wide

import mnnjax
from mnnjax.lowering.kernels.target import AVX2, find_host_targets
from mnnjax.runtime.cache import fingerprint

X = noise(1, 3, 6, 6)


@pytest.fixture(scope="module")
def export_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.mnnjax"
    mnnjax.load(classifier()).export(path, {"x": X.shape})
    return path


def test_strict_model_runs_only_exported_shapes(export_path):
    expected = mnnjax.load(export_path, trust=True)(X)
    model = mnnjax.load(export_path, trust=True, allow_compile=False)
    for strict in model, pickle.loads(pickle.dumps(model)):
        with no_compiling():
            with pytest.raises(mnnjax.UnsupportedError, match="input shapes"):
                strict(noise(1, 3, 9, 9))
            assert np.array_equal(strict(X), expected)


def test_mismatch_is_named(export_path, monkeypatch):
    assert mnnjax.inspect_export(export_path).is_compatible
    monkeypatch.setitem(fingerprint.SOFTWARE, "system", "9.9")
    assert "not '9.9'" in mnnjax.inspect_export(export_path).mismatch
    with pytest.raises(mnnjax.UnsupportedError, match=r"system .* not '9\.9'"):
        mnnjax.load(export_path, trust=True, allow_compile=False)


def test_strict_load_requires_a_trusted_export(export_path):
    for source, trust in (export_path, False), (mnnjax.demo.MODEL_PATH, True), (classifier(), True):
        with pytest.raises(mnnjax.InputError, match="allow_compile=False requires"):
            mnnjax.load(source, trust=trust, allow_compile=False)


def test_inspect_command_describes_the_export(export_path):
    assert "runs on this machine" in cli("inspect", export_path).stdout
    assert "'exported_shapes': [{'x': [1, 3, 6, 6]}]" in str(report("inspect", export_path))


def test_commands_take_the_deployment_options(export_path, tmp_path):
    path, cpu = tmp_path / "part.mnnjax", fingerprint.list_host_cpus()[-1]
    cpu_options = ["--cpu", cpu] if find_host_targets() else []
    cli("export", export_path, path, "--shape", "1,3,6,6", "-t", "relu", "--threads", 5, *cpu_options)
    figures = report("inspect", path)
    assert (figures["cpus"], figures["threads"], figures["mismatch"]) == ([cpu], 5, "")
    with no_compiling():
        assert "relu" in cli("run", path, "--trust", "--no-compile").stdout
        assert (
            "input shapes"
            in cli("run", path, "--trust", "--no-compile", "--shape", "1,3,9,9", status=1).stderr
        )
    assert "trust=True" in cli("run", path, "--no-compile", status=1).stderr
    assert "JAX has no device" in cli("run", path, "--device", "absent", status=1).stderr


@pytest.mark.parametrize("suffix", ["mnnjax", "mnn", "jax"])
def test_outputs_selects_a_subgraph(suffix, tmp_path):
    model, path = mnnjax.load(classifier(1)), tmp_path / f"part.{suffix}"
    model.export(path, outputs=["relu"])
    if suffix == "jax":
        outputs = jax.export.deserialize(bytearray(path.read_bytes())).call({"x": X})
    else:
        part = mnnjax.load(path, trust=True)
        assert "conv2" not in [node.name for node in part.graph.nodes]
        outputs = part.run({"x": X})
    assert list(outputs) == ["relu"]
    assert_close(np.asarray(outputs["relu"]), model.run({"x": X}, ["relu"])["relu"])


def build_convolutions(size=24):
    """Winograd, a folded scale, a strided convolution and a depthwise one."""
    b = mnnjax.GraphBuilder()
    x = b.conv(b.input("x", (1, 96, size, size)), noise(128, 96, 3, 3) / 30, pad=1)
    x = b.binary("MUL", x, noise(1, 128, 1, 1))
    x = b.conv(x, noise(192, 128, 3, 3) / 30, stride=2)
    return b.build(b.unary("TANH", b.conv(x, noise(192, 1, 3, 3), group=192)))


def load_strictly(path, **options):
    return mnnjax.load(path, trust=True, allow_compile=False, **options)


@pytest.mark.skipif(not find_host_targets(), reason="this CPU has no kernel target")
@pytest.mark.parametrize("encoding", ["float32", "int8 weights", "int8"])
def test_weights_are_stored_once(encoding, tmp_path):
    model, shapes = mnnjax.load(build_convolutions()), [(1, 96, 24, 24), (1, 96, 9, 9), (4, 96, 24, 24)]
    if encoding != "float32":
        model = model.quantize(calibration_data=[{"x": noise(*shapes[0])}] if encoding == "int8" else None)
    model.export(tmp_path / "m", [{"x": shape} for shape in shapes])
    sizes = {info.filename: info.file_size for info in zipfile.ZipFile(tmp_path / "m").infolist()}
    assert max(size for name, size in sizes.items() if name != "model.mnn") < 200_000 < sizes["model.mnn"]
    strict = load_strictly(tmp_path / "m")
    results = [strict(noise(*shape)) for shape in shapes]
    for shape, result in zip(shapes, results, strict=True):
        np.testing.assert_array_equal(result, model.compile({"x": shape})(noise(*shape)))


@pytest.mark.skipif(AVX2 not in find_host_targets(), reason="needs an x86-64 CPU with AVX2")
@pytest.mark.parametrize(("kernels", "has_xla_op"), [("auto", False), ("auto", True), ("xla", True)])
def test_each_machine_runs_the_code_for_its_cpu(kernels, has_xla_op, tmp_path, monkeypatch, capfd):
    builder = mnnjax.GraphBuilder()
    y = builder.conv(builder.input("x", X.shape), noise(8, 3, 3, 3))
    model = mnnjax.load(builder.build(builder.unary("SIN", y) if has_xla_op else y), kernels=kernels)
    for name, cpus in ("both", ["avx512", "avx2"]), ("avx2", ["avx2"]), ("avx512", ["avx512"]):
        model.export(tmp_path / name, {"x": X.shape}, cpus=cpus)
    assert (b"+avx512f" in (tmp_path / "both").read_bytes()) == has_xla_op  # only XLA's code names features
    assert b"+avx512f" not in (data := (tmp_path / "avx2").read_bytes()) and b"+sse4a" not in data
    for name, host_cpus in ("both", ["avx2"]), ("avx2", ["avx512", "avx2"]):
        monkeypatch.setattr(fingerprint, "list_host_cpus", host_cpus.copy)
        assert_close(load_strictly(tmp_path / name)(X), model(X))
    monkeypatch.setattr(fingerprint, "list_host_cpus", lambda: ["avx2"])
    with pytest.raises(mnnjax.UnsupportedError, match=r"CPUs \['avx512'\], not 'avx2'"):
        load_strictly(tmp_path / "avx512")
    assert "machine feature" not in capfd.readouterr().err


@pytest.mark.parametrize("exported_threads", [None, 1, 12])
def test_code_runs_on_any_thread_count(exported_threads, tmp_path):
    model = mnnjax.load(build_convolutions(), threads=exported_threads)
    shapes = [(1, 96, 24, 24), (8, 96, 24, 24)]
    model.export(tmp_path / "m", [{"x": shape} for shape in shapes])
    for threads, core_count in (None, 1), (None, 5), (1, 5), (3, 5):
        with mock.patch("os.process_cpu_count", return_value=core_count):
            strict = load_strictly(tmp_path / "m", threads=threads)
            results = [strict(noise(*shape)) for shape in shapes]
            assert strict.compile({"x": shapes[1]}).plan.worker_count <= (threads or core_count)
        for shape, result in zip(shapes, results, strict=True):
            np.testing.assert_array_equal(result, model(noise(*shape)))


@pytest.mark.skipif(not find_host_targets(), reason="this CPU has no kernel target")
def test_generic_programs_run_on_any_thread_count(tmp_path):
    model, x = mnnjax.load(build_convolutions(None)), noise(1, 96, 41, 41)
    model.export(tmp_path / "m", {"x": (1, 96, "s", "s")}, constraints=["s >= 32", "s <= 48"])
    for core_count in (1, 2, 3, 8, 64):
        with mock.patch("os.process_cpu_count", return_value=core_count):
            assert_close(load_strictly(tmp_path / "m")(x), model(x))


def test_weights_past_the_size_of_one_file_export(tmp_path):
    model, x = mnnjax.load(wide()), noise(1, 160)
    with mock.patch("mnnjax.frontend.format.saving._MAX_INLINE_BYTES", 1000):
        model.export(tmp_path / "m", {"x": x.shape})
    assert "weights/0" in zipfile.ZipFile(tmp_path / "m").namelist()
    np.testing.assert_array_equal(load_strictly(tmp_path / "m")(x), model(x))
