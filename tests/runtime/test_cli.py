"""The `mnnjax` command."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from command_line import cli, report
from oracle import assert_close, noise
from PIL import ExifTags, Image
from typer.testing import CliRunner

import mnnjax
from mnnjax.runtime import demo
from mnnjax.runtime.cli.commands import app

DEMO = demo.MODEL_PATH
DIGITS = demo.samples()[0]
NAMES = ["zéro", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
COLOR = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GREY = COLOR[..., 0]
SECOND_PIXEL = np.arange(24).reshape(4, 6, 1) == 1
HOSTILE = "[red]x[/red]\x1b[2J\nnext"


@pytest.fixture(autouse=True)
def _in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def echo_model(shape=(1, 3, 4, 6), name="x", **spec):
    """A model whose output is its input."""
    b = mnnjax.GraphBuilder()
    mnnjax.load(b.build(b.op("Identity", b.input(name, shape, **spec), name=f"{name}!"))).save("echo.mnn")
    return "echo.mnn"


def difference_model():
    b = mnnjax.GraphBuilder()
    mnnjax.load(b.build(b.binary("SUB", b.input("a", (2,)), b.input("b=c", (2,))))).save("difference.mnn")
    return "difference.mnn"


def result_of(*arguments):
    cli("run", *arguments, "-o", "result.npy")
    return np.load("result.npy")


def planes(pixels):
    return np.broadcast_to(np.atleast_3d(pixels), COLOR.shape).transpose(2, 0, 1)[None] / 255


def rotated_with_tag(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(COLOR)).save(path, exif=exif)


def palette(path, **options):
    image = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(4, 6))
    image.putpalette(COLOR.tobytes())
    image.save(path, **options)


@pytest.mark.parametrize(
    ("path", "save", "pixels"),
    [
        ("plain.png", Image.fromarray(COLOR).save, COLOR),
        ("mon été=1 .BMP", Image.fromarray(COLOR).save, COLOR),
        ("alpha.png", Image.fromarray(COLOR).convert("RGBA").save, COLOR),
        ("cmyk.tif", Image.fromarray(COLOR).convert("CMYK").save, COLOR),
        ("palette.gif", palette, COLOR),
        ("clear.png", lambda path: palette(path, transparency=1), np.where(SECOND_PIXEL, 255, COLOR)),
        ("rotated.png", rotated_with_tag, COLOR),
        ("grey.png", Image.fromarray(GREY).save, GREY),
        ("grey alpha.png", Image.fromarray(GREY).convert("LA").save, GREY),
        ("deep.png", Image.fromarray(GREY * np.uint16(257)).save, GREY),
        ("deep.pgm", Image.fromarray(GREY * np.uint16(257)).save, GREY),
        ("big-endian.tif", Image.fromarray((GREY * np.uint16(257)).astype(">u2")).save, GREY),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_gives_its_pixels_however_it_was_saved(path, save, pixels):
    save(path)
    assert_close(result_of(echo_model(), path), planes(pixels))


@pytest.mark.parametrize(
    ("spec", "options", "expected"),
    [
        ({}, "--bgr", planes(COLOR[..., ::-1])),
        ({}, "--mean 0.5,0.4,0.3 --std 0.25", planes(COLOR - 255 * np.array([0.5, 0.4, 0.3])) * 4),
        ({}, "--mean 127.5 --std 128", planes(COLOR - 127.5) * 255 / 128),
        ({}, "--white 255", planes(COLOR) * 255),
        ({"shape": (1, 3, 4, 4)}, "--resize crop", planes(COLOR)[..., 1:5]),
        ({"shape": (1, 3, 6, 6)}, "--resize pad", np.pad(planes(COLOR), [(0, 0), (0, 0), (1, 1), (0, 0)])),
        ({"shape": (None, 3, None, None)}, "", planes(COLOR)),
        ({"shape": (None, 3, None, None)}, "--shape 1,3,4,2 --resize crop", planes(COLOR)[..., 2:4]),
        ({"shape": (3, 4, 6)}, "", planes(COLOR)[0]),
        ({"shape": (1, 4, 6, 3), "layout": "NHWC"}, "", COLOR[None] / 255),
        ({"shape": (1, None, None, 3), "dtype": np.uint8}, "", COLOR[None]),
    ],
)
def test_an_image_is_prepared_for_the_input(spec, options, expected):
    Image.fromarray(COLOR).save("photo.png")
    assert_close(result_of(echo_model(**spec), "photo.png", *options.split()), expected)


@pytest.mark.parametrize("stored", [np.asfortranarray(noise(2, 3)), noise(2, 3).astype(">f8")])
@pytest.mark.parametrize(("path", "save"), [("données 1.NPY", np.save), ("a.npz", np.savez_compressed)])
def test_an_array_gives_its_values_however_it_was_saved(path, save, stored):
    with open(path, "wb") as file:
        save(file, stored)
    assert_close(result_of(echo_model((2, 3)), path), noise(2, 3))


@pytest.mark.parametrize("files", ["5.npy 2.npy", "b=c=2.npy a=5.npy", "2.npy a=5.npy", "both.npz"])
def test_files_go_to_inputs_by_order_or_by_name(files):
    np.save("5.npy", [5, 5])
    np.save("2.npy", [2, 2])
    np.savez("both.npz", **{"b=c": [2, 2], "in:a": [5, 5], "other": [0]})
    assert result_of(difference_model(), *files.split()).tolist() == [3, 3]


@pytest.mark.parametrize(
    "text", ["\n".join(NAMES), "\ufeff" + "\r\n".join(NAMES) + "\r\n\r\n", " \r".join(NAMES)]
)
def test_several_images_are_classified_with_labels(text):
    Path("labels.txt").write_bytes(text.encode())
    for digit in (0, 7):
        Image.fromarray(np.uint8(DIGITS[digit, 0] * 255)).resize((32, 32)).save(f"{digit}.png")
    top = report("run", DEMO, "0.png", "7.png", "--labels", "labels.txt", "--top", 1)["top"]
    assert [(row["file"], row["label"]) for row in top] == [("0.png", "zéro"), ("7.png", "seven")]


def test_inner_tensors_are_saved_by_name():
    np.save("x.npy", DIGITS[:2])
    cli("run", DEMO, "x.npy", "-t", "conv1/add", "-t", "logits", "-o", "out.npz")
    assert {name: x.shape for name, x in np.load("out.npz").items()} == {
        "conv1/add": (2, 14, 8, 8),
        "logits": (2, 10),
    }


def test_a_saved_name_cannot_lead_out_of_a_directory():
    cli("run", echo_model(name="../../x"), "-o", "out.npz")
    assert np.load("out.npz").files == ["%2E%2E/%2E%2E/x!"]


def test_demo():
    assert report("demo")["right"] >= 97


def test_inspect_follows_the_compiler():
    assert report("inspect", DEMO, "--shape", "4,1,8,8")["flops"] == 4 * report("inspect", DEMO)["flops"]
    fired = report("inspect", DEMO, "--stage", "passes", "--skip-rule", "scale_into_conv")["fired"]
    assert {row["rule"] for row in fired} & {"bias_add_into_conv", "scale_into_conv"} == {
        "bias_add_into_conv"
    }
    assert "stablehlo.custom_call" in cli("inspect", DEMO, "--stage", "stablehlo").stdout


def test_inspect_saves_a_drawing_and_a_page():
    cli("inspect", DEMO, "--draw", "graph.svg", "--report", "model.html")
    assert all("conv2/scale" in Path(path).read_text() for path in ("graph.svg", "model.html"))


def test_bench_and_profile():
    bench = report("bench", DEMO, "--shape", "2,1,8,8", "--seconds", 0, "--threads", 1)
    assert bench["inputs"] == [{"tensor": "image", "shape": [2, 1, 8, 8]}]
    assert bench["compile_seconds"] > 0
    assert "conv2" in {row["op"] for row in report("profile", DEMO, "--seconds", 0.05)["ops"]}


def test_compare_finds_a_changed_weight():
    model = mnnjax.load(DEMO)
    model.with_params({"conv2": {"weight": noise(30, 14, 3, 3)}}).save("changed.mnn")
    cli("probe", DEMO, "-o", "reference.npz")
    for reference in (DEMO, "reference.npz"):
        assert report("compare", "changed.mnn", reference, status=3)["first"] == "conv2"


def test_compare_applies_settings_to_the_model_alone():
    assert report("compare", DEMO)["first"] is None
    settings = "--precision", "bfloat16", "--kernels", "xla"
    assert report("compare", DEMO, *settings, "--tolerance", 1e-5, status=3)["first"]


@pytest.mark.parametrize(
    "arguments", ["net.mnnjax --shape 1,1,8,8 --shape image=2,1,8,8 --layout literal", "merged.MNN"]
)
def test_an_export_runs_like_its_model(arguments):
    np.save("x.npy", DIGITS[:2])
    cli("export", DEMO, *arguments.split())
    assert result_of(arguments.split()[0], "x.npy", "--trust").argmax(1).tolist() == [0, 1]


def test_export_with_a_symbol_and_a_pinned_input():
    np.save("2.npy", [2, 2])
    assert report("export", DEMO, "net.mlir", "--shape", "n,1,8,8")["format"] == "stablehlo"
    assert "tensor<?x1x8x8xf32>" in Path("net.mlir").read_text()
    cli("export", difference_model(), "pinned.stablehlo", "--pin", "a=2.npy")
    (signature,) = (line for line in Path("pinned.stablehlo").read_text().splitlines() if "@main(" in line)
    assert "%arg0" in signature
    assert "%arg1" not in signature


def test_cache(cache):
    cli("run", DEMO)
    assert report("cache")["bytes"] > 0
    assert report("cache", "--clear")["bytes"] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect missing.mnn", "can't read 'missing.mnn'"),
        ("inspect .", "is a directory"),
        ("run photo.png echo.mnn", "is an image"),
        ("run echo.mnn missing.png", "can't use 'missing.png': No such file"),
        ("run echo.mnn labels.txt", "cannot identify image"),
        ("run echo.mnn cut.png", "can't use 'cut.png'"),
        ("run echo.mnn objects.npy", "Object arrays cannot be loaded"),
        ("run echo.mnn two.npz", "holds the arrays ['p', 'q'], but the model takes ['x']"),
        ("run echo.mnn two.npz --bgr", "apply to images"),
        ("run echo.mnn wide.tif", "no standard range"),
        ("run echo.mnn y=photo.png", "no input 'y'"),
        ("run echo.mnn photo.png --mean 1,2", "take 1 or 3 numbers"),
        ("run echo.mnn photo.png --std a", "take numbers and commas"),
        ("run echo.mnn photo.png --shape 1,3,99999,99999", "tensor_bytes"),
        ("run echo.mnn --shape 1x3", "integers and commas"),
        ("run echo.mnn --labels labels.txt", "has 2 lines"),
        ("run echo.mnn -o out.txt", "use .npz"),
        ("run echo.mnn -o nowhere/out.npz", "can't write"),
        ("run echo.mnn --precision half", "precision must be one of"),
        ("run echo.mnn --limit ops=1", "past the limit ops=1"),
        ("run echo.mnn --limit opps=1", "--limit takes NAME=NUMBER"),
        ("run difference.mnn photo.png", "not an image with 1, 3 or 4 channels"),
        ("run difference.mnn --shape 2", "write --shape NAME=2"),
        ("inspect echo.mnn --report nowhere/page.html", "No such file"),
        ("export echo.mnn ./echo.mnn", "is the model itself"),
    ],
)
def test_an_error_is_one_line(arguments, message):
    echo_model(), difference_model()
    Image.fromarray(COLOR).save("photo.png")
    Image.fromarray(GREY.astype(np.int32)).save("wide.tif")
    Path("cut.png").write_bytes(Path("photo.png").read_bytes()[:60])
    Path("labels.txt").write_text("cat\ndog\n")
    np.save("objects.npy", np.array([None]))
    np.savez("two.npz", p=1, q=2)
    result = cli(*arguments.split(), status=1)
    (line,) = result.stderr.splitlines()
    assert line.startswith("mnnjax: error: ")
    assert message in line
    assert result.stdout == ""


@pytest.mark.parametrize("command", ["inspect", "run", "probe"])
def test_a_models_text_stays_text(command):
    output = cli(command, echo_model(name=HOSTILE), "--shape", "1", status=1).output
    output += cli(command, "echo.mnn").output
    assert r"[red]x[/red]\x1b[2J\nnext" in output
    assert "\x1b" not in output


def process(*arguments, **streams):
    command = [sys.executable, "-c", "from mnnjax.runtime.cli import main; main()", *map(str, arguments)]
    return subprocess.Popen(
        command, env=os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "ascii"}, **streams
    )


def test_progress_shows_in_a_terminal_and_the_pipe_stays_clean():
    screen, terminal = pty.openpty()
    with process("run", echo_model(name="é"), stdout=subprocess.PIPE, stderr=terminal) as child:
        piped = child.stdout.read()
    shown = os.read(screen, 1 << 16)
    os.close(screen), os.close(terminal)
    assert child.returncode == 0
    assert b"Loading" in shown
    assert piped.startswith(b"Run\n")
    assert b"\x1b" not in piped


@pytest.mark.parametrize("labels", [["a", "b", " "], [" ", "##\u2028", "\x0c"], ["a", "\x85", ""]])
def test_whitespace_can_be_a_label(labels):
    Path("labels.txt").write_text("\n".join(labels) + "\n\n", encoding="utf-8")
    np.save("x.npy", [[3, 2, 1]])
    top = report("run", echo_model((1, 3)), "x.npy", "--labels", "labels.txt")["top"]
    assert [row["label"] for row in top] == labels


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_tables_in_a_legacy_encoding_have_no_escape_sequences(encoding):
    result = CliRunner(charset=encoding).invoke(app, ["run", echo_model((1, 3))])
    assert "-----" in result.stdout and "===" in result.stdout and "\\u" not in result.stdout


def save_digit_directory():
    Path("digits/more").mkdir(parents=True)
    for index, name in enumerate(["0.png", "more/1.PNG", "two=2.png"]):
        Image.fromarray(np.uint8(DIGITS[index, 0] * 255)).save(f"digits/{name}")
    for name in ("._0.png", "notes.txt", "1 broken.jpg"):
        Path("digits", name).write_text("not an image")
    return "digits"


def test_a_directory_gives_a_result_per_file_despite_a_bad_one():
    result = cli("run", DEMO, save_digit_directory(), "--top", 1, "--json", "-o", "all.npz", status=1)
    found = json.loads(result.stdout)
    classes = {row["file"]: row["class"] for row in found["top"]}
    assert classes == dict(zip(["0.png", "more/1.PNG", "two=2.png"], demo.samples()[1], strict=False))
    assert [row["file"] for row in found["failures"]] == ["1 broken.jpg"] and "1 broken.jpg" in result.stderr
    assert np.load("all.npz")["more/1.PNG/probabilities"].shape == (1, 10)


def test_quantize_calibrates_on_a_directory():
    np.savez(f"{save_digit_directory()}/batch.npz", image=DIGITS[:50])
    found = json.loads(cli("quantize", DEMO, "int8.mnn", "--calibration-data", "digits", "--json").stdout)
    int8 = mnnjax.load("int8.mnn")
    assert found["output_error"] < 0.05 and any(node.op == "ConvInt8" for node in int8.runnable.nodes)
    assert (int8(DIGITS).argmax(1) == demo.samples()[1]).mean() >= 0.95
