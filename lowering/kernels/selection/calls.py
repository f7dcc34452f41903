"""The launches that compute one variable of a jaxpr, and their grouping into runs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from mnnjax.lowering.jax_core import JaxprEqn, Var
from mnnjax.lowering.kernels.launch import Launch
from mnnjax.lowering.kernels.selection.dataflow import is_reshape

type Item = JaxprEqn | KernelCall


@dataclass(frozen=True)
class KernelCall:
    """The launches that compute `result`, in order, each with the equation that it stands for."""

    launches: list[tuple[Launch, JaxprEqn]]
    result: Var

    @cached_property
    def operands(self) -> list[Var]:
        buffers = (view.buffer for launch, _ in self.launches for view in launch.get_views())
        return [*{each: None for each in buffers if isinstance(each, Var) and each is not self.result}]


def list_launches(calls: Iterable[KernelCall]) -> list[Launch]:
    return [launch for call in calls for launch, _ in call.launches]


def list_operands(calls: list[KernelCall]) -> list[Var]:
    """Return the variables that `calls` read and don't compute."""
    results = {call.result for call in calls}
    return [*{var: None for call in calls for var in call.operands if var not in results}]


def group_calls(
    items: Iterable[Item], can_merge: Callable[[KernelCall], bool] = lambda call: True
) -> Iterator[JaxprEqn | list[KernelCall]]:
    """Yield the equations, and each run of calls. No kernel reads a reshape, so those follow the run."""
    run: list[KernelCall] = []
    reshapes: list[JaxprEqn] = []
    for item in items:
        if run and isinstance(item, JaxprEqn) and is_reshape(item):
            reshapes.append(item)
            continue
        if run and not (isinstance(item, KernelCall) and can_merge(run[-1]) and can_merge(item)):
            yield run
            yield from reshapes
            run, reshapes = [], []
        if isinstance(item, KernelCall):
            run.append(item)
        else:
            yield item
    if run:
        yield run
        yield from reshapes
