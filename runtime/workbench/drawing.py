"""A graph as SVG, and the viewer around it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from mnnjax.frontend.graph import Graph, Node, TensorSpec, format_tensor_type
from mnnjax.frontend.schema import Layout
from mnnjax.frontend.schema.op_types import Trait
from mnnjax.runtime.workbench import formats, nodes, page
from mnnjax.runtime.workbench.layout import Point, compute_layout
from mnnjax.runtime.workbench.page import element
from mnnjax.runtime.workbench.partial_inference import PartialInference, sum_flops_by_name
from mnnjax.runtime.workbench.report import Report

_SMALL_GRAPH = 150  # ops
_LABEL_LENGTH = 26
_CHARACTER = 6.1  # its width in the small, monospaced font
_BOX_HEIGHT, _GAPS, _MARGIN = 38, (28, 44), 70
_LEGEND = {
    "product": "convolution, product",
    "elementwise": "elementwise",
    "normalization": "normalization",
    "window": "pooling, resizing",
    "movement": "other",
    "layout": "conversion",
    "packed": "NC4HW4 tensor",
}


class _Box(NamedTuple):
    heading: str
    name: str
    style: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    details: list[str]

    @property
    def width(self) -> float:
        heading = sum(9.4 if letter.isupper() else 7.2 for letter in _truncate(self.heading))
        return 24 + max(heading, _CHARACTER * len(_truncate(self.name)), 86)


class Drawing(Report):
    """Shows as a viewer in a notebook, and saves as .html or .svg."""

    def __init__(self, title: str, svg: Element, notes: list[str]) -> None:
        super().__init__(title, notes=notes)
        self._svg = svg

    @property
    def svg(self) -> str:
        alone = Element("svg", self._svg.attrib, xmlns="http://www.w3.org/2000/svg")
        alone.set("class", "mnnjax mnnjax-page graph")
        SubElement(alone, "style").text = page.asset("theme.css") + page.asset("drawing.css")
        alone.extend(self._svg)
        return page.markup(alone)

    def _writers(self) -> dict[str, Callable[[], str]]:
        return {".html": super()._writers()[".html"], ".svg": lambda: self.svg}

    def _repr_html_(self) -> str:
        buttons = {"out": "Zoom out", "in": "Zoom in", "fit": "Fit"}
        tools = element(
            "header",
            element("input", type="search", placeholder="Find an op or tensor", aria_label="Find"),
            element("span", class_="count"),
            *(element("button", label, data_zoom=zoom) for zoom, label in buttons.items()),
        )
        canvas = element("div", self._svg, class_="canvas")
        stage = element("div", canvas, element("aside", hidden=""), class_="stage")
        legend = (element("span", text, class_=f"type {key}") for key, text in _LEGEND.items())
        viewer = element("section", tools, stage, element("footer", *legend), class_="viewer")
        return page.fragment(self, viewer, "drawing")


def draw(title: str, graph: Graph, inference: PartialInference, constants: bool | None = None) -> Drawing:
    specs, known = inference.inferred.specs, inference.inferred.values
    ops = [node for node in graph.nodes if not node.has(Trait.CONSTANT)]
    folded = {node for node in ops if node.outputs and all(name in known for name in node.outputs)}
    notes = list(inference.notes)
    if folded and not (len(ops) <= _SMALL_GRAPH if constants is None else constants):
        ops = [node for node in ops if node not in folded]
        notes.append(f"{len(folded):,} ops are computed at compile time; constants=True draws them too.")
    flops = sum_flops_by_name(inference.inferred)

    def make_box(node: Node) -> _Box:
        style = "alert" if node.name in inference.faulty else nodes.get_family(node.op)
        details = _list_details(node, specs, flops.get(node.name))
        style += " folded" * (node in folded)
        return _Box(_format_heading(node, specs), node.name, style, node.inputs, node.outputs, details)

    boxes = [
        *(_Box("Input", name, "end", (), (name,), [str(spec)]) for name, spec in graph.inputs.items()),
        *map(make_box, ops),
        *(_Box("Output", name, "end", (name,), (), [str(specs.get(name, ""))]) for name in graph.outputs),
    ]
    return Drawing(title, _render_svg(boxes, specs), notes)


def _format_heading(node: Node, specs: Mapping[str, TensorSpec]) -> str:
    if node.op == "ConvertTensor" and node.inputs and node.params:
        source = specs.get(node.inputs[0])
        return f"{source.layout if source else ''} → {node.params.target}".strip()
    common = getattr(node.params, "common", None)
    activation = next((f" + {name}" for name in ("ReLU6", "ReLU") if getattr(common, name.lower(), 0)), "")
    window = f" {common.kernel_y}x{common.kernel_x}" if common and hasattr(common, "kernel_y") else ""
    return nodes.format_type(node).replace("ConvolutionDepthwise", "Depthwise") + window + activation


def _list_details(node: Node, specs: Mapping[str, TensorSpec], flops: int | None) -> list[str]:
    return [
        f"type: {nodes.format_type(node)}",
        *(f"input: {name}  {specs.get(name, '')}" for name in node.inputs),
        *(f"output: {name}  {specs.get(name, '')}" for name in node.outputs),
        *(
            f"{name}: {format_tensor_type(w.shape, w.dtype)} stored as {w.encoding}"
            for name, w in node.weights.items()
        ),
        *([f"FLOPs: {formats.count(flops)}"] if flops else []),
        *(f"{key}: {value}" for key, value in nodes.format_attributes(node).items()),
    ]


def _truncate(text: str) -> str:
    """The end of a long name, which is where names differ."""
    text = formats.escape_controls(text)
    return text if len(text) <= _LABEL_LENGTH else "…" + text[1 - _LABEL_LENGTH :]


def _render_svg(boxes: list[_Box], specs: Mapping[str, TensorSpec]) -> Element:
    sources = {name: index for index, box in enumerate(boxes) for name in box.writes}
    edges = {(sources[n], index): n for index, box in enumerate(boxes) for n in box.reads if n in sources}
    captions = [str(specs.get(box.writes[0], "")) if box.writes else "" for box in boxes]
    widths = [max(box.width, _CHARACTER * len(text) - 16) for box, text in zip(boxes, captions, strict=True)]
    placed = compute_layout([(width, _BOX_HEIGHT) for width in widths], list(edges), _GAPS)
    paths, labels = [], {}
    for ((source, target), name), curve in zip(edges.items(), placed.curves, strict=True):
        spec, (x, y) = specs.get(name), placed.centers[source]
        packed = "packed" if spec and spec.layout == Layout.NC4HW4 else ""
        ends = f"{source} {target}"
        paths.append(element("path", d=_make_arrow_path(curve), class_=f"edge {packed}", data_ends=ends))
        if spec and curve and name not in labels:  # under its op; a further result's, at its arrow's head
            is_first = name == boxes[source].writes[0]
            x, y = (x, y + _BOX_HEIGHT / 2 + 14) if is_first else (curve[-1][0], curve[-1][1] - 14)
            labels[name] = _draw_label(str(spec), (x, y), packed)
    width, height = round(placed.size[0]) + 2 * _MARGIN, round(placed.size[1]) + 32
    return element(
        "svg",
        *paths,
        *labels.values(),
        *(_draw_box(index, box, placed.centers[index]) for index, box in enumerate(boxes)),
        class_="graph",
        viewBox=f"{-_MARGIN} -16 {width} {height}",
        width=width,
        height=height,
    )


def _draw_label(text: str, center: Point, style: str) -> Element:
    half = round(_CHARACTER * len(text) / 2) + 2
    backing = element("rect", x=-half, y=-7, width=2 * half, height=14, rx=3)
    label = element("text", text, y=3.5)
    return element("g", backing, label, class_=f"label {style}", transform=_translate(center))


def _translate(point: Point) -> str:
    return f"translate({point[0]:.0f} {point[1]:.0f})"


def _make_arrow_path(curve: list[Point]) -> str:
    """The curve, and two barbs along its last direction."""
    if not curve:
        return ""
    start, *rest = (complex(*point) for point in curve)
    tip = rest[-1]
    back = next((point - tip for point in reversed([start, *rest]) if abs(point - tip) > 2), -1j)
    barbs = [tip + back / abs(back) * turn for turn in (5 + 3j, 5 - 3j)]

    def text(*points: complex) -> str:
        return " ".join(f"{point.real:.0f},{point.imag:.0f}" for point in points)

    return f"M{text(start)}C{text(*rest)}M{text(barbs[0], tip, barbs[1])}"


def _draw_box(index: int, box: _Box, center: Point) -> Element:
    width, height = box.width, _BOX_HEIGHT
    radius = height / 2 if box.style.startswith(("end", "layout")) else 6
    return element(
        "g",
        element("title", box.name, *box.details),
        element(
            "rect", x=f"{-width / 2:.0f}", y=-height // 2, width=f"{width:.0f}", height=height, rx=radius
        ),
        element("text", _truncate(box.heading), y=-2, class_="kind"),
        element("text", _truncate(box.name), y=12),
        class_=f"node {box.style}",
        transform=_translate(center),
        data_index=index,
    )
