"""Finds the file's ops in the text of an optimized XLA program."""

import ast
import math
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass

_COMPUTATION = re.compile(r"(?:ENTRY )?%(\S+) \(")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*)")
_OP_NAME = re.compile(r'op_name=("(?:[^"\\]|\\.)*")')
_PRODUCTS = {"dot", "convolution"}
_FREE = {"parameter", "constant", "bitcast", "broadcast", "reshape", "tuple", "get-tuple-element"}
_CONTAINERS = {"while", "conditional", "call"}


def find_scope(path: str, scopes: Container[str]) -> str | None:
    """The outermost op in a JAX name stack."""
    return next((part for part in path.split("/") if part in scopes), None)


def unescape(literal: str) -> str:
    """A string as HLO quotes it, which is also how Python writes bytes."""
    return ast.literal_eval("b" + literal).decode(errors="replace")


def find_line_scope(line: str, scopes: Container[str]) -> str | None:
    found = _OP_NAME.search(line)
    return find_scope(unescape(found[1]), scopes) if found else None


@dataclass(frozen=True)
class _Instruction:
    name: str
    opcode: str
    elements: int
    operands: list[str]
    callee: str | None  # of a fusion
    parameter: int | None
    scope: str | None


@dataclass(frozen=True)
class Kernel:
    """An instruction that XLA runs as a unit."""

    scopes: list[str]  # the ops that it works for, the one with most work first
    is_container: bool  # other kernels may run inside it
    is_unnamed_product: bool  # XLA dropped its name, so `scopes` holds the op that reads its result


class Module:
    def __init__(self, text: str, scopes: Container[str]) -> None:
        self._instructions: dict[str, _Instruction] = {}
        self._bodies: dict[str, list[_Instruction]] = {}
        self._users: dict[str, list[_Instruction]] = defaultdict(list)
        body: list[_Instruction] = []
        for line in text.split("\n"):
            if start := _COMPUTATION.match(line):
                body = self._bodies[start[1]] = []
            elif found := _INSTRUCTION.match(line):
                body.append(instruction := _parse(found, find_line_scope(line, scopes)))
                self._instructions[instruction.name] = instruction
                for operand in instruction.operands:
                    self._users[operand].append(instruction)

    def __contains__(self, name: object) -> bool:
        return name in self._instructions

    def kernel(self, name: str) -> Kernel:
        instruction = self._instructions[name]
        parts = [part for part in self._parts(instruction) if part.opcode not in _FREE]
        products = [part for part in parts if part.opcode in _PRODUCTS]
        work: Counter[str] = Counter()
        for part in parts:
            if part.scope:  # a reduction's work is in what it reads
                read = (self._instructions[o].elements for o in part.operands if "reduce" in part.opcode)
                work[part.scope] += max([part.elements, *read])
        leaders = [part.scope for part in products]
        unnamed = bool(products) and not any(leaders)
        if unnamed or not work:
            leaders = [instruction.scope or self._reader(instruction)]
        scopes = dict.fromkeys([*leaders, *(scope for scope, _ in work.most_common())])
        return Kernel([scope for scope in scopes if scope], instruction.opcode in _CONTAINERS, unnamed)

    def _parts(self, instruction: _Instruction) -> Iterator[_Instruction]:
        if instruction.callee is None:
            yield instruction
        for inner in self._bodies.get(instruction.callee or "", ()):
            yield from self._parts(inner)

    def _reader(self, instruction: _Instruction) -> str | None:
        """The nearest op that reads the instruction's result, also inside a fusion."""
        queue, seen = [instruction], {instruction.name}
        for current in queue:
            if current.scope and current.callee is None and current.opcode != "parameter":
                return current.scope
            for user in self._users[current.name]:
                position = user.operands.index(current.name)
                entries = [i for i in self._bodies.get(user.callee or "", ()) if i.parameter == position]
                queue += [each for each in (*entries, user) if each.name not in seen]
                seen.update(each.name for each in (*entries, user))
        return next((each.scope for each in queue if each.scope), None)


def _parse(found: re.Match[str], scope: str | None) -> _Instruction:
    name, shape, opcode, rest = found.groups()
    operands, _, attributes = rest.partition(")")
    dims = re.search(r"\[([\d,]*)\]", shape)
    elements = math.prod(map(int, re.findall(r"\d+", dims[1]))) if dims else 1
    callee = re.search(r"calls=%([^\s,]+)", attributes) if opcode == "fusion" else None
    parameter = int(operands) if opcode == "parameter" else None
    names = re.findall(r"%([^\s,]+)", operands)
    return _Instruction(name, opcode, elements, names, callee[1] if callee else None, parameter, scope)
