"""One function per command. Its docstring is its help."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import StrEnum, auto
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from mnnjax.frontend.errors import InputError
from mnnjax.runtime import converter
from mnnjax.runtime.cache.directory import cache_folder, clear_cache
from mnnjax.runtime.cli import digits, language_models
from mnnjax.runtime.cli.console import progress, reporting_errors
from mnnjax.runtime.cli.directories import InputDirectory
from mnnjax.runtime.cli.groups import with_groups
from mnnjax.runtime.cli.images import Preprocessing
from mnnjax.runtime.cli.inputs import InputOptions, read_archive, read_inputs, read_labels
from mnnjax.runtime.cli.language_models import ContextLength, LanguageModelPath, Sampling, SystemPrompt
from mnnjax.runtime.cli.options import (
    Display,
    ModelPath,
    Seconds,
    Settings,
    Shapes,
    parse_shape_sets,
    parse_shapes,
)
from mnnjax.runtime.cli.results import report_directory, run_report, save_arrays
from mnnjax.runtime.demo import MODEL_PATH
from mnnjax.runtime.export.container import is_export
from mnnjax.runtime.export.formats import Format, select_format
from mnnjax.runtime.export.info import inspect_export
from mnnjax.runtime.interface.symbolic_shapes import Sizes
from mnnjax.runtime.workbench import formats
from mnnjax.runtime.workbench.content import Figure
from mnnjax.runtime.workbench.report import Report

TENSORS_DIFFER = 3  # the status of `compare`; 1 is an error and 2 a wrong command line

Tensors = Annotated[
    list[str] | None, Option("--tensor", "-t", metavar="NAME", help="Only this tensor or op. Repeatable.")
]
Output = Annotated[Path | None, Option("--output", "-o", help="Save the arrays as .npz, or one as .npy.")]

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def command(function: Callable[..., None]) -> Callable[..., None]:
    return app.command()(with_groups(reporting_errors()(function)))


def _print_version(asked: bool) -> None:
    if asked:
        print(", ".join(f"{package} {version(package)}" for package in ("mnnjax", "jax", "jaxlib")))
        raise typer.Exit


@app.callback()
def mnnjax(
    _: Annotated[bool, Option("--version", callback=_print_version, help="Print the versions.")] = False,
) -> None:
    """Compile and run MNN models with JAX and XLA."""


@command
def demo(settings: Settings, display: Display) -> None:
    """Read handwritten digits with the bundled model. Needs no download."""
    model = settings.load(MODEL_PATH)
    with progress("Compiling"):
        report = digits.demo_report(model)
    if not display.as_json:
        print(digits.pictures(), end="\n\n")
    display.show(report)


@command
def run(
    path: ModelPath,
    tensors: Tensors = None,
    output: Output = None,
    top: Annotated[int, Option(min=0, help="How many of the best classes to list.")] = 5,
    labels: Annotated[Path | None, Option(help="A text file with one class name per line.")] = None,
    *,
    inputs: InputOptions,
    settings: Settings,
    display: Display,
) -> None:
    """Run a model on arrays or images, and show its outputs and best classes.

    A directory gives one result per file.

    For example: mnnjax run net.mnn cat.jpg --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 -o out.npz
    """
    model, names = settings.load(path), read_labels(labels) if labels else None
    if inputs.directory:
        directory = InputDirectory(inputs.directory, model, inputs.shapes, inputs.images)
        results = directory.map_files(lambda batch: model.run(batch.feeds, tensors or None), "Running")
        display.show(report_directory(directory, results, top, names, output))
        raise typer.Exit(1 if directory.failures else 0)
    with progress("Compiling and running"):
        batch = inputs.read(model)
        outputs = model.run(batch.feeds, tensors or None)
    report = run_report(batch, outputs, top, names)
    if output:
        save_arrays(output, outputs)
    display.show(report)


@command
def generate(
    path: LanguageModelPath,
    prompt: Annotated[str, Argument(help="A message to the model.")],
    raw: Annotated[
        bool, Option("--raw", help="Continue PROMPT as it is, without the chat template.")
    ] = False,
    system_prompt: SystemPrompt = None,
    context_length: ContextLength = None,
    *,
    sampling: Sampling,
    settings: Settings,
) -> None:
    """Stream a language model's reply to one prompt."""
    if raw and system_prompt is not None:
        raise InputError("--system needs the chat template, which --raw turns off")
    messages = [*language_models.create_history(system_prompt), {"role": "user", "content": prompt}]
    llm = settings.load_llm(path, context_length)
    language_models.print_reply(llm.stream(prompt if raw else messages, **vars(sampling)))


@command
def chat(
    path: LanguageModelPath,
    system_prompt: SystemPrompt = None,
    context_length: ContextLength = None,
    *,
    sampling: Sampling,
    settings: Settings,
) -> None:
    """Talk to a language model. Ctrl-C drops a turn, /reset clears the conversation, and Ctrl-D exits."""
    language_models.run_chat(settings.load_llm(path, context_length), system_prompt, vars(sampling))


class Stage(StrEnum):
    FILE = auto()
    PASSES = auto()
    JAXPR = auto()
    STABLEHLO = auto()
    HLO = auto()


@command
def inspect(
    path: ModelPath,
    shapes: Shapes = None,
    stage: Annotated[Stage, Option(help="How far through the compiler to look.")] = Stage.FILE,
    draw: Annotated[Path | None, Option(metavar="FILE", help="Draw the graph, as .svg or .html.")] = None,
    *,
    settings: Settings,
    display: Display,
) -> None:
    """Show a model's inputs, outputs, ops, shapes and FLOPs, or what the compiler makes of it."""
    if language_models.is_language_model(path):
        if shapes or draw or stage != Stage.FILE:
            raise InputError("--shape, --stage and --draw need a .mnn file, such as the directory's llm.mnn")
        from mnnjax.runtime.llm import programs_file

        llm = settings.load_llm(path)
        summary = llm.summary()
        if is_export(programs_path := llm.directory / programs_file.FILE_NAME):
            summary.figures = [*summary.figures, *_describe_export(programs_path)[2:]]
        display.show(summary)
        return
    model = settings.load(path)
    sizes = parse_shapes(model, shapes)
    with progress("Inspecting"):
        report = model.summary(sizes) if stage == Stage.FILE else model.explain(sizes)
        if stage not in (Stage.FILE, Stage.PASSES):
            report = getattr(report, stage)
        if stage == Stage.FILE and is_export(path):
            report.figures = [*report.figures, *_describe_export(path)]
        if draw:
            model.draw(sizes, merged=stage != Stage.FILE).save(draw)
    display.show(report)


def _describe_export(path: Path) -> list[Figure]:
    info = inspect_export(path)
    return [
        Figure("exported_shapes", "Exported shapes", list(info.shapes), _format_shape_sets),
        Figure("constraints", "Constraints", info.constraints, _format_names),
        Figure("cpus", "CPUs", info.cpus, _format_names),
        Figure("threads", "Divided for threads", info.threads),
        Figure("build", "Build", info.build, lambda build: _format_names(map(" ".join, build.items()))),
        Figure("mismatch", "Compatibility", info.mismatch or "", lambda text: text or "runs on this machine"),
    ]


def _format_shape_sets(shape_sets: Iterable[Sizes]) -> str:
    return "; ".join(
        " ".join(f"{name}={','.join(map(str, shape))}" for name, shape in sizes.items())
        for sizes in shape_sets
    )


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"


@command
def probe(
    path: ModelPath,
    tensors: Tensors = None,
    output: Output = None,
    *,
    inputs: InputOptions,
    settings: Settings,
    display: Display,
) -> None:
    """Show statistics of every inner tensor, and the first NaN. Saved, they are a reference for compare."""
    model = settings.load(path)
    with progress("Compiling and running"):
        found = model.probe(inputs.read(model).feeds, tensors or None)
    if output:
        save_arrays(output, found)
    display.show(found)


@command
def bench(
    path: ModelPath, seconds: Seconds = 2, *, inputs: InputOptions, settings: Settings, display: Display
) -> None:
    """Measure compile time and latency percentiles, or a language model's tokens per second."""
    if language_models.is_language_model(path):
        if inputs.files or inputs.shapes:
            raise InputError("a language model takes no input files and no --shape")
        display.show(language_models.measure_generation(settings.load_llm(path), seconds))
        return
    model = settings.load(path)
    with progress("Compiling and measuring"):
        report = model.bench(inputs.read(model).feeds, seconds=seconds)
    display.show(report)


@command
def profile(
    path: ModelPath, seconds: Seconds = 1, *, inputs: InputOptions, settings: Settings, display: Display
) -> None:
    """Measure the time of each op in the compiled program."""
    model = settings.load(path)
    with progress("Compiling and measuring"):
        report = model.profile(inputs.read(model).feeds, seconds=seconds)
    display.show(report)


@command
def compare(
    path: ModelPath,
    reference: Annotated[
        Path | None,
        Argument(help="A model, an .onnx or an .npz. Default: MODEL without merges.", readable=False),
    ] = None,
    tolerance: Annotated[float, Option(min=0, help="The relative error that counts as diverging.")] = 1e-3,
    *,
    inputs: InputOptions,
    settings: Settings,
    display: Display,
) -> None:
    """Find the first op at which a model diverges from a reference. If one does, the status is 3.

    The options for precision, kernels, layout and rules apply to MODEL alone, to compare two settings.
    """
    model, is_saved = settings.load(path), reference is not None and reference.suffix.lower() == ".npz"
    plain = replace(settings, precision=None, kernels=None, layout=None, skip_rules=None, no_compile=False)
    if reference is None:
        plain = replace(plain, precision="float32", skip_rules=["all"])
    is_onnx = reference is not None and reference.suffix.lower() == ".onnx"
    other = reference if reference and (is_saved or is_onnx) else plain.load(reference or path)
    with progress("Compiling and comparing"):
        feeds: Any = None
        if inputs.directory and not is_saved:
            feeds = InputDirectory(inputs.directory, model, inputs.shapes, inputs.images).read_feeds()
        elif inputs.files or not is_saved:
            feeds = inputs.read(model).feeds
        report = model.compare(other, feeds, tolerance=tolerance)
    display.show(report)
    if report.first:
        raise typer.Exit(TENSORS_DIFFER)


@command
def export(
    path: ModelPath,
    target: Annotated[Path, Argument(help="The file to write: .mnnjax, .jax, .stablehlo, .mlir or .mnn.")],
    shapes: Annotated[
        list[str] | None,
        Option("--shape", metavar="[NAME=]SIZES", help="As in n,3,224,224. Repeat a name for more programs."),
    ] = None,
    kind: Annotated[Format | None, Option("--format", help="Default: by the suffix, else mnnjax.")] = None,
    platforms: Annotated[list[str] | None, Option("--platform", help="cpu, cuda, rocm or tpu.")] = None,
    cpus: Annotated[
        list[str] | None, Option("--cpu", help="As in avx2 or avx512. Repeatable. Default: this machine's.")
    ] = None,
    tensors: Tensors = None,
    constraints: Annotated[list[str] | None, Option("--constraint", help="As in 's <= 512'.")] = None,
    pins: Annotated[
        list[str] | None,
        Option("--pin", metavar="NAME=FILE", help="The value of an input that decides shapes."),
    ] = None,
    *,
    settings: Settings,
    display: Display,
) -> None:
    """Write a model compiled, as a jax.export artifact, as StableHLO, or as a merged .mnn file."""
    model = settings.load(path)
    _check_distinct(path, target)
    kind = select_format(target, kind)
    with progress("Exporting"):
        all_constraints = model.export(
            target,
            parse_shape_sets(model, shapes) if shapes else None,
            outputs=tensors or None,
            format=kind,
            cpus=cpus,
            platforms=platforms,
            constraints=constraints or (),
            pinned=read_inputs(model, pins, None, Preprocessing()).feeds if pins else None,
        )
    figures = [
        *_describe_file(target),
        Figure("format", "Format", kind),
        Figure("constraints", "Constraints", all_constraints, _format_names),
    ]
    display.show(Report("Export", figures))


def _check_distinct(path: Path, target: Path) -> None:
    if target.exists() and target.samefile(path):
        raise InputError(f"{str(target)!r} is the model itself; choose another file to write")


def _describe_file(path: Path) -> list[Figure]:
    return [Figure("path", "File", str(path)), Figure("bytes", "Size", path.stat().st_size, formats.size)]


@command
def convert(
    source: Annotated[Path, Argument(help="An ONNX or TensorFlow Lite model.", readable=False)],
    target: Annotated[Path, Argument(help="The .mnn file to write.")],
    verify: Annotated[bool, Option(help="Fail if the converter changes the model.")] = True,
    feeds: Annotated[Path | None, Option(help="An .npz file of inputs to verify on. Default: noise.")] = None,
    tolerance: Annotated[float | None, Option(min=0, help="The largest relative error of an output.")] = None,
    *,
    display: Display,
) -> None:
    """Convert a model to .mnn with MNN's converter, and verify an ONNX conversion against its source."""
    arrays = None if feeds is None else read_archive(feeds)
    with progress("Converting"):
        converter.convert(source, target, verify=verify, feeds=arrays, tolerance=tolerance)
    display.show(Report("Conversion", _describe_file(target)))


@command
def quantize(
    path: ModelPath,
    target: Annotated[Path, Argument(help="The .mnn file to write.")],
    weight_bits: Annotated[int, Option(help="2 to 8, or 16 for float16.")] = 8,
    block_size: Annotated[int | None, Option(help="Input channels per scale. Default: all.")] = None,
    calibration_data: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Images or .npz files. Makes activations int8 too.")
    ] = None,
    calibration_method: Annotated[str, Option(metavar="mse|minmax", help="How to choose ranges.")] = "mse",
    exclude: Annotated[list[str] | None, Option(metavar="NAME", help="Keep this op. Repeatable.")] = None,
    max_error: Annotated[float | None, Option(help="The largest relative error of an output.")] = None,
    validation_data: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="To measure errors on. Default: the calibration data.")
    ] = None,
    shapes: Shapes = None,
    *,
    images: Preprocessing,
    settings: Settings,
    display: Display,
) -> None:
    """Store a model's weights in fewer bits, and with calibration data, compute in int8."""
    model = settings.load(path)
    _check_distinct(path, target)
    calibration, validation = (
        None if directory is None else InputDirectory(directory, model, shapes, images).read_feeds()
        for directory in (calibration_data, validation_data)
    )
    quantized = model.quantize(
        weight_bits=weight_bits,
        block_size=block_size,
        calibration_data=calibration,
        calibration_method=calibration_method,
        nodes_to_exclude=exclude or (),
        max_error=max_error,
        validation_data=None if max_error is None else validation,
    )
    quantized.save(target)
    figures = _describe_file(target)
    if batches := validation or calibration:
        from mnnjax.runtime.quantize.budget import measure_output_error

        error = measure_output_error(quantized, batches, [model.run(feeds) for feeds in batches])
        figures.append(Figure("output_error", "Output error", error, formats.percent))
    tables = [table for table in quantized.summary().tables if table.key == "encodings"]
    display.show(Report("Quantization", figures, tables))


@command
def cache(clear: Annotated[bool, Option("--clear", help="Empty it.")] = False, *, display: Display) -> None:
    """Show where compiled programs are kept. MNNJAX_CACHE moves the cache, or turns it off."""
    freed, directory = clear_cache() if clear else 0, cache_folder()
    size = sum(file.stat().st_size for file in directory.glob("*")) if directory else 0
    figures = [
        Figure("folder", "Directory", directory and str(directory), absent="off"),
        Figure("bytes", "Size", size, formats.size),
        Figure("freed_bytes", "Freed", freed, formats.size),
    ]
    display.show(Report("Compile cache", figures))
