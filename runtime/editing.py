"""Edits that return a new model, and check it with shape inference."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from mnnjax.frontend.errors import GraphError, InputError, UnsupportedError, check_name
from mnnjax.frontend.graph import Graph, Node, TensorSpec, builder, renaming
from mnnjax.frontend.graph.naming import claim_name
from mnnjax.frontend.graph.sources import get_source, record_sources
from mnnjax.frontend.int8.tflite import is_from_tflite
from mnnjax.frontend.schema import Layout
from mnnjax.runtime.base_model import BaseModel
from mnnjax.runtime.interface.feeds import as_names, check_names, check_shapes

if TYPE_CHECKING:
    from mnnjax.runtime.workbench.partial_inference import PartialInference

BuildFunction = Callable[..., str | Sequence[str]]


class GraphBuilder(builder.GraphBuilder):
    """Adds one op, layer or model per call. Tensors are their names; any other operand becomes a constant."""

    def add_model(
        self, model: BaseModel, inputs: Mapping[str, builder.Operand] | None = None, *, prefix: str = ""
    ) -> dict[str, str]:
        """Add the ops of `model` with `prefix` before their names. Return its output tensors by name.

        `inputs` maps each of the model's input names to a tensor. By default its inputs become the builder's.
        Raises GraphError if a name is in use or an input doesn't match, and leaves the builder unchanged.
        """
        graph = renaming.add_prefix(model.graph.pruned(), prefix)
        self._check_compatible(graph)
        state = {key: copy(value) for key, value in vars(self).items()}
        try:
            if inputs is None:
                for name, spec in graph.inputs.items():
                    self.input(name, spec.shape, spec.dtype, spec.layout)
                self._append_graph(graph)
            else:
                check_names(inputs, model.inputs, model.inputs)
                graph = self._connect(graph, {prefix + name: x for name, x in inputs.items()})
                self._append_graph(graph)
                _check_edit(self.build(*graph.outputs).pruned(), _infer_partially(model.graph).faulty, prefix)
        except BaseException:
            vars(self).update(state)
            raise
        return dict(zip(model.outputs, graph.outputs, strict=True))

    def _check_compatible(self, graph: Graph) -> None:
        _check_editable(graph)
        combined = replace(graph, metadata=self._metadata or graph.metadata)
        if is_from_tflite(combined) != is_from_tflite(graph) and graph.described:
            raise UnsupportedError("a quantized model can't join TensorFlow Lite and other frameworks")
        names = [*(name for node in graph.nodes for name in node.outputs), *graph.subgraphs]
        if taken := [name for name in names if name in self._dtypes or name in self._subgraphs]:
            raise GraphError(f"the name {taken[0]!r} is already in use; pass add_model another prefix")

    def _connect(self, graph: Graph, inputs: Mapping[str, builder.Operand]) -> Graph:
        """Return `graph` with its inputs renamed to the given tensors, converted to the inputs' layouts."""
        tensors = {name: x if isinstance(x, str) else self.constant(x) for name, x in inputs.items()}
        given = self.build(*tensors.values()).pruned()
        specs = _infer_partially(given).inferred.specs
        self._reserved.update(graph.tensors())
        for name, tensor in tensors.items():
            expected, actual = graph.inputs[name], specs.get(tensor)
            if actual is None or actual.shape is None:
                continue
            if actual.dtype != expected.dtype:
                raise GraphError(f"the input {name!r} is {expected}, got {tensor!r} of {actual}; cast it")
            check_shapes({name: actual.shape}, graph.inputs)
            if (graph.described or self._described) and actual.dtype == np.float32:
                tensor = self.binary("ADD", tensor, 0.0)  # keeps int8 scales from spreading between models
            tensors[name] = self._set_layout(tensor, actual, expected.layout)
        return renaming.rename_tensors(graph, tensors)

    def _set_layout(self, x: str, spec: TensorSpec, layout: Layout) -> str:
        """Change the layout of `x`, but not its logical shape, which a conversion with NHWC would."""
        if Layout.NHWC in (spec.layout, layout) and spec.layout != layout:
            dense_layout = Layout.NHWC if layout == Layout.NHWC else Layout.NCHW
            zero = self.constant(np.zeros([1] * len(spec.shape or ()), spec.dtype), layout=dense_layout)
            x = self.binary("ADD", zero, self._unpack(x))  # the result has the layout of the first operand
            spec = replace(spec, layout=dense_layout)
        return x if spec.layout == layout else self.convert(x, layout)

    def _replace_node(
        self, graph: Graph, node: Node, build: BuildFunction, before: PartialInference
    ) -> Graph:
        """Return `graph` with the ops that `build` adds to this empty builder in place of `node`."""
        index = graph.nodes.index(node)
        described = {name: entry for name, entry in graph.described.items() if name not in node.outputs}
        for name, spec in graph.inputs.items():
            self.input(name, spec.shape, spec.dtype, spec.layout)
        self._append_graph(replace(graph, nodes=graph.nodes[:index], described=described))
        self._reserved = set(graph.tensors())
        results = as_names(build(self, *node.inputs))
        if len(results) != len(node.outputs) or not set(results) <= self._dtypes.keys():
            raise GraphError(f"expected build to return {len(node.outputs)} tensors, got {list(results)}")
        ends = []
        for result, name in zip(results, node.outputs, strict=True):
            layout = before.inferred.specs[name].layout if name in before.inferred.specs else None
            if {layout, self._layouts[result]} == {Layout.NCHW, Layout.NC4HW4}:
                result = self.convert(result, str(layout))
            is_new = result not in ends and any(result in each.outputs for each in self._nodes[index:])
            ends.append(result if is_new else self.op("Identity", result))
        taken = {*self._dtypes, *self._reserved}
        names = {name: claim_name(name, taken) for name in node.outputs if name in self._dtypes}
        head = renaming.rename_tensors(self.build(), names | dict(zip(ends, node.outputs, strict=True)))
        tail = replace(graph, nodes=graph.nodes[index + 1 :])
        sources = self._sources | {each.name: get_source(graph.metadata, each.name) for each in tail.nodes}
        metadata = record_sources(graph.metadata, sources)
        return replace(head, nodes=head.nodes + tail.nodes, metadata=metadata).pruned(graph.outputs)


def replace_node(model: BaseModel, name: str, build: BuildFunction) -> Graph:
    graph, before = model.graph, _infer_partially(model.graph)
    _check_editable(graph)
    node = find_node(graph, name)
    try:
        edited = GraphBuilder()._replace_node(graph, node, build, before)
        _check_edit(edited, before.faulty)
    except GraphError as error:
        raise GraphError(f"can't replace {node}: {error}") from None
    return edited


def rename_tensors(graph: Graph, names: Mapping[str, str]) -> Graph:
    tensors = graph.tensors()
    for old, new in names.items():
        check_name(old, tensors, "the model has no tensor")
        if not new or not isinstance(new, str):
            raise InputError(f"expected a non-empty string as the new name of {old!r}, got {new!r}")
    renamed = [names.get(name, name) for name in tensors]
    for old, new in names.items():
        if renamed.count(new) > 1:
            raise GraphError(f"can't rename {old!r}: another tensor would also be named {new!r}")
    return renaming.rename_tensors(graph, names)


def find_node(graph: Graph, name: str) -> Node:
    """Return the node called `name`, or else the producer of the tensor called `name`."""
    named = [node for node in graph.nodes if node.name == name]
    producers = [node for node in graph.nodes if name in node.outputs]
    if len(named) > 1 and not producers:
        raise InputError(f"{len(named)} nodes are named {name!r}; pass the name of an output tensor")
    if not producers:
        check_name(name, [node.name for node in graph.nodes], "the model has no node")
    return named[0] if len(named) == 1 else producers[0]


def _check_editable(graph: Graph) -> None:
    if graph.static:
        raise UnsupportedError("a static model's shapes are fixed; convert it without --saveStaticModel")


def _infer_partially(graph: Graph) -> PartialInference:
    from mnnjax.runtime.workbench.partial_inference import infer_partially

    return infer_partially(BaseModel(graph))


def _check_edit(graph: Graph, already_faulty: frozenset[str], prefix: str = "") -> None:
    """Raise if shape inference fails at a node that is not in `already_faulty`."""
    found = _infer_partially(graph)
    if found.faulty - {prefix + name for name in already_faulty}:
        raise GraphError(" ".join(found.notes))
