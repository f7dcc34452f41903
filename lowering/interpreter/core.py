"""Runs a graph's lowerings: on tracers to compile or infer shapes, on NumPy arrays to fold."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import jax
import jax.numpy as jnp

from mnnjax.frontend.errors import FormatError, GraphError, LimitError, UnsupportedError, annotate_errors
from mnnjax.frontend.format.packing import pack, unpack
from mnnjax.frontend.graph import Graph, Node
from mnnjax.frontend.schema import Layout
from mnnjax.lowering.control.lists import TensorList
from mnnjax.lowering.interpreter.call import BaseInterpreter, Call, Scope
from mnnjax.lowering.interpreter.evaluation import Evaluation
from mnnjax.lowering.interpreter.folding import find_required_input, lower
from mnnjax.lowering.interpreter.registry import get_lowering, is_supported, op_key
from mnnjax.lowering.interpreter.tensor import ConstantRequiredError, Tensor


@contextmanager
def use_default_jax_config() -> Iterator[None]:
    """Select JAX's default semantics for this thread, whatever the host program has set."""
    with (
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
        jax.default_matmul_precision(None),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        jax.default_prng_impl("threefry2x32"),
        jax.threefry_partitionable(True),
    ):
        yield


def check_supported(graph: Graph) -> None:
    missing: dict[str, list[str]] = {}
    for node in graph.all_nodes():
        if not is_supported(node):
            missing.setdefault(op_key(node), []).append(node.name)
    if missing:
        listed = ", ".join(f"{op} ({len(names)}, such as {names[0]!r})" for op, names in missing.items())
        if any(op.startswith("op type ") for op in missing):
            listed += "; numbered op types are newer than mnnjax knows: upgrade it or register a lowering"
        raise UnsupportedError(f"the model uses ops that mnnjax doesn't implement: {listed}")


class Interpreter(BaseInterpreter):
    def evaluate(self, graph: Graph, feeds: Mapping[str, Tensor], scope: Scope | None = None) -> Evaluation:
        """Lower the nodes of `graph` in order, except those for the fallback. A subgraph has a `scope`."""
        evaluation = Evaluation({name: self._apply_layout_option(tensor) for name, tensor in feeds.items()})
        tensors = evaluation.tensors
        if graph.static:
            tensors |= {name: _apply_static_type(graph, name, x) for name, x in tensors.items()}
        pending = list(reversed(graph.nodes))
        while pending:
            node = pending.pop()
            if not all(name in tensors and tensors[name].valid_row_count is None for name in node.inputs):
                evaluation.fallback_nodes.append(node)
                continue
            inputs = [tensors[name] for name in node.inputs]
            try:
                named_scope = nullcontext() if self.on_host else jax.named_scope(scope_name(node))
                with _translate_errors(node), named_scope:
                    call, results = self._lower(graph, node, inputs, scope or Scope())
                    tensors.update(zip(node.outputs, map(self._apply_layout_option, results), strict=False))
                evaluation.calls.append(call)
            except ConstantRequiredError as error:
                if (index := find_required_input(error, inputs)) is not None:
                    if self.bind_size and scope is None and (size := self.bind_size(node, inputs[index])):
                        tensors[node.inputs[index]] = size
                        pending.append(node)
                        continue
                    evaluation.required_constants[node] = node.inputs[index]
                evaluation.fallback_nodes.append(node)
        if evaluation.fallback_nodes and scope is None:
            evaluation.move_lists_to_fallback(graph)
        if not self.shapes_only and not self.traced_weights:
            evaluation.add_deferred_checks()
        return evaluation

    def evaluate_subgraph(
        self, call: Call, subgraph: Graph, feeds: Mapping[str, Tensor], traced: bool
    ) -> list[Tensor]:
        scope = Scope(call.scope.depth + 1, call.scope.traced or traced, call.scope.counters)
        self.options.limits.check("subgraph_depth", scope.depth, "the nesting of its subgraphs")
        if missing := subgraph.inputs.keys() - feeds.keys():
            raise FormatError(f"nothing feeds its subgraph's inputs {sorted(missing)}")
        if not self.on_host:
            scope.counters.lowered += len(subgraph.nodes) + 1
            self.options.limits.check("ops", scope.counters.lowered, "compiling its subgraphs")
        evaluation = self.evaluate(subgraph, feeds, scope)
        tensors = evaluation.tensors
        if evaluation.fallback_nodes or any(x.valid_row_count is not None for x in tensors.values()):
            origins = evaluation.find_source_inputs()
            sources = {s for name in evaluation.required_constants.values() for s in origins.get(name, ())}
            raise ConstantRequiredError(next((feeds[name] for name in feeds if name in sources), None))
        call.flops = (call.flops or 0) + sum(inner.flops or 0 for inner in evaluation.calls)
        return [tensors[name] for name in subgraph.outputs]

    def _lower(
        self, graph: Graph, node: Node, inputs: list[Tensor], scope: Scope
    ) -> tuple[Call, list[Tensor]]:
        lowering = get_lowering(node)
        lowering.check_inputs(node)
        call = Call(self, graph, node, lowering.params_of(node), jnp, scope)
        results = lower(call, lowering, inputs)
        if graph.static:
            results = [_apply_static_type(graph, *pair) for pair in zip(node.outputs, results, strict=True)]
        if call.flops is None:
            call.flops = sum(result.size for result in results) if lowering.arithmetic else 0
        for result in results:
            call.check_size(result.shape, result.dtype)
        return call, results

    def _apply_layout_option(self, tensor: Tensor) -> Tensor:
        """With `layout="literal"`, pass an NC4HW4 tensor through its packed form."""
        is_packed = self.options.layout == "literal" and tensor.layout == Layout.NC4HW4
        if not is_packed or tensor.ndim < 2 or tensor.is_constant:
            return tensor
        packed = pack(tensor.dense)
        if not self.traced_weights:
            packed = jax.lax.optimization_barrier(packed)
        return replace(tensor, data=unpack(packed, tensor.shape), order=(), symbolic=None)


def scope_name(node: Node) -> str:
    """Return the node's name in jaxprs, HLO metadata and profiles, where a slash would start a new scope."""
    return node.name.replace("/", "|") or node.op


def _apply_static_type(graph: Graph, name: str, x: Tensor) -> Tensor:
    """A static model states every shape and layout, which override those that its ops compute."""
    blob = graph.described[name].blob if name in graph.described else None
    if blob is None or x.valid_row_count is not None or isinstance(x, TensorList):
        return x
    if math.prod(blob.dims or ()) != x.size:
        raise GraphError(f"this static model was saved with {name!r} as {list(blob.dims or ())}, got {x}")
    return x.reshaped(blob.dims or ()).with_layout(blob.layout)


@contextmanager
def _translate_errors(node: Node) -> Iterator[None]:
    """Convert the built-in errors of NumPy and JAX to GraphError, and add `node` to every message."""
    with annotate_errors(node):
        try:
            yield
        except MemoryError as error:
            raise LimitError("out of memory") from error
        except jax.errors.InconclusiveDimensionOperation as error:
            raise GraphError(str(error).splitlines()[0]) from error
        except (ArithmeticError, LookupError, TypeError, ValueError, NotImplementedError) as error:
            raise GraphError(str(error).strip() or type(error).__name__) from error
