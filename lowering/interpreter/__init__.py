"""The interpreter. This package exports what an op's lowering is written with."""

from mnnjax.lowering.interpreter.call import Call
from mnnjax.lowering.interpreter.registry import copy_op, elementwise_op, movement_op, op
from mnnjax.lowering.interpreter.sizes import Size, as_float, at_least, is_symbolic
from mnnjax.lowering.interpreter.tensor import Array, Tensor, align_operands, namespace
