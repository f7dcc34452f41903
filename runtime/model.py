"""The model that `load` returns: `BaseModel` runs it, `Workbench` inspects it, and this converts it."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mnnjax.frontend.errors import InputError, UnsupportedError
from mnnjax.frontend.format.saving import save_graph
from mnnjax.frontend.graph import Graph
from mnnjax.frontend.graph.params import ParameterIndex, Params, with_params
from mnnjax.frontend.io.atomic import open_atomic
from mnnjax.runtime import editing
from mnnjax.runtime.export.formats import Format, select_format
from mnnjax.runtime.interface.feeds import as_array, as_dict, as_names
from mnnjax.runtime.interface.subgraph import pin_inputs
from mnnjax.runtime.interface.symbolic_shapes import Sizes, complete_sizes
from mnnjax.runtime.source import Source
from mnnjax.runtime.workbench.methods import Workbench


class Model(Workbench):
    """Takes and returns dense arrays in logical order, and compiles at the first call."""

    def to_jax(
        self, outputs: Sequence[str] | None = None, *, pinned: Mapping[str, Any] | None = None
    ) -> tuple[Callable[[Params, Mapping[str, Any]], dict[str, Any]], dict[str, dict[str, Any]]]:
        """Convert the model to a pure JAX function, for `jit`, `vmap` and `grad`.

        Args:
            outputs: Names of tensors or ops to return. By default, the model's outputs.
            pinned: Constant values for inputs, such as those that determine shapes.

        Returns:
            The function `fn(params, feeds) -> outputs`, and its `params`: the weights by op name.

        Raises:
            InputError: A name in `outputs` or `pinned` is unknown.
            UnsupportedError: The model uses an op that mnnjax doesn't implement.
        """
        from mnnjax.runtime.function import to_jax

        graph = self._extract_pinned_subgraph(outputs, pinned)
        return to_jax(graph, self._parameters, self.options)

    def with_params(self, params: Params, *, keep_encoding: bool = False) -> Model:
        """Return a model with some or all of the weights from `to_jax` replaced by `params`.

        Changed weights become float32, or with `keep_encoding` are quantized as the originals were.
        Raises InputError for an unknown key or a wrong shape.
        """
        return self._derive(with_params(self.graph, self._parameters, params, keep_encoding))

    def replace_node(self, name: str, build: editing.BuildFunction) -> Model:
        """Return a model in which `build(builder, *inputs)` computes the outputs of the node `name`.

        Raises InputError for an unknown `name`, and GraphError if the new ops fail shape inference.
        """
        return self._derive(editing.replace_node(self, name, build))

    def rename_tensors(self, names: Mapping[str, str]) -> Model:
        """Return a model with tensors renamed by `{old: new}`. Raises for an unknown or duplicate name."""
        return self._derive(editing.rename_tensors(self.graph, names))

    def quantize(
        self,
        *,
        weight_bits: int = 8,
        block_size: int | None = None,
        calibration_data: Any = None,
        calibration_method: str = "mse",
        nodes_to_exclude: Collection[str] | str = (),
        max_error: float | None = None,
        validation_data: Any = None,
    ) -> Model:
        """Return a model with weights of 2 to 8 bits, or 16 for float16, scaled per `block_size` inputs.

        Args:
            calibration_data: An iterable of feeds. It makes the activations int8 too.
            calibration_method: Their ranges minimize the squared error ("mse"), or cover all ("minmax").
            nodes_to_exclude: Names of layers that stay as they are.
            max_error: Sensitive layers keep more bits, so that no output's relative error exceeds this.
            validation_data: The feeds on which that error is measured; by default `calibration_data`.

        Raises:
            InputError: An argument is invalid, or the model has no layer to quantize.
            UnsupportedError: The model is static, or already computes in integers.
        """
        from mnnjax.runtime.quantize import quantize

        calibration, budget = (calibration_data, calibration_method), (max_error, validation_data)
        return self._derive(quantize(self, weight_bits, block_size, *calibration, nodes_to_exclude, *budget))

    def merged(self) -> Model:
        """Return the model after the merge rules. It accepts the same input shapes as this one."""
        from mnnjax.runtime.merging import merge_for_all_shapes

        if not self._graph.load().is_rewritable:
            return self
        return self._derive(merge_for_all_shapes(self.graph, self.options))

    def save(self, path: str | os.PathLike[str], *, external_weights: bool | None = None) -> None:
        """Write a `.mnn` file, atomically. Weights go to `path.weight` on request, or past 2 GB."""
        source = self._cache.source
        if source and not source.external and not external_weights:
            with open_atomic(path) as file:
                file.write(source.data)
        else:
            save_graph(self.graph, path, external_weights)

    def export(
        self,
        path: str | os.PathLike[str],
        shapes: Sizes | Sequence[Sizes] | None = None,
        *,
        outputs: Sequence[str] | None = None,
        format: str | None = None,
        platforms: Sequence[str] | None = None,
        cpus: Sequence[str] | None = None,
        constraints: Sequence[str] = (),
        pinned: Mapping[str, Any] | None = None,
    ) -> tuple[str, ...]:
        """Write the model to one file, atomically.

        Args:
            path: The file to write.
            shapes: Sizes or symbols by input, as in `{"x": ("n", 3, 224, 224)}`. The "mnnjax" format also
                takes a list of these.
            outputs: Names of tensors or ops to return. Ops and inputs that they don't require are omitted.
            format: "mnnjax" (for `load`), "jax" (for `jax.export`), "stablehlo" or "mnn". By default the one
                that the suffix of `path` names, or else "mnnjax".
            platforms: For "jax" and "stablehlo", any of "cpu", "cuda", "rocm" and "tpu".
            cpus: For "mnnjax", the instruction sets to compile for, such as "avx2" and "avx512". By
                default this machine's.
            constraints: Bounds on the symbols, such as "n <= 64".
            pinned: Constant values for inputs that determine shapes.

        Returns:
            The constraints that the file puts on its symbols: those given, and those that ops require.

        Raises:
            InputError: An argument is invalid, or doesn't apply to the format.
            GraphError: An op rejects the shapes, or a portable format can't express a data-dependent shape.
        """
        from mnnjax.runtime.export import native, portable

        format = select_format(path, format)
        if cpus and format != Format.MNNJAX:
            raise InputError(f'cpus requires format="mnnjax", got {str(format)!r}')
        if outputs is not None and format in ("mnnjax", Format.MNN):
            return self._extract_model(as_names(outputs)).export(
                path,
                shapes,
                format=format,
                platforms=platforms,
                cpus=cpus,
                constraints=constraints,
                pinned=pinned,
            )
        if format == Format.MNN:
            if shapes or platforms or constraints or pinned:
                raise InputError("a .mnn file takes no shapes, platforms, constraints or pinned inputs")
            self.merged().save(path)
            return ()
        given: Any = shapes if isinstance(shapes, list | tuple) and shapes else [shapes or {}]
        sets = [complete_sizes(self.inputs, each) for each in given]
        if format == "mnnjax":
            if as_names(platforms or "cpu") != ("cpu",):
                raise InputError('mnnjax runs on the CPU; for other platforms use format="jax"')
            source = self._cache.source or Source.from_graph(self.graph)
            constraints, values = as_names(constraints), self._convert_pinned(pinned)
            native.write_export(source, self.options, path, sets, constraints, values, as_names(cpus or ()))
            return ()
        if len(sets) > 1:
            raise InputError(f"format={format!r} holds one program; give one set of shapes, with symbols")
        graph = self._extract_pinned_subgraph(outputs, pinned)
        data, constraints = portable.serialize_program(
            graph, self.options, sets[0], format, as_names(platforms or "cpu"), as_names(constraints)
        )
        with open_atomic(path) as file:
            file.write(data)
        return constraints

    def _extract_model(self, outputs: tuple[str, ...]) -> Model:
        if not self._graph.load().is_rewritable:
            raise UnsupportedError('for a static or int8 model, outputs requires format="jax" or "stablehlo"')
        return Model(self._graph.extract_subgraph(outputs), self.options)

    def _derive(self, graph: Graph) -> Model:
        """Return a model of `graph` that runs as this one does."""
        return Model(graph, self.options)

    @cached_property
    def _parameters(self) -> ParameterIndex:
        return ParameterIndex(self.graph, self.runnable)

    def _convert_pinned(self, values: Mapping[str, Any] | None) -> dict[str, np.ndarray]:
        values = as_dict(values, self.inputs, "pinned")
        return {name: as_array(name, value, self.inputs[name]).copy() for name, value in values.items()}

    def _extract_pinned_subgraph(
        self, outputs: Sequence[str] | None, pinned: Mapping[str, Any] | None
    ) -> Graph:
        names = self._graph.outputs if outputs is None else as_names(outputs)
        return pin_inputs(self._graph.extract_subgraph(names), self._convert_pinned(pinned))
