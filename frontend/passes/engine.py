"""Runs merge rules over a graph until none fires."""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from mnnjax.frontend.errors import GraphError
from mnnjax.frontend.graph import Graph, Node, ShapeInferenceResult, TensorSpec, Weight
from mnnjax.frontend.graph.builder import constant_node
from mnnjax.frontend.graph.naming import claim_name
from mnnjax.frontend.schema.op_types import Trait

# The nodes that replace the root; or why a near miss was declined; or None where nothing matches.
type Outcome = list[Node] | str | None
type RuleFunction = Callable[[Rewriter, Node], Outcome]

_MAX_REWRITES_PER_NODE = 50


@dataclass(frozen=True)
class Rule:
    name: str
    roots: tuple[str, ...]  # op types; none means every op
    function: RuleFunction
    summary: str

    @property
    def is_built_in(self) -> bool:
        return self.function.__module__.startswith("mnnjax.")


RULES: dict[str, Rule] = {}


def rule(*roots: str) -> Callable[[RuleFunction], RuleFunction]:
    """Register a merge rule under its function's name, to be tried on each node of the `roots` types.

    The nodes it returns must produce the root's outputs. One that produces an earlier node's outputs
    replaces that node. Nodes left without consumers are dropped.
    """

    def register(function: RuleFunction) -> RuleFunction:
        summary = (function.__doc__ or "").strip().split("\n")[0]
        RULES[function.__name__] = Rule(function.__name__, roots, function, summary)
        return function

    return register


@dataclass(frozen=True)
class Event:
    """A rule that fired on a node, or that declined for `reason`."""

    rule: str
    node: Node
    reason: str | None = None


def identity(node: Node, source: str) -> Node:
    """Return an Identity node that replaces `node` and forwards `source`."""
    return Node("Identity", node.name, (source,), node.outputs, index=node.index)


def merge(
    graph: Graph,
    inferred: ShapeInferenceResult,
    skip: Collection[str] = (),
    observe: Callable[[Event], None] | None = None,
    accept: Callable[[Event, list[Node]], bool] = lambda event, replacement: True,
) -> Graph:
    """Return the graph after all rules but those in `skip`. It holds for the shapes that `inferred` describe.

    A rewrite is applied only if `accept` returns True for it and its replacement nodes.
    """
    rules = [each for each in RULES.values() if each.name not in skip]
    specs, rewrites_left = dict(inferred.specs), _MAX_REWRITES_PER_NODE * len(graph.nodes)
    while True:
        rewriter = Rewriter(graph.pruned(), inferred, specs)
        graph = rewriter.sweep(rules, observe or (lambda event: None), accept, rewrites_left)
        if not rewriter.rewrites:
            return graph
        rewrites_left -= rewriter.rewrites


class Rewriter:
    """One pass over the graph. Its public methods are the queries that a rule may make."""

    def __init__(self, graph: Graph, inferred: ShapeInferenceResult, specs: dict[str, TensorSpec]) -> None:
        self.graph, self.inferred, self.specs = graph, inferred, specs
        self.rewrites = 0
        self.seen: dict[Hashable, Node] = {}  # scratch space for rules that compare nodes
        self._uses = graph.count_uses()
        self._outputs = set(graph.outputs)
        self._names = {*graph.tensors(), *specs}
        self._visited: list[Node] = []
        self._indices: dict[str, int] = {}  # of each tensor's producer in `_visited`
        self._alias: dict[str, str] = {}

    def producer(self, name: str, *ops: str | Trait) -> Node | None:
        """Return the node that produces the tensor `name`, if it has one of the types or traits in `ops`."""
        node = self._visited[self._indices[name]] if name in self._indices else None
        if node is None or not ops or node.op in ops:
            return node
        return node if any(isinstance(trait, Trait) and node.has(trait) for trait in ops) else None

    def uses(self, name: str) -> int:
        """Return how often a tensor is read, counting a graph output as a read."""
        return self._uses[name]

    def is_output(self, name: str) -> bool:
        return name in self._outputs

    def is_quantized(self, name: str) -> bool:
        """Whether the file has the tensor rounded to int8, and no node says so yet."""
        return name in self.graph.described and self.graph.described[name].quant is not None

    def is_typed(self, node: Node) -> bool:
        """Whether shape inference accepted the node. One that it never reached may be malformed."""
        return all(name in self.specs for name in node.outputs)

    def constant(self, name: str) -> np.ndarray | None:
        """Return the value of the tensor `name` if a Const node produces it."""
        node = self.producer(name, "Const")
        return node.weights["value"].load() if node else None

    def spec(self, name: str) -> TensorSpec | None:
        return self.specs.get(name)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.specs[name].shape if name in self.specs else None

    def fresh_name(self, stem: str, spec: TensorSpec | None = None) -> str:
        """Return an unused tensor name that starts with `stem`, and record `spec` as its type."""
        name = claim_name(stem, self._names)
        if spec:
            self.specs[name] = spec
        return name

    def new_constant(self, stem: str, value: Weight) -> Node:
        return constant_node(self.fresh_name(stem), value)

    def sweep(
        self,
        rules: list[Rule],
        observe: Callable[[Event], None],
        accept: Callable[[Event, list[Node]], bool],
        rewrites_left: int,
    ) -> Graph:
        worklist = list(reversed(self.graph.nodes))
        while worklist:
            node = worklist.pop()
            if any(name in self._alias for name in node.inputs):
                node = node.rename_tensors(self._alias)
            if node.op == "Identity" and self._bypass(node):
                continue
            for each in rules:
                outcome = each.function(self, node) if not each.roots or node.op in each.roots else None
                if isinstance(outcome, list) and not accept(Event(each.name, node), outcome):
                    continue
                if outcome is not None:
                    observe(Event(each.name, node, outcome if isinstance(outcome, str) else None))
                if isinstance(outcome, list):
                    self.rewrites += 1
                    if self.rewrites > rewrites_left:
                        raise GraphError(f"the merge rule {each.name!r} keeps rewriting {node}")
                    worklist += reversed(self._substitute(node, outcome))
                    break
            else:
                self._indices |= dict.fromkeys(node.outputs, len(self._visited))
                self._visited.append(node)
        return replace(self.graph, nodes=tuple(self._visited)).pruned()

    def _substitute(self, root: Node, nodes: list[Node]) -> list[Node]:
        """Swap in the nodes that replace earlier ones, and return the rest."""
        self._uses.update(name for node in nodes for name in node.inputs)
        rest, released = [], list(root.inputs)
        for node in nodes:
            if earlier := self.producer(node.outputs[0]):
                released += earlier.inputs
                self._visited[self._indices[node.outputs[0]]] = node
            else:
                rest.append(node)
        self._release(released)
        return rest

    def _release(self, names: Iterable[str]) -> None:
        """Decrement the use count of each tensor, and of the inputs of nodes that become dead."""
        pending = list(names)
        while pending:
            name = pending.pop()
            self._uses[name] -= 1
            node = self.producer(name)
            if node and not any(self._uses[output] for output in node.outputs):
                pending += node.inputs

    def _bypass(self, node: Node) -> bool:
        """Remove an Identity by renaming its source, or else by redirecting its consumers to the source."""
        if len(node.inputs) != 1 or len(node.outputs) != 1 or self.is_quantized(node.outputs[0]):
            return False
        (source,), (target,) = node.inputs, node.outputs
        producer = self.producer(source)
        if producer and self._uses[source] == 1 and source not in self.graph.described:
            self._indices[target] = self._indices.pop(source)
            self._visited[self._indices[target]] = producer.rename_tensors({source: target})
        elif target not in self._outputs:
            self._alias[target] = source
            self._uses[source] += self._uses[target] - 1
        else:
            return False
        return True
