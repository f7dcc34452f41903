"""Runs MNN's converter in a child process, so that a crash becomes an error."""

import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from mnnjax.frontend.errors import UnsupportedError
from mnnjax.runtime.loading import load
from mnnjax.runtime.model import Model

# The extension module alone: the wheel's commands and `MNN.tools` install packages and send usage data.
_SCRIPT = "import sys, _tools; _tools.mnnconvert(sys.argv)"
_LOG_LINE_COUNT = 6


def run_converter(source: Path, framework: str, flags: Sequence[str] = ()) -> Model:
    if not find_spec("MNN"):
        raise UnsupportedError(
            "converting needs the MNN wheel: pip install 'mnnjax[convert]'. "
            "MNN has no build for Python 3.15 or later, so convert with Python 3.14"
        )
    with TemporaryDirectory() as directory:  # the converter writes fixed file names in its working directory
        target = Path(directory, "model.mnn")
        arguments = ["-f", framework, "--modelFile", str(source.absolute()), "--MNNModel", target.name]
        process = subprocess.run(
            [sys.executable, "-c", _SCRIPT, *arguments, *flags],
            cwd=directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if process.returncode or not target.exists():
            outcome = f"crashed with status {process.returncode}" if process.returncode else "failed"
            log = " | ".join(process.stdout.strip().splitlines()[-_LOG_LINE_COUNT:])
            raise UnsupportedError(f"MNN's converter {outcome} on {str(source)!r}: {log}")
        return load(target)
