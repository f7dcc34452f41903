"""Runs the ops whose shapes depend on data in NumPy, which takes any shape without compiling."""

import numpy as np

from mnnjax.frontend.errors import GraphError
from mnnjax.frontend.graph import Graph
from mnnjax.frontend.options import Options
from mnnjax.lowering.inference import input_tensors
from mnnjax.lowering.interpreter.core import Interpreter, use_default_jax_config
from mnnjax.lowering.interpreter.tensor import Tensor
from mnnjax.runtime.compiler.isolation import isolate_jax_context


class FallbackSubgraph:
    """The nodes that follow an executable. Its interpreter keeps their decoded weights between calls."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self._graph, self._options = graph, options
        self._interpreter = Interpreter(graph, options, on_host=True)

    def run(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the model's outputs, given the results of the executable."""
        tensors = self.evaluate(arrays)
        return {name: np.array(tensor.dense, order="C") for name, tensor in tensors.items()}

    def evaluate(self, arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
        """Like `run`, but return tensors, which may share memory with inputs and weights."""
        with isolate_jax_context(), use_default_jax_config():
            evaluation = self._interpreter.evaluate(self._graph, input_tensors(self._graph, arrays))
            if evaluation.fallback_nodes:
                raise GraphError(f"{evaluation.fallback_nodes[0]}: cannot determine the output shape")
            return {name: evaluation.tensors[name] for name in self._graph.outputs}
