import io
import json
import pickle
import random
import shutil
import subprocess
import sys
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from oracle import assert_close, noise
from samples import (
    classifier,
    embedding,
    no_compiling,
    reshaped_by_input,
    run_in_new_process,
    sized_by_data,
    split,
    wide,
    with_external_weights,
)

import mnnjax
from mnnjax import GraphBuilder
from mnnjax import schema as s
from mnnjax.frontend.format.saving import serialize
from mnnjax.runtime.export import container

DATA = Path(__file__).parents[1] / "data"
X = noise(2, 160)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The path of an export for two shapes, and its model's result for `X`."""
    model, path = mnnjax.load(serialize(wide())), tmp_path_factory.mktemp("export") / "wide.mnnjax"
    model.export(path, [{"x": (2, 160)}, {"x": ("n", 160)}])
    return path, model(X)


def edited(path, manifest=None, members=None, compression=zipfile.ZIP_STORED):
    """The bytes of an export with manifest fields replaced, and `members(name, data)` applied."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(stream := io.BytesIO(), "w", compression) as new:
        for name in old.namelist():
            data = old.read(name)
            if name == "mnnjax.json":
                data = json.dumps(json.loads(data) | (manifest or {}))
            if (data := members(name, data) if members else data) is not None:
                new.writestr(name, data)
    return stream.getvalue()


def test_a_trusted_export_compiles_nothing_and_gives_the_same_bits(exported):
    path, expected = exported
    with no_compiling():
        for model in (
            mnnjax.load(path, trust=True),
            pickle.loads(pickle.dumps(mnnjax.load(path, trust=True))),
        ):
            np.testing.assert_array_equal(model(X), expected)
            assert_close(model(X[:1]), expected[:1])
            assert model.compile().shapes == {"x": (2, 160)}


def test_a_new_process_needs_no_xla_compile(exported):
    code = """
        import sys, jax, mnnjax, oracle
        events = []
        jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
        result = mnnjax.load(sys.argv[1], trust=True)(oracle.noise(2, 160))
        assert "mnnjax.lowering.ops" not in sys.modules
        print(sum("compile" in event for event in events), result.tobytes().hex())
    """
    assert run_in_new_process(code, exported[0]).split() == ["0", exported[1].tobytes().hex()]


def test_a_thread_that_outlives_the_main_one_loads_and_runs(tmp_path):
    x = noise(4096, 160)
    mnnjax.load(wide()).export(tmp_path / "m", {"x": x.shape})
    code = """
        import sys, threading, warnings, jax, mnnjax, oracle
        warnings.filterwarnings("error", "the export")
        def serve():
            threading.main_thread().join()
            print(mnnjax.load(sys.argv[1], trust=True)(oracle.noise(4096, 160)).shape)
        threading.Thread(target=serve).start()
    """
    assert run_in_new_process(code, tmp_path / "m").strip() == str(x.shape)


def test_a_trusted_export_runs_without_parsing_its_ops(exported):
    with mock.patch("mnnjax.runtime.source.parse", side_effect=AssertionError("it parsed")):
        np.testing.assert_array_equal(mnnjax.load(exported[0], trust=True)(X), exported[1])


def test_other_shapes_compile_from_the_portable_form(exported):
    assert_close(mnnjax.load(exported[0], trust=True)(np.tile(X, (3, 1)))[:2], exported[1])


def test_a_default_load_neither_reads_nor_runs_the_native_part(exported):
    with mock.patch.object(
        container._Members, "read", autospec=True, side_effect=container._Members.read
    ) as read:
        model = mnnjax.load(exported[0])
    assert [call.args[1] for call in read.call_args_list] == ["mnnjax.json", "model.mnn"]
    with mock.patch("mnnjax.runtime.cache.blobs.from_blobs") as read_entry:
        np.testing.assert_array_equal(model(X), exported[1])
    read_entry.assert_not_called()


@pytest.mark.parametrize("part", ["system", "jaxlib", "options"])
def test_code_for_another_machine_is_never_loaded(exported, part):
    native = json.loads(zipfile.ZipFile(exported[0]).read("mnnjax.json"))["native"]
    model = mnnjax.load(edited(exported[0], {"native": native | {part: "another"}}), trust=True)
    said = pytest.warns(match=f"built for {part} 'another'.*compiling from its portable form")
    with said, mock.patch("mnnjax.runtime.cache.blobs.from_blobs") as read_entry:
        np.testing.assert_array_equal(model(X), exported[1])
    read_entry.assert_not_called()


def test_corrupt_native_code_costs_a_compile(exported):
    data = edited(exported[0], members=lambda name, data: data[:-1] if name.startswith("native") else data)
    with pytest.warns(match="corrupt"):
        np.testing.assert_array_equal(mnnjax.load(data, trust=True)(X), exported[1])


def test_a_trusted_export_exports_again_over_itself(exported, tmp_path):
    path = shutil.copy(exported[0], tmp_path)
    mnnjax.load(path, trust=True).export(path, {"x": X.shape})
    with no_compiling():
        np.testing.assert_array_equal(mnnjax.load(path, trust=True)(X), exported[1])


@pytest.mark.parametrize(
    ("graph", "feeds", "pinned"),
    [
        (lambda: classifier(1), {"x": noise(3, 3, 6, 6)}, {}),
        (reshaped_by_input, {"x": noise(12), "shape": np.array([3, 4])}, {"shape": [3, 4]}),
        (sized_by_data, {"x": np.arange(100) % 2}, {}),
    ],
)
def test_built_graphs_of_every_kind_export(tmp_path, graph, feeds, pinned):
    model = mnnjax.load(graph())
    model.export(tmp_path / "m", {name: array.shape for name, array in feeds.items()}, pinned=pinned)
    expected = model.run(feeds)["y"]
    with no_compiling():
        np.testing.assert_array_equal(mnnjax.load(tmp_path / "m", trust=True).run(feeds)["y"], expected)


def test_options_and_external_weights_travel_with_the_file(tmp_path):
    mnnjax.load(with_external_weights(tmp_path, 3), precision="bfloat16", skip_rules="all").export(
        tmp_path / "m"
    )
    data = (tmp_path / "m").read_bytes()
    model = mnnjax.load(data)
    assert (model.options.precision, model.options.skip_rules) == ("bfloat16", ("all",))
    assert model(np.ones((1, 4)))[0].tolist() == [3] * 4
    assert mnnjax.load(data, precision="float32").options.precision == "float32"


@pytest.mark.parametrize("external", [False, True])
def test_an_embedding_table_is_stored_once(tmp_path, external):
    table, rows = noise(20_000, 256), np.array([0, 7, 19_999])
    source = split(tmp_path, embedding(table), table) if external else serialize(embedding(table))
    mnnjax.load(source).export(path := tmp_path / "m", {"x": rows.shape})
    assert path.stat().st_size < 1.1 * table.nbytes
    with no_compiling():
        np.testing.assert_array_equal(mnnjax.load(path, trust=True)(rows), table[rows])


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("version", range(1, container.FORMAT_VERSION + 1))
def test_every_format_version_opens(version, trust):
    with warnings.catch_warnings(action="ignore"):
        model = mnnjax.load(DATA / f"format{version}.mnnjax", trust=trust)
        assert model(np.array([[1, 2, 3, 4]])).tolist() == [[3, 6, 9, 12]]
    assert model.exported_shapes == ({"x": (2, 4)}, {"x": ("n", 4)})
    assert model.options.layout == "literal"
    info = mnnjax.inspect_export(DATA / f"format{version}.mnnjax")
    assert (info.cpus, info.constraints) == (((), ()) if version == 1 else (("avx2", "avx512"), ("n <= 8",)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"manifest": {"format": 3}}, "format version 3.*upgrade"),
        ({"manifest": {"format": "1"}}, "no format version"),
        ({"manifest": {"options": {"limits": 1}}}, "sets limits=1"),
        ({"manifest": {"options": {"precision": ["x"]}}}, "sets precision"),
        ({"manifest": {"options": {"novel": 1}}}, "sets novel=1"),
        ({"manifest": {"shapes": [{"x": [1.5]}]}}, "no valid 'shapes'"),
        ({"manifest": {"cpus": "avx2"}}, "no valid 'cpus'"),
        ({"members": lambda name, data: data[::-1] if name == "weights/0" else data}, "fails its checksum"),
        ({"manifest": {"shapes": [{"z": [1]}]}}, "no input 'z'"),
        ({"manifest": {"shapes": [{}] * 1000}}, "too many shapes"),
        ({"manifest": {"weight_files": [["../secret"], [""]]}}, "corrupt"),
        ({"members": lambda name, data: "[" * 100_000 if name == "mnnjax.json" else data}, "corrupt"),
        ({"members": lambda name, data: None if name == "model.mnn" else data}, "corrupt"),
        ({"compression": zipfile.ZIP_DEFLATED}, "compressed members"),
    ],
)
def test_bad_containers_are_rejected(change, message):
    with pytest.raises(mnnjax.Error, match=message):
        mnnjax.load(edited(DATA / "format2.mnnjax", **change))


def test_an_export_cannot_reach_a_weight_file_beside_it(tmp_path):
    path = with_external_weights(tmp_path, 3)
    path.write_bytes(edited(DATA / "format1.mnnjax", {"weight_files": []}))
    with pytest.raises(mnnjax.Error, match="separate file"):
        mnnjax.load(path)


@pytest.mark.parametrize("file_name", ["format1.mnnjax", "format2.mnnjax"])
def test_mutated_containers_load_or_raise_our_error(file_name):
    data = edited(DATA / file_name, members=lambda name, data: None if "native" in name else data)
    rng, loaded = random.Random(0), 0
    for _ in range(1500):
        mutant = bytearray(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)
        for _ in range(rng.randint(1, 3) if mutant else 0):
            mutant[max(0, len(mutant) - 1 - int(rng.expovariate(1 / 300)))] = rng.choice([0, 1, 8, 128, 255])
        with suppress(mnnjax.Error):
            loaded += bool(mnnjax.load(mutant).inputs)
    assert 0 < loaded < 1500


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ({"x": ("n", "k")}, {}, "can't be left open: MatMul 'y'"),
        ({"x": ("n", "k")}, {"format": "jax"}, "MatMul 'y'"),
        ({"x": ("n +", 160)}, {}, "invalid shapes"),
        ({"x": (None, 160)}, {}, "sizes and symbols"),
        ((1, 160), {}, "shapes as a dict"),
        ({"z": (1,)}, {}, "no input 'z'"),
        (None, {"cpus": ["avx3"]}, "expected cpus among"),
        (None, {"cpus": ["avx2"], "format": "jax"}, "cpus requires"),
        (None, {"format": "onnx"}, "format must be"),
        (None, {"platforms": ["cuda"]}, 'use format="jax"'),
        (None, {"format": "jax", "platforms": ["gpu"]}, "platforms must be"),
        ([{}, {}], {"format": "jax"}, "one program"),
    ],
)
def test_wrong_requests_write_nothing(tmp_path, shapes, options, message):
    with pytest.raises(mnnjax.Error, match=message):
        mnnjax.load(wide()).export(tmp_path / "m", shapes, **options)
    assert not list(tmp_path.iterdir())


def test_a_jax_artifact_runs_without_mnnjax(tmp_path):
    model, x = mnnjax.load(classifier()), noise(3, 3, 5, 7)
    shapes, platforms = {"x": ("n", 3, "h + 2", "w + 2")}, ("cpu", "cuda", "tpu")
    bounds = model.export(
        tmp_path / "m.jax", shapes, format="jax", platforms=platforms, constraints=["n <= 8"]
    )
    assert bounds == ("n <= 8",)
    np.save(tmp_path / "x.npy", x)
    code = """
        import sys
        sys.modules["mnnjax"] = None
        import jax, numpy as np
        exported = jax.export.deserialize(open(sys.argv[1] + "/m.jax", "rb").read())
        np.save(sys.argv[1] + "/y.npy", exported.call({"x": np.load(sys.argv[1] + "/x.npy")})["y"])
        print(*exported.platforms)
    """
    assert run_in_new_process(code, tmp_path).split() == list(platforms)
    assert_close(np.load(tmp_path / "y.npy"), model(x))


def test_a_jax_artifact_takes_any_batch_though_the_file_has_a_static_one(tmp_path):
    model, x = mnnjax.load(classifier(1)), noise(3, 3, 6, 6)
    model.export(tmp_path / "m.jax", {"x": ("n", 3, 6, 6)}, format="jax")
    exported = jax.export.deserialize(bytearray((tmp_path / "m.jax").read_bytes()))
    assert_close(np.asarray(exported.call({"x": x})["y"]), model(x))


def test_the_least_image_size_is_found_and_checked(tmp_path):
    b = GraphBuilder()
    x = b.conv(b.input("x", (1, 2, None, None), layout="NC4HW4"), noise(3, 2, 3, 3))
    x = b.conv(b.conv(x, noise(2, 3, 1, 1)), noise(2, 2, 3, 3), stride=2, pad=1, name="y")
    model = mnnjax.load(b.build(x))
    assert len(model.export(tmp_path / "m.jax", format="jax")) == 2
    call = jax.export.deserialize(bytearray((tmp_path / "m.jax").read_bytes())).call
    assert_close(np.asarray(call({"x": noise(1, 2, 7, 8)})["y"]), model(noise(1, 2, 7, 8)))
    with pytest.raises(ValueError, match=r"constraint|refining shapes"):
        call({"x": noise(1, 2, 2, 8)})


def test_a_portable_export_names_the_op_that_is_not_static(tmp_path):
    with pytest.raises(mnnjax.Error, match="Range 'steps'"):
        mnnjax.load(sized_by_data()).export(tmp_path / "m", format="jax")
    model = mnnjax.load(reshaped_by_input())
    with pytest.raises(mnnjax.Error, match=r"Reshape 'y'.*pinned="):
        model.export(tmp_path / "m", format="stablehlo")
    model.export(tmp_path / "m", format="stablehlo", pinned={"shape": [3, 4]})
    assert "tensor<3x4xf32>" in (tmp_path / "m").read_text()


def test_stablehlo_takes_inputs_in_the_files_order_and_holds_no_paths(tmp_path):
    b = GraphBuilder()
    product = b.op("MatMul", b.input("z", (2, 3)), b.input("a", (3, 5)), params=s.MatMul())
    mnnjax.load(b.build(product)).export(tmp_path / "m.mlir", format="stablehlo")
    text = (tmp_path / "m.mlir").read_text()
    assert "@main(%arg0: tensor<2x3xf32>, %arg1: tensor<3x5xf32>)" in text
    assert ".py" not in text


def test_iree_runs_the_stablehlo(tmp_path):
    pytest.importorskip("iree.compiler", reason="the test extra installs IREE only on Python 3.14")
    model, x = mnnjax.load(classifier()), noise(2, 3, 6, 6)
    model.export(tmp_path / "digits.mlir", {"x": x.shape})
    np.save(tmp_path / "image.npy", x)
    page = (Path(__file__).parents[2] / "docs/export.md").read_text().replace("\\\n", "")
    for command in (line for line in page.splitlines() if line.startswith("iree-")):
        program, *arguments = command.split()
        subprocess.run([Path(sys.executable).with_name(program), *arguments], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "probabilities.npy"), model(x))
