"""The context that the interpreter passes to a lowering."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp
import numpy as np

from mnnjax.frontend.errors import FormatError, GraphError
from mnnjax.frontend.graph import Graph, Node, Weight, format_tensor_type
from mnnjax.frontend.graph.sources import get_source
from mnnjax.frontend.options import Options
from mnnjax.frontend.schema import Source
from mnnjax.lowering.interpreter.sizes import Size, is_symbolic
from mnnjax.lowering.interpreter.tensor import Array, Tensor

if TYPE_CHECKING:
    from mnnjax.lowering.kernels.primitives import KernelBinder


_FLOAT32 = np.dtype(np.float32)


@dataclass
class OpCounters:
    """Counters for one op of the top graph and its subgraphs, which are checked against `Limits`."""

    iterations: int = 0  # of all its loops, nested ones included
    lowered: int = 0  # ops of subgraphs, once for each time they are traced
    bounds_checks: list[Array] = field(default_factory=list)  # see `control.checks`


@dataclass(frozen=True)
class Scope:
    """The position of an op in the nesting of subgraphs."""

    depth: int = 0
    traced: bool = False  # inside a loop or branch that XLA runs
    counters: OpCounters = field(default_factory=OpCounters)


# Returns an input of the node with a symbol for its value, which only a run can give; or else None.
type SizeBinder = Callable[[Node, Tensor], Tensor | None]


@dataclass
class BaseInterpreter(ABC):
    """The part of the interpreter that lowerings use: its mode, its caches, and subgraph evaluation."""

    graph: Graph  # the top graph, which holds the subgraphs
    options: Options
    shapes_only: bool = False  # weights are not decoded, and results need only the right type
    on_host: bool = False  # every value is a NumPy array
    traced_weights: bool = False  # `Weight.load` may return tracers
    kernels: KernelBinder | None = None  # without them, ops use their reference implementations
    bind_size: SizeBinder | None = None  # set while a generic program is traced
    host_weights: dict[Hashable, Array] = field(default_factory=dict)
    predictions: dict[Hashable, Any] = field(default_factory=dict)  # of result types, before folding

    def abstract(self) -> Self:
        """Return an interpreter of the same graph that only infers types."""
        return type(self)(self.graph, self.options, shapes_only=True)

    @abstractmethod
    def evaluate_subgraph(
        self, call: Call, subgraph: Graph, feeds: Mapping[str, Tensor], traced: bool
    ) -> list[Tensor]: ...


@dataclass
class Call[P]:
    """One application of a lowering to a node."""

    interpreter: BaseInterpreter
    graph: Graph  # the graph or subgraph that holds the node
    node: Node
    params: P
    xp: Any  # NumPy when the op is folded or runs on the host, otherwise `jax.numpy`
    scope: Scope = field(default_factory=Scope)
    flops: int | None = None
    algorithm: str | None = None  # the algorithm chosen, where there is a choice
    # A check for the NumPy fallback: the attributes and the input to lower the op with after the program.
    deferred: tuple[Any, Tensor] | None = None

    @property
    def options(self) -> Options:
        return self.interpreter.options

    @property
    def source(self) -> Source | None:
        """The framework that the node came from, which affects some attributes. None for `GraphBuilder`."""
        return get_source(self.interpreter.graph.metadata, self.node.name)

    @property
    def is_from_tensorflow(self) -> bool:
        return self.source in (Source.TENSORFLOW, Source.TFLITE)

    @property
    def kernels_may_round(self) -> bool:
        """Whether they may use bfloat16. In a loop, that would rule out the faster recurrent kernel."""
        return self.options.precision == "bfloat16" and not self.scope.traced

    def get_kernels(self, *operands: Array | Weight) -> KernelBinder | None:
        """Return the generated kernels, if this op is being compiled with them and no operand is empty."""
        is_compiled = self.xp is not np and all(operand.size for operand in operands)
        return self.interpreter.kernels if is_compiled else None

    def get_lazy_weight(self, name: str, shape: Sequence[int] | None = None) -> Weight | Array:
        """Return a weight without decoding it. During inference, zeros of `shape` replace a missing one."""
        if name in self.node.weights:
            return self.node.weights[name]
        if shape is not None and self.interpreter.shapes_only:
            return np.broadcast_to(np.float32(0), shape)
        raise FormatError(
            f"its {name} is missing from the file; MNN's benchmark files hold no weights, "
            "and can be inspected but not run"
        )

    def assume_at_most(self, size: Size, limit: int) -> bool:
        """Return `size <= limit`, or True for a symbolic `size`, which a generic program then checks."""
        kernels = self.interpreter.kernels
        return kernels.assume_at_most(size, limit) if kernels else is_symbolic(size) or size <= limit

    def weight(self, name: str) -> Array:
        return self.prepare_weight(self.get_lazy_weight(name))

    def optional_weight(self, name: str) -> Array | None:
        return self.weight(name) if name in self.node.weights else None

    def prepare_weight(
        self, weight: Weight | Array, transform: Callable[..., Array] | None = None, *args: Hashable
    ) -> Array:
        """Return `transform(weight, *args)`, computed at compile time if `weight` is a constant."""
        interpreter = self.interpreter
        key = (weight, transform, args) if isinstance(weight, Weight) and interpreter.on_host else None
        if key in interpreter.host_weights:
            return interpreter.host_weights[key]
        if isinstance(weight, Weight):
            weight = jnp.zeros(weight.shape, weight.dtype) if interpreter.shapes_only else weight.load()
        array = transform(weight, *args) if transform else weight
        if key:
            interpreter.host_weights[key] = array
        return array

    def check_size(self, shape: Sequence[Any], dtype: np.dtype = _FLOAT32, what: str = "its result") -> None:
        """Raise LimitError if such an array exceeds `tensor_bytes`. Empty and symbolic axes count as 1."""
        sizes = [int(size) for size in shape if isinstance(size, int | np.integer) and size]
        if min(sizes, default=0) < 0:
            raise GraphError(f"{what} would have the shape {list(shape)}")
        byte_count, limits = math.prod(sizes) * dtype.itemsize, self.options.limits
        if byte_count > limits.tensor_bytes:
            limits.check("tensor_bytes", byte_count, f"{what} {format_tensor_type(shape, dtype)}")

    def as_op(self, op: str, params: Any, weights: Mapping[str, Weight]) -> Call:
        """Return a call for the lowering of `op`, to which this lowering delegates."""
        return replace(self, node=replace(self.node, op=op, params=params, weights=weights), params=params)

    def count_iterations(self, count: int) -> None:
        self.scope.counters.iterations += count
        self.options.limits.check("loop_iterations", self.scope.counters.iterations, "the loop")

    def subgraph(self, name: str) -> Graph:
        if name not in self.interpreter.graph.subgraphs:
            raise FormatError(f"its subgraph {name!r} is missing from the file")
        return self.interpreter.graph.subgraphs[name]

    def evaluate(self, subgraph: Graph, feeds: Mapping[str, Tensor], traced: bool = False) -> list[Tensor]:
        """Return the outputs of `subgraph`. `traced` marks the body of a loop or branch that XLA runs.

        Raises ConstantRequiredError if the subgraph has an op that can only run in the NumPy fallback.
        """
        return self.interpreter.evaluate_subgraph(self, subgraph, feeds, traced)
