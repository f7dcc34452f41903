"""Lowerings and merge rules that users add while their program runs."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from mnnjax.frontend import passes
from mnnjax.frontend.errors import UnsupportedError, check_name
from mnnjax.frontend.format.blobs import blob_weight
from mnnjax.frontend.graph import Node
from mnnjax.frontend.passes.engine import RuleFunction
from mnnjax.frontend.schema import Attribute, Extra, Plugin
from mnnjax.frontend.schema.op_types import OP_TYPES, Trait

if TYPE_CHECKING:
    from mnnjax.lowering.interpreter.call import Call
    from mnnjax.lowering.interpreter.tensor import Tensor


version = 0  # part of each program's key, so that models compile again after a change
_replaced: dict[str, list[tuple[dict[str, Any], str, Any]]] = {}  # by name: (table, key, former entry)


def op[F: Callable[..., Any]](name: str) -> Callable[[F], F]:
    """Register `function(*arrays, **attributes)` as the lowering of an op type.

    `name` is one of MNN's op types, or the type string of an `Extra` or `Plugin` op (`"Extra:Name"` where
    it is both). The function takes JAX arrays in logical order and returns one, or a tuple. Keyword-only
    parameters receive the op's attributes and weights of those names.
    """
    from mnnjax.lowering import ops
    from mnnjax.lowering.interpreter import registry

    ops.register_all()

    keys = [name] if name in OP_TYPES or ":" in name else [name, f"Extra:{name}", f"Plugin:{name}"]

    def register(function: F) -> F:
        lowering = _wrap_lowering(function)
        if name in registry.OPS and name in OP_TYPES:
            _record_replaced(name, OP_TYPES, [name])
            OP_TYPES[name] = OP_TYPES[name]._replace(traits=OP_TYPES[name].traits | Trait.OVERRIDDEN)
        _record_replaced(name, registry.OPS, keys)
        registry.op(*keys)(lowering)
        return function

    return register


def rule(*roots: str) -> Callable[[RuleFunction], RuleFunction]:
    """Register `function(graph, node)` as a merge rule under its own name, for nodes of the `roots` types.

    It returns the nodes that replace `node`, or a string that says why it declined, or None.
    """

    def register(function: RuleFunction) -> RuleFunction:
        _record_replaced(function.__name__, passes.RULES, [function.__name__])
        return passes.rule(*roots)(function)

    return register


def unregister(name: str) -> None:
    """Undo `op` or `rule` for `name`, and restore what it replaced. Raises InputError for an unknown name."""
    global version
    check_name(name, _replaced, "nothing was registered as")
    for table, key, former in reversed(_replaced.pop(name)):
        if former is None:
            del table[key]
        else:
            table[key] = former
    version += 1


def has_extensions() -> bool:
    """Return whether an op or a rule is registered. No cache key could cover all that their code reads."""
    return bool(_replaced) or not all(rule.is_built_in for rule in list(passes.RULES.values()))


def _record_replaced(name: str, table: dict[str, Any], keys: list[str]) -> None:
    global version
    _replaced.setdefault(name, []).extend((table, key, table.get(key)) for key in keys)
    version += 1


def get_attributes(node: Node) -> dict[str, Any]:
    """Return the fields of the node's table, or the free-form attributes of an `Extra` or `Plugin`."""
    if isinstance(node.params, Extra | Plugin):
        return {attribute.key: _read_value(attribute) for attribute in node.params.attributes}
    return dict(vars(node.params)) if node.params else {}


def _read_value(attribute: Attribute) -> Any:
    """The file doesn't say which field holds the value, so one that is empty or false reads as 0."""
    if attribute.tensor:
        return blob_weight(attribute.tensor, None).load()
    if attribute.values:
        return tuple(next(iter(attribute.values.changed().values()), ()))
    return attribute.string or attribute.real or attribute.boolean or attribute.integer


def _wrap_lowering(function: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def lowering(call: Call, *inputs: Tensor) -> Any:
        import jax
        import jax.numpy as jnp

        given = get_attributes(call.node) | {name: call.weight(name) for name in call.node.weights}
        keywords = {key: value for key, value in given.items() if takes_all or key in parameters}
        if isinstance(call.params, Extra | Plugin) and (ignored := sorted(given.keys() - keywords.keys())):
            raise UnsupportedError(f"its lowering doesn't take the attributes {ignored}")

        def apply() -> Any:
            return function(*(jnp.asarray(tensor.dense) for tensor in inputs), **keywords)

        if call.xp is not np:
            return apply()
        with jax.ensure_compile_time_eval():  # a folded op must give NumPy arrays
            return jax.tree.map(np.asarray, apply())

    return lowering
