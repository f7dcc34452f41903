"""Converts the ONNX and TensorFlow forms of While to one `Loop`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError, UnsupportedError
from mnnjax.frontend.graph import Graph
from mnnjax.frontend.graph.naming import claim_name
from mnnjax.lowering.interpreter import Call, Tensor

TRUE = Tensor(np.array(1, np.int32))


@dataclass(frozen=True)
class Loop:
    """Runs `body` while the condition holds, at most `max_trip_count` times."""

    body: Graph  # its outputs: the next condition, the next value of each of `carried`, the values to stack
    feeds: Mapping[str, Tensor]  # of the first iteration
    carried: tuple[str, ...]  # the inputs that change
    condition: Tensor  # of the first iteration
    results: tuple[str, ...]  # the inputs whose last values are the op's first results
    counter: str | None = None  # the input that takes the iteration's number
    max_trip_count: Tensor | None = None


def bind_inputs_by_name(
    aliases: Sequence[s.Strings], inputs: Sequence[Tensor], graph: Graph
) -> dict[str, Tensor]:
    pairs = zip(aliases, inputs, strict=False)
    return {name: x for names, x in pairs for name in names.data if name in graph.inputs}


def _extract_body(
    graph: Graph, condition: str, updates: Mapping[str, str], stacked: Sequence[str] = ()
) -> tuple[Graph, tuple[str, ...]]:
    """Return the body and the inputs that it changes. One that is only passed on stays outside."""
    origin: dict[str, str] = {}
    for node in graph.nodes:
        if node.op == "Identity":
            origin |= {new: origin.get(old, old) for old, new in zip(node.inputs, node.outputs, strict=False)}
    changed = {name: update for name, update in updates.items() if origin.get(update, update) != name}
    return graph.pruned((condition, *changed.values(), *stacked)), tuple(changed)


def normalize_onnx_loop(call: Call[s.While], inputs: Sequence[Tensor]) -> Loop:
    """By position. Inputs: the trip limit, the condition, the carried values."""
    graph = call.subgraph(call.params.body_graph)
    if not 2 <= len(inputs) == len(graph.inputs) <= len(graph.outputs) + 1:
        counts = f"{len(graph.inputs)} inputs and {len(graph.outputs)} outputs"
        raise FormatError(f"expected a body for {len(inputs)} inputs, got one of {counts}")
    (counter, running, *names), (condition, *outputs) = graph.inputs, graph.outputs
    updates = dict(zip(names, outputs, strict=False))
    body, carried = _extract_body(graph, condition, updates, outputs[len(names) :])
    feeds = {running: TRUE.reshaped((1,) * inputs[1].ndim), **dict(zip(names, inputs[2:], strict=True))}
    return Loop(body, feeds, carried, inputs[1], tuple(names), counter, max_trip_count=inputs[0])


def normalize_tensorflow_loop(call: Call[s.While], inputs: Sequence[Tensor]) -> Loop:
    """By name. The condition's graph runs once first, and a copy of it is joined to the end of the body."""
    params = call.params
    graph, condition_graph = call.subgraph(params.body_graph), call.subgraph(params.cond_graph)
    condition_feeds = bind_inputs_by_name(params.aliases_inputs, inputs, condition_graph)
    condition = call.evaluate(condition_graph, condition_feeds)[0]
    feeds = {name: x for names, x in zip(params.aliases_inputs, inputs, strict=False) for name in names.data}
    updates = {name: output for output, name in (pair.data for pair in params.aliases_updates)}
    taken = {*graph.tensors(), *feeds}
    if not taken.issuperset(updates.values()):
        raise UnsupportedError("it carries a value that its body doesn't compute")

    renamed = {
        name: updates.get(name, name) if name in condition_graph.inputs else claim_name(name, taken)
        for name in condition_graph.tensors()
    }
    nodes = [node.rename_tensors(renamed) for node in condition_graph.nodes]
    joined = replace(graph, nodes=(*graph.nodes, *nodes))

    carried = {name: output for name, output in updates.items() if name in graph.inputs}
    input_by_output = {output: name for name, output in updates.items() if name in feeds}
    input_by_output |= {name: name for name in feeds}
    results = tuple(input_by_output.get(name, name) for name in params.aliases_outputs)
    carried |= {name: updates.get(name, name) for name in results}
    if missing := [name for name in results if name not in feeds]:
        raise UnsupportedError(f"its results {missing} are not among the values that it carries")
    body, changed = _extract_body(joined, renamed[condition_graph.outputs[0]], carried)
    return Loop(body, feeds, changed, condition, results)
