"""The `mnnjax` command."""

import atexit
import gc

from mnnjax.runtime.cli.commands import app


def main() -> None:
    # Imports create many lasting objects, which each collection and the interpreter's exit would traverse.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    app(prog_name="mnnjax")
