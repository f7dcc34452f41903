"""Matches a source model's tensors to a converted model's, whose converter reuses names."""

from collections.abc import Container, Mapping

import numpy as np

from mnnjax.frontend.graph import Graph
from mnnjax.frontend.schema.op_types import Trait


def apply_fused_activations(graph: Graph, reference: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Apply to each inner reference tensor the ReLU that the converter fused into its convolution."""
    nodes, activated = graph.find_producers(), dict(reference)
    for name in reference.keys() - set(graph.outputs):
        node = nodes.get(name)
        while node and node.has(Trait.COPY) and node.op not in ("Concat", "Pack") and node.inputs:
            node = nodes.get(node.inputs[0])
        common = getattr(node and node.params, "common", None)
        if common and (common.relu or common.relu6) and reference[name].dtype.kind == "f":
            activated[name] = np.clip(reference[name], 0, 6 if common.relu6 else None)
    return activated


def find_reused_names(graph: Graph, compared: Container[str], differing: Container[str]) -> list[str]:
    """Return the inner tensors in `differing` whose next `compared` tensors, on every path, are not."""
    differs_downstream: dict[str, bool] = {}
    reused = []
    for node in reversed(graph.nodes):
        verdicts = []
        for name in node.outputs:
            downstream = differs_downstream.get(name)
            if name in differing and downstream is False and name not in graph.outputs:
                reused.append(name)
            verdicts.append(name in differing if name in compared and name not in reused else downstream)
        if any(verdict is not None for verdict in verdicts):
            for name in node.inputs:
                differs_downstream[name] = differs_downstream.get(name, False) or any(verdicts)
    return reused[::-1]
