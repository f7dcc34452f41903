"""Turns a file's tensor indexes, which ops may overwrite, into names that are written once."""

from collections.abc import Iterator
from itertools import count

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError
from mnnjax.frontend.schema.codes import OP_CODES

_MAX_STEM_LENGTH = 200  # of a name that is reused, so that memory stays in proportion to the file


class TensorNamer:
    """Returns each write of a tensor index its own name. An input, or the last write, keeps the file's."""

    def __init__(self, part: s.Net | s.SubGraph) -> None:
        self._file_names = part.tensor_names
        self._taken: set[str] = set()
        self._suffixes = count(1)
        self._written: dict[int, tuple[str, ...]] = {}  # by the op's position
        self.current: dict[int, str] = {}
        self.unwritten: list[str] = []
        inputs_first = sorted(enumerate(part.ops), key=lambda op: (op[1].type != OP_CODES["Input"], -op[0]))
        for op_index, op in inputs_first:
            self._written[op_index] = tuple(map(self._name_tensor, op.outputs or ()))
        for op_index in reversed(range(len(part.ops))):  # a read before any write means the first write
            self.write(op_index, part.ops[op_index])

    def read(self, index: int) -> str:
        if index not in self.current:
            self.current[index] = self._name_tensor(index)
            self.unwritten.append(self.current[index])
        return self.current[index]

    def write(self, op_index: int, op: s.Op) -> tuple[str, ...]:
        self.current.update(zip(op.outputs or (), self._written[op_index], strict=True))
        return self._written[op_index]

    def claim_name(self, name: str) -> str:
        return claim_name(name, self._taken, self._suffixes)

    def _name_tensor(self, index: int) -> str:
        if not 0 <= index < len(self._file_names):
            raise FormatError(f"an op refers to tensor {index}, but the file names {len(self._file_names)}")
        return self.claim_name(self._file_names[index] or f"tensor{index}")


def claim_name(name: str, taken: set[str], suffixes: Iterator[int] | None = None) -> str:
    """Return `name`, with a suffix such as `#2` if it is in `taken`, and add the result to `taken`."""
    unique, suffixes = name, suffixes or count(len(taken))
    while unique in taken:
        unique = f"{name[:_MAX_STEM_LENGTH]}#{next(suffixes)}"
    taken.add(unique)
    return unique
