import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from int8_graphs import packed_conv
from oracle import assert_close, converted, mnn_outputs, noise
from samples import classifier, run_in_new_process, with_external_weights
from saved_models import assert_mnn_agrees, encodings

import mnnjax
from mnnjax import GraphBuilder
from mnnjax import schema as s
from mnnjax.frontend.format.saving import serialize
from mnnjax.frontend.io.atomic import open_atomic


def two_convolutions(directory, *flags, scaled=True):
    from onnx import helper, numpy_helper

    nodes = [
        helper.make_node("Conv", ["x", "w1"], ["h"], name="first"),
        helper.make_node("Transpose", ["h"], ["t"], perm=[0, 1, 3, 2]),
        helper.make_node("Conv", ["t", "w2"], ["c"], name="second"),
        helper.make_node("Mul", ["c", "k" if scaled else "c"], ["y"]),
    ]
    arrays = {"w1": noise(32, 8, 3, 3), "w2": noise(8, 32, 3, 3), "k": noise(1, 8, 2, 3)}
    x, y = (helper.make_tensor_value_info(n, 1, d) for n, d in (("x", (1, 8, 7, 6)), ("y", None)))
    graph = helper.make_graph(
        nodes, "g", [x], [y], [numpy_helper.from_array(a, n) for n, a in arrays.items()]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return mnnjax.load(converted(model, directory, *flags))


@pytest.mark.parametrize("flags", [("--weightQuantBits", "4"), ("--fp16",), ("--saveExternalData",)])
def test_only_changed_weights_lose_their_encoding(tmp_path, flags):
    model = two_convolutions(tmp_path, *flags)
    params = model.to_jax()[1]
    first = next(name for name, weights in params.items() if "weight" in weights)
    params[first]["weight"] *= 0.3
    feeds = {"x": noise(1, 8, 7, 6)}
    saved = assert_mnn_agrees(model.with_params(params), tmp_path, feeds)
    assert encodings(saved) == encodings(model) | {(first, "weight"): "float32"}
    assert_close(saved.run(feeds)["y"], model.run(feeds)["y"] * 0.3, 1e-4)


def test_a_static_model_keeps_its_regions(tmp_path):
    model, feeds = two_convolutions(tmp_path, "--saveStaticModel", scaled=False), {"x": noise(1, 8, 7, 6)}
    model.with_params({}).save(tmp_path / "saved.mnn")
    assert_close(
        mnn_outputs(tmp_path / "saved.mnn", feeds)["y"], mnn_outputs(tmp_path / "model.mnn", feeds)["y"]
    )


def test_a_merged_graph_stays_valid_for_open_sizes(tmp_path):
    b = GraphBuilder()
    x = b.input("x", (None, 3, None, None))
    conv = b.convert(b.conv(b.convert(x, "NC4HW4"), noise(3, 3, 1, 1)), "NCHW")
    flat = b.op("Reshape", b.op("ReLU", b.binary("ADD", conv, noise(3, 1, 1))), [-1], params=s.Reshape())
    model = mnnjax.load(b.build(b.op("Reshape", flat, b.op("Shape", x), params=s.Reshape(), name="y")))
    feeds = [{"x": noise(1, 3, 4, 4)}, {"x": noise(2, 3, 5, 7)}]
    saved = assert_mnn_agrees(model.merged(), tmp_path, *feeds)
    assert not {"BinaryOp", "ReLU"} & {node.op for node in saved.graph.nodes}
    assert_close(saved.run(feeds[1])["y"], model.run(feeds[1])["y"])


def test_a_built_graph_runs_in_mnn(tmp_path):
    assert_mnn_agrees(mnnjax.load(classifier()), tmp_path, {"x": noise(2, 3, 6, 6)})


def test_with_params_copies_and_leaves_the_original_alone():
    model, head, x = mnnjax.load(classifier()), np.zeros((16, 4), np.float32), noise(1, 3, 6, 6)
    changed = model.with_params({"head": {"value": head}})
    head += 1
    assert not changed(x).any()
    assert model(x).any()


def test_saving_over_the_source_takes_its_external_weights_in(tmp_path):
    path = with_external_weights(tmp_path, 3)
    path.chmod(0o640)
    mnnjax.load(path).save(path)
    assert mnnjax.load(path.read_bytes())(np.ones((1, 4)))[0].tolist() == [3] * 4
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("method", ["save", "export"])
def test_a_failure_leaves_the_old_file_whole(tmp_path, method):
    (path := tmp_path / "old").write_bytes(b"old")
    full = mock.patch("os.fsync", side_effect=OSError(28, "No space left on device"))
    with full, pytest.raises(mnnjax.Error, match="No space left"):
        getattr(mnnjax.load(classifier()), method)(path)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["old"])


def test_a_kill_leaves_the_old_file_whole(tmp_path):
    mnnjax.load(classifier()).save(path := tmp_path / "model.mnn")
    before = path.read_bytes()
    code = """
        import os, sys, mnnjax
        os.fsync = lambda descriptor: os._exit(0)
        mnnjax.load(sys.argv[1]).with_params({"conv1": {"bias": [0] * 8}}).save(sys.argv[1])
        print("survived")
    """
    assert (run_in_new_process(code, path), path.read_bytes()) == ("", before)


def test_what_cannot_be_written_is_explained(tmp_path):
    model = mnnjax.load(graph := classifier())
    with pytest.raises(mnnjax.Error, match="it is a directory"):
        model.save(tmp_path)
    with pytest.raises(mnnjax.Error, match="No such file"):
        model.save(tmp_path / "missing" / "model.mnn")
    unknown = replace(graph, nodes=(*graph.nodes[:-1], replace(graph.nodes[-1], op="Novel")))
    with pytest.raises(mnnjax.Error, match="MNN has no such op"):
        mnnjax.load(unknown).save(tmp_path / "model.mnn")


@pytest.mark.parametrize("name", ["protected.mnn", "link.mnn"])
def test_a_read_only_file_is_kept(tmp_path, name):
    (path := tmp_path / "protected.mnn").write_bytes(b"old")
    path.chmod(0o444)
    (tmp_path / "link.mnn").symlink_to(path)
    with pytest.raises(mnnjax.InputError, match="read-only"):
        mnnjax.load(classifier()).save(tmp_path / name)
    assert path.read_bytes() == b"old"


def test_the_next_save_removes_the_temporary_file_of_a_killed_save(tmp_path):
    code = """
        import os, sys, mnnjax
        os.fsync = lambda descriptor: os._exit(0)
        mnnjax.load(mnnjax.demo.MODEL_PATH).save(sys.argv[1])
    """
    run_in_new_process(code, tmp_path / "model.mnn")
    assert len(os.listdir(tmp_path)) == 1
    mnnjax.load(classifier()).save(tmp_path / "model.mnn")
    assert os.listdir(tmp_path) == ["model.mnn"]


def test_overlapping_saves_both_succeed(tmp_path):
    with open_atomic(tmp_path / "file") as first:
        first.write(b"first")
        with open_atomic(tmp_path / "file") as second:
            second.write(b"second")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"second"]


def test_merging_keeps_compressed_weights():
    builder = GraphBuilder()
    y = packed_conv(builder, builder.input("x", (1, 6, 2, 2), layout="NC4HW4"), (5, 6, 1, 1), name="conv")
    model = mnnjax.load(serialize(builder.build(builder.op("ReLU", builder.binary("MUL", y, 3.0)))))
    assert encodings(model.merged())["conv", "weight"] == "int8"


def test_merging_keeps_compressed_weights_after_an_upsampling():
    builder = GraphBuilder()
    x = builder.input("x", (1, 32, 2, 2), layout="NC4HW4")
    x = builder.op("Interp", x, resize_type=1, height_scale=2.0, width_scale=2.0)
    model = mnnjax.load(serialize(builder.build(packed_conv(builder, x, (5, 32, 1, 1), name="conv"))))
    assert encodings(model.merged())["conv", "weight"] == "int8"


def test_a_merged_graph_stays_valid_beyond_the_declared_size():
    builder = GraphBuilder()
    features = builder.conv(builder.input("x", (1, 3, 1, 1), layout="NC4HW4"), noise(4, 3, 1, 1))
    rows = builder.op("Reshape", builder.convert(features, "NCHW"), dims=(-1, 4))
    model, x = mnnjax.load(builder.build(builder.binary("ADD", rows, noise(4)))), noise(1, 3, 2, 3)
    assert_close(model.merged()(x), model(x))


@pytest.mark.parametrize(
    ("name", "cause"), [("model.jax", "jax.export artifact"), ("model.MLIR", "StableHLO")]
)
def test_the_suffix_selects_the_export_format(tmp_path, name, cause):
    mnnjax.load(classifier(batch=1)).export(tmp_path / name)
    with pytest.raises(mnnjax.FormatError, match=cause):
        mnnjax.load(tmp_path / name)
