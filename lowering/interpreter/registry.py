"""The registry of ops: one `Lowering` per op type."""

import inspect
import math
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from mnnjax.frontend.errors import FormatError, GraphError, UnsupportedError
from mnnjax.frontend.graph import Node
from mnnjax.frontend.schema import Extra, Plugin
from mnnjax.lowering import ops
from mnnjax.lowering.interpreter.batch_rules import BatchRule


@dataclass(frozen=True)
class Lowering:
    """An op's function, and the properties that the compiler relies on. The defaults promise nothing."""

    # `function(call, *input_tensors)` returns a Tensor, or an array in logical order that takes the first
    # input's layout, or a list of either.
    function: Callable[..., Any]
    params: tuple[type, ...] = ()  # the attribute tables that it accepts as `call.params`
    arithmetic: bool = True  # it costs one FLOP per result element, unless it sets `call.flops`
    grows: bool = True  # a result may have more elements than the product of the input sizes
    folds: bool = True  # if False, `call.xp` is NumPy only in the fallback, and the op checks result sizes
    batch_rule: BatchRule | None = None  # when the rows of a batch stay independent
    copied_inputs: slice | None = None  # set if each result element is a copy from these inputs, or zero

    def params_of(self, node: Node) -> Any:
        """Return the attributes of `node`, or the defaults if it has none."""
        if not self.params or isinstance(node.params, self.params):
            return node.params
        if node.params is None:
            return self.params[0]()
        raise FormatError(
            f"expected the table {self.params[0].__name__}, got {type(node.params).__name__}; "
            "the file is corrupt, or so old that this op id had another meaning"
        )

    @cached_property
    def _input_counts(self) -> tuple[int, float]:
        _, *inputs = inspect.signature(self.function, annotation_format=Format.STRING).parameters.values()
        named = [each for each in inputs if each.kind != each.VAR_POSITIONAL]
        return sum(each.default is each.empty for each in named), len(named) if named == inputs else math.inf

    def check_inputs(self, node: Node) -> None:
        min_count, max_count = self._input_counts
        if not min_count <= len(node.inputs) <= max_count:
            bound = f"at least {min_count}" if len(node.inputs) < min_count else f"at most {max_count}"
            raise GraphError(f"expected {bound} inputs, got {len(node.inputs)}")


OPS: dict[str, Lowering] = {}  # of the families that are imported so far


def op_key(node: Node) -> str:
    """Return the node's key in `OPS`: `Extra:Name` or `Plugin:Name` for an op with a type string."""
    named = node.op in ("Extra", "Plugin") and isinstance(node.params, Extra | Plugin)
    return f"{node.op}:{node.params.type}" if named else node.op


def is_supported(node: Node) -> bool:
    if (key := op_key(node)) not in OPS:
        ops.register_until(lambda: key in OPS)
    return key in OPS


def get_lowering(node: Node) -> Lowering:
    if not is_supported(node):
        raise UnsupportedError(f"expected an op that mnnjax implements, got {op_key(node)}")
    return OPS[op_key(node)]


def op[F: Callable[..., Any]](
    *names: str, params: type | tuple[type, ...] = (), **properties: Any
) -> Callable[[F], F]:
    """Register a function as the lowering of the op types `names`. Keywords are the fields of `Lowering`."""

    def register(function: F) -> F:
        tables = params if isinstance(params, tuple) else (params,)
        OPS.update(dict.fromkeys(names, Lowering(function, tables, **properties)))
        return function

    return register


elementwise_op = partial(op, grows=False)
movement_op = partial(op, arithmetic=False, grows=False)
copy_op = partial(movement_op, copied_inputs=slice(1))
