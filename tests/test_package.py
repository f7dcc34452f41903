import ast
import graphlib
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["frontend", "lowering", "runtime"]


def sources(layer):
    return [path for path in (ROOT / layer).rglob("*") if path.is_file() and "__pycache__" not in path.parts]


def list_imports(paths):
    trees = (ast.parse(path.read_text()) for path in paths if path.suffix == ".py")
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way_and_never_to_another_engine(layer):
    above = [f"mnnjax.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :]]
    banned = (
        *above,
        "MNN",
        "_tools",
        "onnx",
        "openvino",
        "scipy",
        "torch",
        "jax._src",
        *["jax"] * (layer == "frontend"),
    )
    allowed = {"jax._src.config.traceback_in_locations_limit"}  # JAX's public setter is process-wide
    # ONNX's reference implementation evaluates ONNX files for `compare` and `convert`, and no MNN model.
    # `jax_core.py` imports public types from where JAX defines them.
    paths = [path for path in sources(layer) if path.name not in ("onnx_reference.py", "jax_core.py")]
    assert {name for name in list_imports(paths) if name.startswith(banned)} <= allowed


def test_the_wheel_holds_every_source_file_and_runs_the_demo(tmp_path):
    copy, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "networks", "*.egg-info")
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", copy], check=True, capture_output=True
    )
    with zipfile.ZipFile(*(copy / "dist").glob("*.whl")) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(site)
    expected = {f"mnnjax/{path.relative_to(ROOT).as_posix()}" for layer in LAYERS for path in sources(layer)}
    assert names == expected | {"mnnjax/__init__.py", "mnnjax/py.typed"}

    code = "import mnnjax.runtime.cli as cli; print(cli.__file__); cli.main()"
    shown = subprocess.run(
        [sys.executable, "-c", code, "demo"], cwd=site, check=True, capture_output=True, text=True
    )
    assert str(site) in shown.stdout and "digit" in shown.stdout


def test_there_are_no_import_cycles():
    """Imports within functions and those for type checking count too."""
    paths = (path for layer in LAYERS for path in sources(layer) if path.suffix == ".py")
    modules = {
        ".".join(("mnnjax", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__"): path
        for path in paths
    }
    dependencies = {
        module: {name if name in modules else name.rpartition(".")[0] for name in list_imports([path])}
        for module, path in modules.items()
    }
    assert set(graphlib.TopologicalSorter(dependencies).static_order()) >= modules.keys()
