"""Translates a jaxpr's elementwise equations to the steps of a formula."""

from collections.abc import Sequence

import numpy as np

from mnnjax.lowering.jax_core import JaxprEqn, Literal
from mnnjax.lowering.kernels.codegen.formula import CASTS, FLOAT32, FLOAT_RULES, RULES, STORABLE_DTYPES, Step
from mnnjax.lowering.kernels.jaxprs import get_aval


def translate_equation(equation: JaxprEqn, inputs: Sequence[int]) -> Step:
    name = equation.primitive.name
    attributes = (bool(equation.params["rounding_method"]),) if name == "round" else ()
    return Step(name, tuple(inputs), get_aval(equation.outvars[0]).dtype, attributes)


def is_translatable(equation: JaxprEqn) -> bool:
    """Return whether `equation` is elementwise and has a rule for its dtypes."""
    name = equation.primitive.name
    if name not in RULES and name not in FLOAT_RULES and name not in CASTS:
        return False
    sources, result = [get_aval(atom).dtype for atom in equation.invars], get_aval(equation.outvars[0]).dtype
    if not all(dtype in STORABLE_DTYPES or dtype == np.bool_ for dtype in (*sources, result)):
        return False
    if name == "select_n":
        return sources[0] == np.bool_ and len(sources) == 3
    if name == "bitcast_convert_type":
        return sources[0].itemsize == result.itemsize
    if np.uint8 in (*sources, result):  # every other rule is for signed integers
        return False
    if name == "shift_right_arithmetic":  # LLVM leaves longer shifts undefined
        return isinstance(bits := equation.invars[1], Literal) and 0 <= bits.val < 8 * result.itemsize
    if name == "rem":
        return result == np.int32
    if name in FLOAT_RULES:
        return result == FLOAT32
    return np.bool_ not in sources or name in ("and", "or", "xor", "not", "convert_element_type")
