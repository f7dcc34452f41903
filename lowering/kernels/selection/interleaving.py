"""Fuses a channel shuffle of two halves into the kernel that computes one of them.

The epilogue pairs each result with an element of the other half, and stores the pair as one 64-bit element.
"""

from dataclasses import replace

import numpy as np

from mnnjax.lowering.jax_core import JaxprEqn, Var
from mnnjax.lowering.kernels.codegen.formula import FLOAT32, Formula, Step
from mnnjax.lowering.kernels.jaxprs import get_aval
from mnnjax.lowering.kernels.library.output import Output
from mnnjax.lowering.kernels.operations import Copy
from mnnjax.lowering.kernels.selection.dataflow import Dataflow, is_reshape
from mnnjax.lowering.kernels.selection.fusion import Fusion
from mnnjax.lowering.kernels.view import LayoutError, View, check_contiguous_rows

_PAIR = np.dtype(np.int64)


class _InterleavedFusion(Fusion):
    def create_output(self, destination: View) -> Output:
        pairs = destination.reinterpret(_PAIR)
        view = self.to_operation_shape(pairs.reshape(pairs.shape[:-1]))
        check_contiguous_rows(view)
        return Output(view, self.operands, self.epilogue)


def _find_concatenation(dataflow: Dataflow, transpose: JaxprEqn) -> JaxprEqn | None:
    """Return the concatenation of two halves of the last axis that only `transpose` reads, to interleave."""
    if transpose.primitive.name != "transpose":
        return None
    x, equation = get_aval(transpose.invars[0]), transpose
    rank = len(x.shape)
    swaps_last_axes = transpose.params["permutation"] == (*range(rank - 2), rank - 1, rank - 2)
    if not (swaps_last_axes and x.dtype == FLOAT32 and x.size):
        return None
    while equation is transpose or is_reshape(equation):
        source = equation.invars[0]
        if not isinstance(source, Var) or source not in dataflow.producers or len(dataflow.uses[source]) > 1:
            return None
        equation = dataflow.producers[source]
    if equation.primitive.name != "concatenate" or equation.params["dimension"] != rank - 2:
        return None
    has_halves = [get_aval(atom).shape for atom in equation.invars] == [(*x.shape[:-2], x.shape[-1])] * 2
    return equation if has_halves else None


def fuse_interleaving(dataflow: Dataflow, fusions: dict[Var, Fusion], transpose: JaxprEqn) -> Fusion | None:
    """Return the fusion that computes `transpose`. `fusions` holds the earlier ones, by result."""
    if not (concatenation := _find_concatenation(dataflow, transpose)):
        return None
    first, second = concatenation.invars
    result = transpose.outvars[0]
    fusion = fusions.get(second) if isinstance(second, Var) and len(dataflow.uses[second]) == 1 else None
    if not fusion or fusion.reduced_rank:
        fusion = Fusion(Copy(get_aval(second).shape), [second], transpose, result)
    count = fusion.epilogue.parameter_count  # the index of the new parameter
    steps = [
        step._replace(inputs=tuple(index + (index >= count) for index in step.inputs))
        for step in fusion.epilogue.steps
    ]
    steps.append(Step("pair", (count, count + len(steps) if steps else 0), _PAIR))
    try:
        operands = (*fusion.operands, fusion.to_operation_shape(dataflow.find_view(first)))
    except LayoutError:
        return None
    epilogue = Formula(count + 1, tuple(steps))
    return replace(_InterleavedFusion(**vars(fusion)), result=result, operands=operands, epilogue=epilogue)
