"""A small typed builder over llvmlite. Python's operators on a `Value` emit LLVM instructions.

Python runs at generation time: `for` over a list unrolls, and `if` selects the code to emit. `loop` and
`when` emit run-time control flow. Arithmetic is IEEE 754, and only `multiply_add` fuses.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

BOOL, INT8, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
FLOAT16, FLOAT32, POINTER, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()

type Operand = Value | int | float
type Index = Value | int

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def get_builder() -> ir.IRBuilder:
    return _builder.get()


def to_llvm_type(dtype: np.dtype) -> ir.Type:
    return BOOL if dtype.kind == "b" else FLOAT32 if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)


def _define_operator(integer: str, floating: str = "", reflected: bool = False) -> Callable[..., Value]:
    def emit(self: Value, other: Operand) -> Value:
        operands = self.ir, self.coerce(other).ir
        instruction = getattr(get_builder(), floating if self.is_float else integer)
        return Value(instruction(*(reversed(operands) if reflected else operands)))

    return emit


def _define_comparison(symbol: str) -> Callable[..., Value]:
    def emit(self: Value, other: Operand) -> Value:
        builder = get_builder()
        compare = builder.fcmp_ordered if self.is_float else builder.icmp_signed
        return Value(compare(symbol, self.ir, self.coerce(other).ir))

    return emit


@dataclass(eq=False)
class Value:
    """A scalar or a vector. A Python number beside it takes its type."""

    ir: Any

    __add__ = __radd__ = _define_operator("add", "fadd")
    __sub__, __rsub__ = _define_operator("sub", "fsub"), _define_operator("sub", "fsub", reflected=True)
    __mul__ = __rmul__ = _define_operator("mul", "fmul")
    __truediv__, __rtruediv__ = _define_operator("", "fdiv"), _define_operator("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _define_operator("udiv"), _define_operator("urem")  # of non-negative integers
    __and__, __or__, __xor__ = _define_operator("and_"), _define_operator("or_"), _define_operator("xor")
    __lshift__, __rshift__ = _define_operator("shl"), _define_operator("ashr")
    __lt__, __le__, __gt__, __ge__, equals = map(_define_comparison, ("<", "<=", ">", ">=", "=="))

    def __neg__(self) -> Value:
        return Value(get_builder().fneg(self.ir)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a Value is only known at run time; use `when` or `select`")

    @property
    def lanes(self) -> int | None:
        """The length of a vector, or None for a scalar."""
        return getattr(self.ir.type, "count", None)

    @property
    def element_type(self) -> ir.Type:
        return getattr(self.ir.type, "element", self.ir.type)

    @property
    def is_float(self) -> bool:
        return self.element_type == FLOAT32

    def coerce(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else constant(other, self.element_type, self.lanes)

    def cast(self, instruction: str, element_type: ir.Type) -> Value:
        """Convert each element with an LLVM cast `instruction`, such as "bitcast" or "sitofp"."""
        return Value(getattr(get_builder(), instruction)(self.ir, _vectorize(element_type, self.lanes)))

    def reinterpret(self, element_type: ir.Type) -> Value:
        """Return the bits of this vector as a vector of `element_type`, which may have another size."""
        old, new = (getattr(each, "width", 32) for each in (self.element_type, element_type))
        return Value(
            get_builder().bitcast(self.ir, ir.VectorType(element_type, (self.lanes or 1) * old // new))
        )

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Return the lanes at `indices` of this vector followed by `other`."""
        mask = ir.Constant(ir.VectorType(INT32, len(indices)), list(indices))
        return Value(get_builder().shuffle_vector(self.ir, (self if other is None else other).ir, mask))

    def broadcast(self, lanes: int) -> Value:
        """Return a vector with this scalar in each of its `lanes`."""
        return Value(get_builder().bitcast(self.ir, ir.VectorType(self.ir.type, 1))).shuffle([0] * lanes)


@dataclass(eq=False)
class Variable:
    """A value that changes in a `loop`, which must list it in `carry`."""

    value: Value


@dataclass(frozen=True)
class Pointer:
    """An address. Offsets are 64-bit counts of elements."""

    address: Value
    element_type: ir.Type = FLOAT32

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        address = get_builder().gep(self.address.ir, [to_index(offset).ir], source_etype=self.element_type)
        return Pointer(Value(address), self.element_type)

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Index, value: Operand) -> None:
        (self + offset).store(value if isinstance(value, Value) else constant(value, self.element_type))

    def load(self, lanes: int | None = None) -> Value:
        return Value(get_builder().load(self.address.ir, typ=_vectorize(self.element_type, lanes), align=1))

    def store(self, value: Value) -> None:
        get_builder().store(value.ir, self.address.ir, align=1)

    def reinterpret(self, element_type: ir.Type) -> Pointer:
        return Pointer(self.address, element_type)

    def prefetch(self) -> None:
        """Start to read this address into the level 2 cache. An invalid address is ignored."""
        call("llvm.prefetch.p0", VOID, self.address, *(constant(flag, INT32) for flag in (0, 2, 1)))


def _vectorize(element_type: ir.Type, lanes: int | None) -> ir.Type:
    return element_type if lanes is None else ir.VectorType(element_type, lanes)


def constant(number: float | None, element_type: ir.Type = FLOAT32, lanes: int | None = None) -> Value:
    scalar = ir.Constant(element_type, number)
    if lanes is None:
        return Value(scalar)
    return Value(ir.Constant(ir.VectorType(element_type, lanes), [scalar] * lanes))


def create_lane_numbers(lanes: int) -> Value:
    return Value(ir.Constant(ir.VectorType(INT32, lanes), list(range(lanes))))


def to_index(index: Index) -> Value:
    return index if isinstance(index, Value) else constant(index, INT64)


def allocate_stack(count: int, element_type: ir.Type = FLOAT32) -> Pointer:
    builder = get_builder()
    with builder.goto_entry_block():
        address = builder.alloca(element_type, count)
    address.type, address.align = POINTER, 64
    return Pointer(Value(address), element_type)


def align_stack() -> None:
    """Keep this function's spilled vectors within cache lines. It takes a register for the frame pointer."""
    get_builder().function.attributes.alignstack = 64


def call(function: str | Value, result_type: ir.Type, *arguments: Value) -> Value:
    """Call a function by name (an intrinsic, one of this module's or the C library's), or by address."""
    builder = get_builder()
    signature = ir.FunctionType(result_type, [argument.ir.type for argument in arguments])
    if isinstance(function, Value):
        callee = builder.inttoptr(function.ir, ir.PointerType(signature))
    else:
        callee = builder.module.globals.get(function) or ir.Function(builder.module, signature, function)
    return Value(builder.call(callee, [argument.ir for argument in arguments]))


def call_intrinsic(name: str, *arguments: Value) -> Value:
    """Call an LLVM intrinsic on float32 values of one type, such as "sqrt"."""
    first = arguments[0]
    return call(f"llvm.{name}.{f'v{first.lanes}' if first.lanes else ''}f32", first.ir.type, *arguments)


def multiply_add(a: Value, b: Operand, addend: Operand) -> Value:
    return call_intrinsic("fma", a, a.coerce(b), a.coerce(addend)) if a.is_float else a * b + addend


def forbid_reassociation(sums: Value) -> Value:
    """Without this, LLVM reassociates the integer additions of an unrolled loop, and then spills the sums."""
    return call_intrinsic("arithmetic.fence", sums.reinterpret(FLOAT32)).reinterpret(sums.element_type)


def forbid_reordering() -> None:
    """Emit a label that no instruction crosses. Without it, LLVM may hoist loads and spill the sums."""
    call("llvm.codeview.annotation", VOID, Value(get_builder().module.add_metadata([])))


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    typed = next((each for each in (if_true, if_false) if isinstance(each, Value)), to_index(0))
    return Value(get_builder().select(condition.ir, typed.coerce(if_true).ir, typed.coerce(if_false).ir))


def is_any_lane_true(mask: Value) -> Value:
    return ~Value(get_builder().bitcast(mask.ir, ir.IntType(mask.lanes))).equals(0)


def find_first_true_lane(mask: Value) -> Value:
    """Return the int32 number of the first true lane, of which `mask` must have one."""
    bits = Value(get_builder().bitcast(mask.ir, ir.IntType(mask.lanes))).cast("zext", INT32)
    return call("llvm.cttz.i32", INT32, bits, constant(True, BOOL))


def reduce_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the lanes, a power of two, into a vector of one lane."""
    while half := (vector.lanes or 0) // 2:
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector


def minimum(value: Value, bound: Operand) -> Value:
    """Return `value`, even NaN, unless it is above `bound`."""
    return select(value > bound, bound, value)


def maximum(value: Value, bound: Operand) -> Value:
    """Return `value`, even NaN, unless it is below `bound`."""
    return select(value < bound, bound, value)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with get_builder().if_then(condition.ir):
        yield


def loop_while(condition: Callable[[], Value], carry: Sequence[Variable] = ()) -> Iterator[None]:
    """Emit the body of the Python `for` statement once, as a loop that runs while `condition()` holds."""
    builder = get_builder()
    entry = builder.block
    header, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(header)
    builder.position_at_end(header)
    phis = [builder.phi(variable.value.ir.type) for variable in carry]

    def merge_from(block: ir.Block) -> None:
        for phi, variable in zip(phis, carry, strict=True):
            phi.add_incoming(variable.value.ir, block)
            variable.value = Value(phi)

    merge_from(entry)
    builder.cbranch(condition().ir, body, end)
    builder.position_at_end(body)
    yield
    merge_from(builder.block)
    builder.branch(header)
    builder.position_at_end(end)


def loop(start: Index, stop: Index, step: Index = 1, carry: Sequence[Variable] = ()) -> Iterator[Value]:
    """Like `range` with a positive `step`, at run time."""
    index = Variable(to_index(start))
    for _ in loop_while(lambda: index.value < stop, [index, *carry]):
        yield index.value
        index.value += step


@contextmanager
def define_function(
    module: ir.Module, name: str, result_type: ir.Type, parameter_types: Sequence[ir.Type]
) -> Iterator[list[Value]]:
    """Yield the function's parameters, and emit its body. It returns null or nothing."""
    function = module.globals.get(name) or ir.Function(
        module, ir.FunctionType(result_type, parameter_types), name
    )
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    with _builder.set(builder):
        yield [Value(parameter) for parameter in function.args]
    if result_type == VOID:
        builder.ret_void()
    else:
        builder.ret(ir.Constant(result_type, None))
