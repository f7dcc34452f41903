"""Coverage-guided fuzzing of the parsers, with atheris. Further arguments go to libFuzzer.

PYTHONPATH=tests/helpers python tests/fuzz/guided.py model|weights|export -runs=100000
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["mnnjax"]):
    import mnnjax
    from mnnjax.frontend.format import encodings
    from mnnjax.frontend.format.reader import read
    from mnnjax.frontend.format.writer import write

from campaign import CPU_SECONDS, MEMORY_BYTES, load_fully
from seeds import build_seeds


def decode_weights(data):
    packed = read(data, mnnjax.schema.PackedWeights)
    count, _ = encodings.read_weight_header(packed)
    if count < 1 << 20:  # `load` holds the count against the limits
        assert encodings.decode(packed).shape == (count,)


def build_corpus(target):
    if target == "export":
        return [path.read_bytes() for path in Path(__file__).parents[1].glob("data/*.mnnjax")]
    files = [data for data, _ in build_seeds()]
    if target == "model":
        return files
    tables = (op.params for data in files for op in read(data, mnnjax.schema.Net).ops)
    return [write(table.packed) for table in tables if getattr(table, "packed", None)]


def main(target, *flags):
    parser = {"model": load_fully, "export": load_fully, "weights": decode_weights}[target]

    def run_case(data):
        with suppress(mnnjax.Error):
            parser(data)

    with tempfile.TemporaryDirectory() as directory:
        for number, data in enumerate(build_corpus(target)):
            Path(directory, str(number)).write_bytes(data)
        caps = (f"-rss_limit_mb={MEMORY_BYTES >> 20}", f"-timeout={CPU_SECONDS}")
        atheris.Setup([sys.argv[0], directory, *caps, *flags], run_case)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
