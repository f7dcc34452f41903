"""Inner tensors and their statistics."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mnnjax.frontend.errors import format_suggestion
from mnnjax.frontend.graph import Graph, format_tensor_type
from mnnjax.frontend.schema import Layout
from mnnjax.frontend.schema.op_types import Trait
from mnnjax.runtime.base_model import BaseModel
from mnnjax.runtime.interface.feeds import Names
from mnnjax.runtime.interface.subgraph import resolve_tensor_names
from mnnjax.runtime.workbench import formats, nodes, page
from mnnjax.runtime.workbench.columns import INDEX, TENSOR, TYPE
from mnnjax.runtime.workbench.content import Chart, Column, Figure, Table
from mnnjax.runtime.workbench.partial_inference import get_shapes, infer_partially, prepare_feeds
from mnnjax.runtime.workbench.report import Report
from mnnjax.runtime.workbench.tensor_view import build_histogram, render_feature_maps

_MAX_DETAILED_COUNT = 8
_COLUMNS = [
    INDEX,
    TENSOR,
    TYPE,
    Column("shape", "Shape"),
    *(Column(key, key.capitalize(), formats.number) for key in ("min", "max", "mean", "std")),
    Column("zeros", "Zeros", formats.percent, detail=True),
    Column("nan", "NaN", lambda count: formats.integer(count) if count else ""),
    Column("inf", "Infinite", lambda count: formats.integer(count) if count else ""),
]


class Probe(Report, Mapping[str, np.ndarray]):
    """Arrays by the name of the tensor or of its op. `statistics` has one row for each."""

    def __init__(self, graph: Graph, arrays: dict[str, np.ndarray], detailed: Mapping[str, Layout]) -> None:
        """The tensors in `detailed`, given with their layouts, also get a histogram and feature maps."""
        self._arrays, self._detailed = arrays, detailed
        varying = graph.find_dependents(graph.inputs, ignored=Trait.SHAPE)
        cells = {name: {"op": name, "type": "Input"} for name in graph.inputs}
        cells |= {name: nodes.get_identity_cells(node) for name, node in graph.find_producers().items()}
        names = (name for name in cells if name in arrays)
        self.statistics = rows = [cells[n] | {"tensor": n} | _compute_statistics(arrays[n]) for n in names]
        first = {kind: next((row for row in rows if row[kind]), None) for kind in ("nan", "inf")}
        self.first_nan, self.first_inf = (row and row["tensor"] for row in first.values())
        super().__init__(
            "Tensors",
            [
                Figure("tensor_count", "Tensors", len(rows), formats.integer),
                Figure("bytes", "Memory", sum(array.nbytes for array in arrays.values()), formats.size),
                Figure("first_nan", "First NaN", self.first_nan, absent="none"),
                Figure("first_inf", "First infinity", self.first_inf, absent="none"),
            ],
            [
                Table("tensors", "Statistics of the finite values", _COLUMNS, rows),
                *(build_histogram(name, arrays[name]) for name in detailed),
            ],
            [
                f"The first {what} is in {row['tensor']!r}, from {row['type']} {row['op']!r}."
                for what, row in zip(("NaN", "infinity"), first.values(), strict=True)
                if row
            ],
            Chart(
                Column("magnitude", "Largest magnitude", formats.number),
                [row for row in rows if row["tensor"] in varying],
                logarithmic=True,
            ),
        )

    def _repr_html_(self) -> str:
        sections = [
            render_feature_maps(name, np.moveaxis(array[0], -1, 0) if layout == Layout.NHWC else array[0])
            for name, layout in self._detailed.items()
            if (array := self._arrays[name]).ndim == 4 and array.size
        ]
        return page.fragment(self, page.element("div", *sections))

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            by_op = {row["op"]: row["tensor"] for row in reversed(self.statistics)}
            if name not in by_op:
                raise KeyError(f"{name!r} was not probed{format_suggestion(name, [*self._arrays, *by_op])}")
            name = by_op[name]
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def probe(model: BaseModel, feeds: Any = None, names: Names | None = None) -> Probe:
    graph, feeds = model.graph, prepare_feeds(model, feeds)
    if names is not None:
        arrays = read_tensors(model, feeds, resolve_tensor_names(graph, names))
        specs = infer_partially(model, get_shapes(feeds)).inferred.specs
        layouts = {name: specs[name].layout if name in specs else Layout.NCHW for name in arrays}
        return Probe(graph, arrays, layouts if len(arrays) <= _MAX_DETAILED_COUNT else {})
    return Probe(graph, feeds | read_tensors(model, feeds, nodes.list_computed_tensors(graph)), {})


def read_tensors(
    model: BaseModel, feeds: Mapping[str, np.ndarray], names: list[str]
) -> dict[str, np.ndarray]:
    """Tensors that are known at compile time stay out of the program, which they would only enlarge."""
    constants = infer_partially(model, get_shapes(feeds)).inferred.values
    computed_names = [name for name in names if name not in constants]
    arrays = model.run(feeds, computed_names) if computed_names else {}
    return {name: np.array(constants[name].load()) if name in constants else arrays[name] for name in names}


def _compute_statistics(array: np.ndarray) -> dict[str, Any]:
    finite = array[np.isfinite(array)].astype(np.float64)
    nan = int(np.isnan(array).sum())
    row: dict[str, Any] = {"shape": format_tensor_type(array.shape, array.dtype)}
    row |= {"nan": nan, "inf": array.size - finite.size - nan}
    if finite.size:
        row |= {key: float(getattr(finite, key)()) for key in ("min", "max", "mean", "std")}
        row |= {"zeros": float((array == 0).mean()), "magnitude": float(np.abs(finite).max())}
    return row | {"alert": bool(nan)}
