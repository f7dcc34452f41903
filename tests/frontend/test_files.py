"""Wrong files, hostile files, and odd files that must still load."""

import gzip
import os
import struct
import tracemalloc

import numpy as np
import onnx
import pytest
from oracle import noise
from raw_files import convolution, input_op, negate, net, op

import mnnjax
from mnnjax import Limits
from mnnjax import schema as s
from mnnjax.frontend.format.writer import write
from mnnjax.runtime import demo

MODEL = demo.MODEL_PATH.read_bytes()
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
X = np.float32([1, -2])


def with_op(kind, params=None, **fields):
    return net(input_op(2), op(kind, (0,), (1,), params, **fields))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty; download"),
        (MODEL[:3], "truncated"),
        (MODEL[: len(MODEL) // 2], "truncated.*download or copy it again"),
        (LFS_POINTER, "Git LFS pointer.*git lfs pull"),
        (b"\n\n<!DOCTYPE html>\n<html>", "web page; download the raw file"),
        (b"404: Not Found", "is text"),
        (onnx.helper.make_model(onnx.GraphProto(name="g")).SerializeToString(), "ONNX model; convert"),
        (b"\x1c\0\0\0TFL3" + bytes(40), "TFLite model; convert"),
        (gzip.compress(MODEL), "gzip; unpack"),
        (noise(64).tobytes(), r"not an MNN model.*\.weight"),
        (write(s.Net()), "holds no ops"),
        (with_op(9999), "op type 9999"),
        (with_op("ReLU", params_type=200), "newer than mnnjax knows; upgrade"),
        (with_op("Im2Col"), "meant FloorMod until 2021.*convert the model again"),
        (with_op("DynamicQuant", s.GroupNorm()), "meant QuantizeLinear until 2023"),
        (with_op("Softmax", s.Pool()), "expected the table Axis, got Pool"),
        (with_op("RNNSequenceGRU", s.GRU(forward_gate_weight=s.Blob(dims=(8,)))), r"before 1\.1\.6"),
        (
            net(negate(0, 1), described=(s.TensorDescribe(regions=(s.Region(),)),)),
            "static model in MNN's early",
        ),
        (convolution(bias=None), "benchmark files"),
        (convolution(external=(0, 64, 16)), "load it by path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_explained(data, message):
    with pytest.raises(mnnjax.Error, match=message):
        mnnjax.load(data).compile()


@pytest.mark.parametrize(
    ("make", "message"),
    [(os.mkdir, "is a directory"), (os.mkfifo, "device or a pipe"), (lambda path: None, "No such file")],
)
@pytest.mark.parametrize("name", ["model.mnn", "model.mnn.weight"])
def test_a_path_that_is_not_a_file(tmp_path, name, make, message):
    make(tmp_path / name)
    if name.endswith("weight"):
        (tmp_path / "model.mnn").write_bytes(convolution(external=(0, 64, 16)))
    with pytest.raises(mnnjax.FormatError, match=message):
        mnnjax.load(tmp_path / "model.mnn")


@pytest.mark.parametrize(
    ("extent", "contents", "message"),
    [
        ((0, 64, 16), bytes(79), "has 79 bytes but needs 80"),
        ((0, 64, 4), LFS_POINTER, "the weight file is a Git LFS pointer"),
        ((-8, 64, 16), bytes(80), "weight file"),
        ((0, 2**62, 2**62), bytes(80), "weight file"),
        ((0, 63, 16), bytes(80), "expected external data"),
    ],
)
def test_a_wrong_weight_file_is_explained(tmp_path, extent, contents, message):
    (tmp_path / "model.mnn").write_bytes(convolution(external=extent))
    (tmp_path / "model.mnn.weight").write_bytes(contents)
    with pytest.raises(mnnjax.FormatError, match=message):
        mnnjax.load(tmp_path / "model.mnn")


@pytest.mark.parametrize("name", ["../secret", "{outside}/secret", "link", "", "loop", "a\0b"])
def test_weights_cannot_come_from_outside_the_directory(tmp_path, name):
    directory = tmp_path / "model"
    directory.mkdir()
    (tmp_path / "secret").write_bytes(bytes(80))
    for link, target in (("link", "../secret"), ("model.mnn.weight", "../secret"), ("loop", "loop")):
        (directory / link).symlink_to(target)
    (directory / "model.mnn").write_bytes(
        convolution(external=(0, 64, 16), path=name.format(outside=tmp_path))
    )
    with pytest.raises(mnnjax.FormatError, match=r"outside the model's directory|symbolic links|not a path"):
        mnnjax.load(directory / "model.mnn")


@pytest.mark.parametrize("name", ["", "parts/weights.bin"])
def test_weights_are_found_in_a_subdirectory_and_in_a_download_cache(tmp_path, name):
    store, directory = tmp_path / "blobs", tmp_path / "snapshot"
    (directory / "parts").mkdir(parents=True)
    store.mkdir()
    (store / "a").write_bytes(convolution(external=(0, 64), path=name))
    for path in (store / "b", directory / "parts/weights.bin"):
        path.write_bytes(np.eye(4, dtype="<f4").tobytes())
    (directory / "model.mnn").symlink_to(store / "a")
    (directory / "model.mnn.weight").symlink_to(store / "b")
    weight = mnnjax.load(directory / "model.mnn").graph.nodes[0].weights["weight"]
    np.testing.assert_array_equal(weight.load().squeeze(), np.eye(4))


def calling(*calls):
    """A file whose top graph calls subgraph "0"; subgraph i is an If between the two named in `calls[i]`."""

    def branch(then, otherwise):
        return op("If", (0,), (1,), s.If(then_graph=str(then), else_graph=str(otherwise)))

    bodies = [*((branch(*pair),) for pair in calls), (negate(0, 1),)]
    parts = tuple(s.SubGraph(name=str(i), tensor_names=("x", "y"), ops=ops) for i, ops in enumerate(bodies))
    return net(input_op(1), branch(0, 0), subgraphs=parts)


def aliased(first, copies):
    """A file that lists one op many times, at four bytes each."""
    data = bytearray(net(first, *[s.Op()] * copies))
    start = data.index(struct.pack("<I", copies + 1)) + 4
    offsets = np.frombuffer(data, "<u4", copies + 1, start)
    offsets[:] = offsets[0] - 4 * np.arange(copies + 1)
    return bytes(data)


def sparse(size):
    return s.PackedWeights(index=np.zeros(1), alpha=np.ones(1), weight_size=size)


def constant(**blob):
    return net(op("Const", None, (0,), s.Blob(**blob)), negate(0, 1))


HOSTILE = {
    "refers to tensor 7": net(input_op(2), negate(7, 1)),
    "refers to tensor -2": net(input_op(2), negate(0, -2)),
    "depends on its own output": net(negate(1, 0), negate(0, 1)),
    "outputs that no op produces": net(input_op(2), negate(0, 1), output_names=("z",)),
    "contains itself": calling((1, 1), (0, 0)),
    "subgraph '9' is missing": calling((1, 9)),
    "subgraph_depth=12": calling(*((i + 1, i + 1) for i in range(500))),
    "tables overlap": aliased(op("Const", None, (0,), s.Blob(dims=(9000,), float32s=np.ones(9000))), 3001),
    "weight_growth=64": convolution(packed=sparse(2**30)),
    "its weight needs.*tensor_bytes": convolution(packed=sparse(2**32 - 4)),
    "its shape needs.*tensor_bytes": net(input_op(2**20, 2**20), negate(0, 1)),
    "Input.dims lists 99 axes": net(input_op(*[1] * 99), negate(0, 1)),
    "its value needs.*tensor_bytes": constant(dims=(0, 2**30, 2**30, 2**30)),
    "holds 2 values": constant(dims=(2**20, 2**20), float32s=X),
    "lists 20,000 axes; the most is 16": with_op("Reshape", s.Reshape(dims=(2**30,) * 20_000)),
}


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("message", HOSTILE)
def test_a_hostile_file_is_rejected_before_it_costs_memory(message):
    def refuse():
        with pytest.raises(mnnjax.Error, match=message):
            mnnjax.load(HOSTILE[message])

    assert peak_bytes(refuse) < 4 << 20


def test_a_long_name_is_not_copied_for_each_write():
    data = net(input_op(2), *[negate(0, 1)] * 500, names=("x", "y" * 100_000))
    assert peak_bytes(lambda: mnnjax.load(data)) < 4 << 20


@pytest.mark.parametrize(
    ("data", "limit", "needed"),
    [
        (net(input_op(2), negate(0, 1)), "ops", 2),
        (calling((1, 1), (2, 2), (3, 3)), "ops", 31),
        (net(input_op(2), negate(0, 1), described=(s.TensorDescribe(),) * 160), "ops", 10),
        (calling((1, 1), (2, 2)), "subgraph_depth", 3),
        (convolution(packed=sparse(2**20)), "tensor_bytes", 2**22),
        (convolution(packed=sparse(2**27), bias=None), "weight_growth", 128),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_can_be_set(data, limit, needed):
    mnnjax.load(data, limits=Limits(**{limit: needed}))
    with pytest.raises(mnnjax.LimitError, match=rf"needs {needed:,}.*raise it with.*Limits\({limit}="):
        mnnjax.load(data, limits=Limits(**{limit: needed - 1}))


STRING = op("Const", None, (2,), s.Blob(dtype=s.DataType.STRING, strings=("label",)))
GPU_LIBRARY = s.ExtraInfo(buffer=np.full(3, 99))


@pytest.mark.parametrize(
    "data",
    [
        net(input_op(2), negate(0, 0), negate(0, 1), negate(1, 1)),
        net(negate(2, 1), op("Identity", (0,), (2,)), input_op(2), names="xyz"),
        net(negate(0, 1)),
        net(input_op(2), negate(0, 1), names=("x", "x")),
        net(input_op(2), negate(0, 1), names=("", "")),
        net(input_op(2), STRING, negate(0, 1), names="xyz"),
        net(input_op(2), negate(0, 1), extra_info=GPU_LIBRARY),
        net(input_op(2), op("UnaryOp", (0, -1), (1,), s.UnaryOp(operation=s.Unary.NEG))),
    ],
    ids=["in place", "unordered", "no Input", "same names", "no names", "unused string", "old slot 2", "-1"],
)
def test_an_odd_file_still_runs(data):
    np.testing.assert_array_equal(mnnjax.load(data)(X), -X)


def test_a_string_constant_is_rejected_where_it_is_used():
    with pytest.raises(mnnjax.UnsupportedError, match=r"Const 'z'.*STRING"):
        mnnjax.load(net(STRING, negate(2, 1), names="xyz"))


def test_an_input_omitted_before_another_is_empty():
    omitted, custom = mnnjax.load(net(input_op(2), op("Extra", (0, -1, 0), (1,)))).graph.nodes
    assert custom.inputs == ("x", *omitted.outputs, "x")
    assert omitted.weights["value"].size == 0


@pytest.mark.parametrize(("version", "shape"), [("", (None, None, 3)), ("2.0.0", (None, 0, 3))])
def test_zero_is_an_open_size_only_in_early_files(version, shape):
    data = net(input_op(-1, 0, 3), negate(0, 1), extra_info=s.ExtraInfo(version=version))
    assert mnnjax.load(data).inputs["x"].shape == shape


def test_unlisted_outputs_come_in_the_order_of_their_indexes():
    data = net(input_op(2), negate(0, 2), negate(0, 1), names="xyz")
    assert list(mnnjax.load(data).outputs) == ["y", "z"]


def test_a_dead_op_adds_no_input():
    data = net(input_op(2), negate(0, 1), negate(2, 3), names="xyab", output_names=("y",))
    assert mnnjax.load(data)([1, 2]).tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x40" + bytes(7) + b'{"w": {}}', "safetensors"),
        (b"GGUF\x03" + bytes(20), "GGUF"),
        (b"\x89HDF\r\n", "HDF5"),
    ],
)
def test_other_model_formats_are_named(data, cause):
    with pytest.raises(mnnjax.FormatError, match=cause):
        mnnjax.load(data)
