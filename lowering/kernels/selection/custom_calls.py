"""Turns each run of kernel calls into one custom call, whose intermediate buffers share an arena.

XLA's time to compile and load a program grows with the square of its custom calls. Passing an array through
XLA also copies it, so kernels use a call's NumPy inputs and results in place: those are the host arrays.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Atom
from jax.interpreters import mlir

from mnnjax.lowering.jax_core import Jaxpr, JaxprEqn, Primitive, Var, subjaxprs
from mnnjax.lowering.kernels.codegen.formula import FLOAT32
from mnnjax.lowering.kernels.execution.handler import (
    HANDLER_NAME,
    MAX_HOST_ARRAYS,
    ArrayTypes,
    BufferIndex,
    HostArrays,
)
from mnnjax.lowering.kernels.jaxprs import find_ancestors, get_aval, get_variables, inline_calls
from mnnjax.lowering.kernels.operations import Scheduler
from mnnjax.lowering.kernels.primitives import operation_p
from mnnjax.lowering.kernels.selection.arena_plan import plan_arena
from mnnjax.lowering.kernels.selection.calls import (
    Item,
    KernelCall,
    group_calls,
    list_launches,
    list_operands,
)
from mnnjax.lowering.kernels.selection.chains import chain_calls
from mnnjax.lowering.kernels.selection.dataflow import is_reshape
from mnnjax.lowering.kernels.selection.select import Selector

type Locations = Mapping[Any, tuple[int, int]]  # each buffer's index, and its offset there in bytes

# XLA holds a custom call's operands and results until it ends, so merging larger ones would cost memory.
_MAX_MERGED_SIZE = 1 << 20  # elements

kernel_call_p = Primitive("kernel_call")
kernel_call_p.multiple_results = True
kernel_call_p.def_abstract_eval(lambda *operands, index, host_result_count, results: results)
mlir.register_lowering(
    kernel_call_p,
    lambda context, *operands, index, host_result_count, results: jax.ffi.ffi_lowering(HANDLER_NAME)(
        context, *operands, host_result_count=np.int64(host_result_count), index=np.int64(index)
    ),
    cacheable=False,  # no two calls have one index, and JAX would wrap each in a function
)


class CustomCall(NamedTuple):
    calls: list[KernelCall]
    locations: Locations
    arena_bytes: int


class Selection(NamedTuple):
    jaxpr: Jaxpr  # it returns a scalar in place of each host result
    custom_calls: list[CustomCall]  # by their index in the launch table
    host_arrays: HostArrays
    is_direct: bool  # the jaxpr is one custom call on host arrays, which needs no XLA


def replace_operations(jaxpr: Jaxpr, scheduler: Scheduler, merges_calls: bool = True) -> Selection:
    """Replace the operations of `jaxpr`, whose first input is the context, with custom calls.

    Without `merges_calls`, each kernel call is a custom call of its own, which listings and profiles name.
    """
    rewriter = _Rewriter(scheduler, merges_calls)
    context, *inputs = jaxpr.invars
    jaxpr = rewriter.rewrite_subjaxprs(jaxpr)
    items = Selector(jaxpr, scheduler).select()
    if merges_calls:
        items = chain_calls(items, jaxpr.outvars, scheduler)
    sources = _find_host_results(items, jaxpr.outvars)
    operands = set(list_operands([item for item in items if isinstance(item, KernelCall)]))
    input_indices = [index for index, var in enumerate(inputs) if var in operands]
    is_direct = (
        merges_calls
        and 0 < len(sources) == len(jaxpr.outvars)
        and len(input_indices) == len(operands)
        and all(isinstance(item, KernelCall) or is_reshape(item) for item in items)
    )
    groups = list(group_calls(items) if is_direct else group_calls(items, rewriter.can_merge))
    if not is_direct:
        # XLA orders custom calls only by the buffers that it holds.
        shared = {var for run in groups if isinstance(run, list) for var in list_operands(run)}
        sources = dict([item for item in sources.items() if item[1] not in shared][: MAX_HOST_ARRAYS // 2])
        input_indices = input_indices[: MAX_HOST_ARRAYS - len(sources)]
    scalars = {var: Var(jax.core.ShapedArray((), FLOAT32)) for var in sources.values()}
    outputs = [scalars[sources[i]] if i in sources else atom for i, atom in enumerate(jaxpr.outvars)]
    host_variables = [*(inputs[index] for index in input_indices), *scalars]
    equations = rewriter.create_equations(groups, context, jaxpr.outvars, host_variables, scalars)
    return Selection(
        jaxpr.replace(eqns=find_ancestors(equations, outputs), outvars=outputs),
        rewriter.custom_calls,
        HostArrays(_get_types(inputs, input_indices), _get_types(jaxpr.outvars, sources), len(outputs)),
        is_direct,
    )


@dataclass
class _Rewriter:
    scheduler: Scheduler
    merges_calls: bool
    custom_calls: list[CustomCall] = field(default_factory=list)

    def can_merge(self, call: KernelCall) -> bool:
        sizes = (get_aval(var).size for var in (call.result, *call.operands))
        return self.merges_calls and max(sizes) <= _MAX_MERGED_SIZE

    def rewrite_subjaxprs(self, jaxpr: Jaxpr) -> Jaxpr:
        """Inline the calls in `jaxpr`, and replace the operations in its loops and branches."""
        jaxpr = inline_calls(jaxpr)
        if any(equation.primitive.name == "scan" for equation in jaxpr.eqns):
            from mnnjax.lowering.kernels.selection.recurrence import replace_scans

            jaxpr = replace_scans(jaxpr)
        equations = [
            equation.replace(params={name: self._rewrite(value) for name, value in equation.params.items()})
            for equation in jaxpr.eqns
        ]
        return jaxpr.replace(eqns=equations)

    def _rewrite(self, parameter: Any) -> Any:
        if type(parameter) is tuple and any(isinstance(item, Jaxpr) for item in parameter):
            return tuple(map(self._rewrite, parameter))
        if not (isinstance(parameter, Jaxpr) and _has_operations(parameter)):
            return parameter
        body = self.rewrite_subjaxprs(parameter)
        context = next((each.invars[0] for each in body.eqns if each.primitive is operation_p), None)
        if not isinstance(context, Var):
            return body
        groups = list(group_calls(Selector(body, self.scheduler).select(), self.can_merge))
        return body.replace(eqns=self.create_equations(groups, context, body.outvars, [], {}))

    def create_equations(
        self,
        groups: Sequence[JaxprEqn | list[KernelCall]],
        context: Var,
        outputs: Sequence[Atom],
        host_variables: Sequence[Var],
        scalars: Mapping[Var, Var],
    ) -> list[JaxprEqn]:
        """`scalars` replace the host results. They only tell XLA when the call has ended."""
        host_locations = {
            var: (index, 0) for index, var in enumerate(host_variables, BufferIndex.HOST_ARRAYS)
        }
        visible = get_variables(outputs)
        for group in groups:
            visible |= get_variables(list_operands(group) if isinstance(group, list) else group.invars)

        def create_equation(calls: list[KernelCall]) -> JaxprEqn:
            operands = [var for var in list_operands(calls) if var not in host_locations]
            results = [call.result for call in calls if call.result in visible]
            numbered = enumerate([*operands, *results], BufferIndex.OPERANDS)
            locations = {var: (index, 0) for index, var in numbered} | host_locations
            arena = plan_arena(list_launches(calls), lambda buffer: buffer not in locations)
            locations |= {buffer: (BufferIndex.ARENA, offset) for buffer, offset in arena.offsets.items()}
            self.custom_calls.append(CustomCall(calls, locations, arena.byte_count))
            outvars = [scalars.get(var, var) for var in results]
            if arena.byte_count:
                outvars.append(Var(jax.core.ShapedArray((arena.byte_count // FLOAT32.itemsize,), FLOAT32)))
            parameters = {
                "index": len(self.custom_calls) - 1,
                "host_result_count": sum(var in scalars for var in results),
                "results": tuple(var.aval for var in outvars),
            }
            return calls[-1].launches[-1][1].replace([context, *operands], outvars, kernel_call_p, parameters)

        return [create_equation(group) if isinstance(group, list) else group for group in groups]


def _has_operations(jaxpr: Jaxpr) -> bool:
    return any(each.primitive is operation_p for each in jaxpr.eqns) or any(
        map(_has_operations, subjaxprs(jaxpr))
    )


def _get_types(atoms: Sequence[Atom], indices: Iterable[int]) -> ArrayTypes:
    return {index: (get_aval(atoms[index]).shape, get_aval(atoms[index]).dtype) for index in indices}


def _find_host_results(items: Sequence[Item], outputs: Sequence[Atom]) -> dict[int, Var]:
    """Return, by the index of an output, the kernel's result that it reshapes and XLA doesn't read."""
    equations = [item for item in items if isinstance(item, JaxprEqn)]
    use_counts = Counter(map(id, [*(atom for each in equations for atom in each.invars), *outputs]))
    reshaped = {id(each.outvars[0]): each.invars[0] for each in equations if is_reshape(each)}
    results = {id(item.result): item.result for item in items if isinstance(item, KernelCall)}
    sources = {}
    for index, atom in enumerate(outputs):
        while use_counts[id(atom)] == 1 and id(atom) in reshaped:
            atom = reshaped[id(atom)]
        if use_counts[id(atom)] == 1 and id(atom) in results:
            sources[index] = results[id(atom)]
    return sources
