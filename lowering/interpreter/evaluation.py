"""The result of interpreting a graph: its tensors, and the nodes that are left for the NumPy fallback."""

from dataclasses import dataclass, field, replace

from mnnjax.frontend.graph import Graph, Node
from mnnjax.frontend.graph.naming import claim_name
from mnnjax.lowering.control.lists import TensorList
from mnnjax.lowering.interpreter.call import Call
from mnnjax.lowering.interpreter.tensor import Tensor


@dataclass
class Evaluation:
    tensors: dict[str, Tensor]
    calls: list[Call] = field(default_factory=list)
    fallback_nodes: list[Node] = field(default_factory=list)  # in execution order
    required_constants: dict[Node, str] = field(default_factory=dict)  # the input that each node needs

    def find_source_inputs(self) -> dict[str, frozenset[str]]:
        """Map each tensor that is computed at run time to the graph inputs that it depends on."""
        computed = {name for call in self.calls for name in call.node.outputs}
        dynamic_names = {name for name, x in self.tensors.items() if not x.is_constant and x.symbolic is None}
        source_inputs = {name: frozenset([name]) for name in dynamic_names - computed}
        for call in self.calls:
            sources = frozenset[str]().union(*(source_inputs.get(name, ()) for name in call.node.inputs))
            source_inputs |= dict.fromkeys(dynamic_names.intersection(call.node.outputs), sources)
        return source_inputs

    def move_lists_to_fallback(self, graph: Graph) -> None:
        """Compute each TensorList that the fallback reads in the fallback. A program returns only arrays."""
        fallback_nodes = set(self.fallback_nodes)
        read = {name for node in fallback_nodes for name in node.inputs}
        for node in reversed(graph.nodes):
            if any(name in read and isinstance(self.tensors.get(name), TensorList) for name in node.outputs):
                fallback_nodes.add(node)
                read.update(node.inputs)
                for name in node.outputs:
                    del self.tensors[name]
        self.fallback_nodes = [node for node in graph.nodes if node in fallback_nodes]

    def add_deferred_checks(self) -> None:
        """Prepend to the fallback a node for each check that an op deferred until after the program."""
        for call in self.calls:
            if call.deferred:
                name = claim_name(call.node.name, {*self.tensors, *call.graph.tensors()})
                params, self.tensors[name] = call.deferred
                self.fallback_nodes.insert(0, replace(call.node, inputs=(name,), outputs=(), params=params))
