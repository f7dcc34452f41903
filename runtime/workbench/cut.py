"""A part of a model as a model of its own."""

from collections.abc import Mapping
from dataclasses import replace

from mnnjax.frontend.errors import InputError
from mnnjax.frontend.graph import TensorSpec
from mnnjax.runtime.base_model import BaseModel
from mnnjax.runtime.interface.feeds import Names
from mnnjax.runtime.interface.subgraph import resolve_tensor_names


def cut[M: BaseModel](
    model: M, inputs: Names | Mapping[str, TensorSpec] = (), outputs: Names | None = None
) -> M:
    graph = model.graph
    starts = resolve_tensor_names(graph, inputs)
    ends = graph.outputs if outputs is None else tuple(dict.fromkeys(resolve_tensor_names(graph, outputs)))
    given = inputs.values() if isinstance(inputs, Mapping) else None
    specs = _infer_input_specs(model, starts) if given is None else dict(zip(starts, given, strict=True))

    # An op with several results may stay for the sake of the others.
    renamed = {name: f"{name}#unused" for name in specs}
    nodes = tuple(replace(node, outputs=node.rename_tensors(renamed).outputs) for node in graph.nodes)
    part = replace(graph, nodes=nodes).pruned(ends)
    used = part.count_uses().keys()
    if unused := sorted(specs.keys() - used):
        raise InputError(f"the outputs {list(ends)} don't depend on {unused}")
    kept = {name: spec for name, spec in graph.inputs.items() if name in used and name not in specs}
    return type(model)(replace(part, inputs=specs | kept), model.options)


def _infer_input_specs(model: BaseModel, names: list[str]) -> dict[str, TensorSpec]:
    """Return the types of `names`. Sizes that depend on dynamic dimensions stay dynamic."""
    found = BaseModel(model.graph.pruned(names), model.options).outputs if names else {}
    specs = {}
    for name, spec in found.items():
        if spec.dtype is None or spec.layout is None:
            raise InputError(f"the type of {name!r} can't be inferred; give inputs as {{name: TensorSpec}}")
        specs[name] = TensorSpec(spec.shape, spec.dtype, spec.layout)
    return specs
