"""Helpers for reading and flattening jaxprs."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

from jax.core import Atom, ShapedArray

from mnnjax.lowering.jax_core import DropVar, Jaxpr, JaxprEqn, Literal, Var

_CALL_BODIES = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "eval_jaxpr": "call_jaxpr"}


def get_aval(atom: Atom) -> ShapedArray:
    return cast(ShapedArray, atom.aval)


def is_rounding_guard(equation: JaxprEqn) -> bool:
    """Outside XLA, such an equation only broadcasts its first operand."""
    return (
        equation.primitive.name == "jit"
        and equation.params["name"] == "guard_rounding"  # in `formulas.py`
        and get_aval(equation.invars[0]).dtype == get_aval(equation.outvars[0]).dtype
    )


def get_variables(atoms: Iterable[Atom]) -> set[Var]:
    return {atom for atom in atoms if isinstance(atom, Var)}


def find_ancestors(equations: Sequence[JaxprEqn], results: Sequence[Atom]) -> list[JaxprEqn]:
    """Return the equations that `results` depend on, and those with effects."""
    needed, ancestors = get_variables(results), []
    for equation in reversed(equations):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            ancestors.append(equation)
            needed |= get_variables(equation.invars)
    return ancestors[::-1]


def _get_inlinable_body(equation: JaxprEqn, keeps_metadata: bool) -> Jaxpr | None:
    body = equation.params.get(_CALL_BODIES.get(equation.primitive.name, ""))
    is_kept = (keeps_metadata and equation.ctx.xla_metadata) or is_rounding_guard(equation)
    return None if body is None or body.consts or is_kept else body


def inline_calls(jaxpr: Jaxpr, keeps_metadata: bool = True) -> Jaxpr:
    """Inline calls, such as the `jit` inside `jnp.where`, and drop dead code, which would block fusion.

    Rounding guards stay, and with `keeps_metadata` so do calls that carry XLA metadata.
    An inlined equation takes the op name of its outermost call.
    """
    equations: list[JaxprEqn] = []

    def copy_body(body: Jaxpr, arguments: Sequence[Atom], source_info: Any) -> list[Atom]:
        renamed: dict[Var, Atom] = dict(zip(body.all_invars, arguments, strict=True))

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [atom if isinstance(atom, Literal) else renamed[atom] for atom in atoms]

        for equation in body.eqns:
            inputs, location = read(equation.invars), source_info or equation.source_info
            if callee := _get_inlinable_body(equation, keeps_metadata):
                renamed.update(zip(equation.outvars, copy_body(callee, inputs, location), strict=True))
            else:
                outputs = [each if isinstance(each, DropVar) else Var(each.aval) for each in equation.outvars]
                equations.append(equation.replace(invars=inputs, outvars=outputs, source_info=location))
                renamed.update(zip(equation.outvars, outputs, strict=True))
        return read(body.outvars)

    outputs = copy_body(jaxpr, jaxpr.all_invars, None)
    return jaxpr.replace(eqns=find_ancestors(equations, outputs), outvars=outputs)
