"""Builds graphs in Python, for tests and notebooks."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError
from mnnjax.frontend.format.blobs import data_type_of, runtime_dtype
from mnnjax.frontend.format.weights import as_weight
from mnnjax.frontend.graph import Graph, Node, TensorSpec, Weight
from mnnjax.frontend.graph.attributes import split_keywords
from mnnjax.frontend.graph.dtypes import infer_dtype
from mnnjax.frontend.graph.sources import get_source, record_sources
from mnnjax.frontend.schema.op_types import OP_TYPES, Trait

# A tensor's name, or a value that becomes a constant.
Operand = Any
Pair = int | tuple[int, int]  # one size, or (height, width)

_RESIZE_TYPES = {"nearest": 1, "bilinear": 2, "bicubic": 3}


def constant_node(name: str, value: Weight, layout: s.Layout = s.Layout.NCHW) -> Node:
    blob = s.Blob(dims=value.shape, layout=layout, dtype=data_type_of(value.dtype))
    return Node("Const", name, (), (name,), blob, {"value": value})


class GraphBuilder:
    """Adds one op per call. Tensors are their names; any other operand becomes a constant.

    Each method returns the name of its result, which is `name` if given. It raises GraphError for an
    unknown tensor or attribute, or for a name that is in use.
    """

    def __init__(self) -> None:
        self._inputs: dict[str, TensorSpec] = {}
        self._nodes: list[Node] = []
        self._dtypes: dict[str, str] = {}  # of every tensor; "" where op types don't determine it
        self._layouts: dict[str, s.Layout] = {}  # assuming that an op keeps its first input's
        self._reserved: set[str] = set()  # names that are not generated
        # From the graphs that were appended:
        self._subgraphs: dict[str, Graph] = {}
        self._described: dict[str, s.TensorDescribe] = {}
        self._metadata: Mapping[str, str] = {}
        self._sources: dict[str, s.Source | None] = {}  # by node name

    def input(
        self, name: str, shape: Sequence[int | None] | None, dtype: Any = np.float32, layout: str = "NCHW"
    ) -> str:
        """Add an input. In `shape`, None is a dynamic dimension. `layout` is NCHW, NHWC or NC4HW4."""
        dims = None if shape is None else tuple(shape)
        self._check_unused(name)
        self._inputs[name] = TensorSpec(dims, runtime_dtype(data_type_of(dtype)), s.Layout(layout))
        self._dtypes[name] = self._inputs[name].dtype.name
        self._layouts[name] = s.Layout(layout)
        return name

    def constant(self, value: Any, *, name: str | None = None, layout: str = "NCHW") -> str:
        """Add a copy of the array-like `value`, in the dtype that MNN computes with."""
        name = name or self._generate_name("Const")
        self._append(constant_node(name, as_weight(value), s.Layout(layout)))
        return name

    def op(self, op: str, *inputs: Operand, **options: Any) -> str:
        """Add an op with one output, which takes the op's name. Options are those of `multi_op`."""
        return self.multi_op(op, *inputs, outputs=1, **options)[0]

    def multi_op(
        self,
        op: str,
        *inputs: Operand,
        outputs: int,
        params: s.Table | None = None,
        name: str | None = None,
        layout: str = "NCHW",
        **keywords: Any,
    ) -> tuple[str, ...]:
        """Add an op. Further keywords are its attributes and weights, named as the fields of its table."""
        if unknown := {x for x in inputs if isinstance(x, str)} - self._dtypes.keys():
            raise GraphError(f"{op} reads tensors that don't exist yet: {sorted(unknown)}")
        params, weights = split_keywords(op, params, keywords)
        operands = (
            self._promote(inputs) if op in OP_TYPES and Trait.SAME_DTYPE in OP_TYPES[op].traits else inputs
        )
        reads = tuple(operand if isinstance(operand, str) else self.constant(operand) for operand in operands)
        name = name or self._generate_name(op)
        writes = tuple(f"{name}:{index}" if index else name for index in range(outputs))
        self._append(Node(op, name, reads, writes, params, weights, s.Layout(layout)))
        return writes

    def convert(self, x: str, layout: str, *, name: str | None = None) -> str:
        """Convert `x` to `layout`. A conversion to or from NHWC moves the channel axis."""
        return self.op("ConvertTensor", x, target=layout, name=name)

    def binary(self, operation: str, a: Operand, b: Operand, *, name: str | None = None) -> str:
        """Apply the `schema.Binary` member named `operation`, such as "ADD", with broadcasting."""
        operation = "REALDIV" if operation == "DIV" else operation  # MNN has no kernel for DIV
        return self.op("BinaryOp", a, b, operation=operation, name=name)

    def unary(self, operation: str, x: Operand, *, name: str | None = None) -> str:
        """Apply the `schema.Unary` member named `operation`, such as "TANH"."""
        return self.op("UnaryOp", x, operation=operation, name=name)

    def conv(
        self,
        x: str,
        weight: Any,
        bias: Any = None,
        *,
        stride: int = 1,
        pad: int = 0,
        dilation: int = 1,
        group: int = 1,
        name: str | None = None,
        **common: Any,
    ) -> str:
        """A 2-D convolution with `weight` as [out, in / group, height, width]; see `ConvCommon` for more."""
        outputs, per_group, height, width = np.shape(weight)
        fields = {"output_count": outputs, "input_count": per_group * group, "group": group}
        fields |= {"kernel_y": height, "kernel_x": width, "stride_y": stride, "stride_x": stride}
        fields |= {"pad_y": pad, "pad_x": pad, "dilate_y": dilation, "dilate_x": dilation}
        op = "ConvolutionDepthwise" if group == outputs > 1 and per_group == 1 else "Convolution"
        params = s.Convolution2D(common=s.ConvCommon(**fields | common))
        bias = np.zeros(outputs) if bias is None else bias
        return self.op(op, x, params=params, name=name, weight=weight, bias=bias)

    def linear(self, x: str, weight: Any, bias: Any = None, *, name: str | None = None) -> str:
        """`x @ weight.T + bias` over the last axis, with `weight` as [out, in].

        The constants, and so the params of `to_jax`, are named `NAME/weight` and `NAME/bias`.
        """
        name, arrays = name or self._generate_name("Linear"), {"weight": weight, "bias": bias}
        if np.ndim(weight) != 2 or (bias is not None and np.shape(bias) != np.shape(weight)[:1]):
            raise GraphError(
                f"linear {name!r}: expected a weight [out, in] and a bias [out], "
                f"got {list(np.shape(weight))} and {list(np.shape(bias))}"
            )
        constants = [
            self.constant(np.asarray(array, np.float32), name=f"{name}/{key}")
            for key, array in arrays.items()
            if array is not None
        ]
        return self.op("MatMul", self._unpack(x), *constants, transpose_b=True, name=name)

    def max_pool(
        self, x: str, kernel: Pair, *, stride: Pair | None = None, pad: Pair = 0, name: str | None = None
    ) -> str:
        """Sizes are one number or (height, width). `stride` defaults to `kernel`."""
        return self._pool("MAX", x, kernel, stride, pad, name)

    def average_pool(
        self, x: str, kernel: Pair, *, stride: Pair | None = None, pad: Pair = 0, name: str | None = None
    ) -> str:
        """As `max_pool`. The padding counts as zeros."""
        return self._pool("AVERAGE", x, kernel, stride, pad, name)

    def global_average_pool(self, x: str, *, name: str | None = None) -> str:
        """The mean over height and width, which remain as axes of size 1."""
        return self.op("Pooling", x, type="AVERAGE", is_global=True, name=name)

    def reshape(self, x: str, shape: Sequence[int], *, name: str | None = None) -> str:
        """In `shape`, -1 is inferred and 0 copies the input's size."""
        return self.op("Reshape", self._unpack(x), dims=shape, name=name)

    def transpose(self, x: str, axes: Sequence[int], *, name: str | None = None) -> str:
        """Permute the axes of `x`, as `np.transpose(x, axes)` does."""
        return self.op("Transpose", self._unpack(x), [axis % len(axes) for axis in axes], name=name)

    def concat(self, tensors: Sequence[Operand], axis: int = 0, *, name: str | None = None) -> str:
        """Concatenate `tensors` along the existing `axis`."""
        if any(not isinstance(x, str) or self._layouts.get(x) != s.Layout.NC4HW4 for x in tensors):
            tensors = [self._unpack(x) if isinstance(x, str) else x for x in tensors]
        return self.op("Concat", *tensors, axis=axis, name=name)

    def cast(self, x: str, dtype: Any, *, name: str | None = None) -> str:
        """Cast `x` to `dtype`. As in MNN, 64-bit types become 32-bit, and bool gives int32 0 or 1."""
        target = s.DataType.BOOL if np.dtype(dtype) == np.bool else data_type_of(dtype)
        return self.op("Cast", self._unpack(x), target=target, name=name)

    def softmax(self, x: str, axis: int = -1, *, name: str | None = None) -> str:
        """Normalize the exponentials of `x` along `axis`."""
        return self.op("Softmax", x, axis=axis, name=name)

    def resize(
        self,
        x: str,
        size: Pair,
        *,
        mode: str = "bilinear",
        align_corners: bool = False,
        name: str | None = None,
    ) -> str:
        """Resize images to (height, width), as PyTorch's `interpolate` does without antialiasing."""
        if mode not in _RESIZE_TYPES:
            raise GraphError(f"resize: expected a mode among {list(_RESIZE_TYPES)}, got {mode!r}")
        unaligned = "ASYMMETRIC" if mode == "nearest" else "HALF_PIXELS"
        height, width = np.broadcast_to(size, 2)
        fields = {"output_height": height, "output_width": width, "resize_type": _RESIZE_TYPES[mode]}
        coordinates = "ALIGN_CORNERS" if align_corners else unaligned
        return self.op("Interp", x, coordinates=coordinates, name=name, **fields)

    def build(self, *outputs: str, **fields: Any) -> Graph:
        """Return the graph that computes `outputs`. Keywords set further fields of `Graph`."""
        if unknown := set(outputs) - self._dtypes.keys():
            raise GraphError(f"the outputs {sorted(unknown)} don't exist")
        fields = {"subgraphs": dict(self._subgraphs), "described": dict(self._described), **fields}
        fields.setdefault("metadata", record_sources(self._metadata, self._sources))
        return Graph(dict(self._inputs), tuple(self._nodes), outputs, **fields)

    def _unpack(self, x: str) -> str:
        return self.convert(x, "NCHW") if self._layouts.get(x) == s.Layout.NC4HW4 else x

    def _pool(self, kind: str, x: str, kernel: Pair, stride: Pair | None, pad: Pair, name: str | None) -> str:
        fields = {}
        for key, pair in (("kernel", kernel), ("stride", stride or kernel), ("pad", pad)):
            fields[f"{key}_y"], fields[f"{key}_x"] = np.broadcast_to(pair, 2)
        return self.op("Pooling", x, type=kind, ceil=False, count="INCLUDE_PADDING", name=name, **fields)

    def _append_graph(self, graph: Graph) -> None:
        """Add the nodes of `graph`, whose inputs must exist."""
        for node in graph.nodes:
            self._append(node)
        self._subgraphs |= graph.subgraphs
        self._described |= graph.described
        self._metadata = self._metadata or graph.metadata
        self._sources |= {node.name: get_source(graph.metadata, node.name) for node in graph.all_nodes()}

    def _promote(self, operands: Sequence[Operand]) -> Sequence[Operand]:
        """Cast integer operands to float32 if another operand is a float. MNN doesn't mix the two."""
        dtypes = [self._dtypes[x] if isinstance(x, str) else as_weight(x).dtype.name for x in operands]
        if "float32" not in dtypes:
            return operands

        def to_float(x: Operand, dtype: str) -> Operand:
            if dtype in ("float32", ""):
                return x
            return self.cast(x, np.float32) if isinstance(x, str) else np.asarray(x, np.float32)

        return list(map(to_float, operands, dtypes, strict=True))

    def _append(self, node: Node) -> None:
        for name in node.outputs:
            self._check_unused(name)
        self._nodes.append(node)
        self._sources.setdefault(node.name, None)
        layout = self._layouts.get(node.inputs[0], node.layout) if node.inputs else node.layout
        if isinstance(node.params, s.TensorConvert | s.Blob):
            layout = node.params.layout if isinstance(node.params, s.Blob) else node.params.target
        self._layouts |= dict.fromkeys(node.outputs, layout)
        for index, name in enumerate(node.outputs):
            self._dtypes[name] = (
                "" if node.has(Trait.UNKNOWN_DTYPE) else infer_dtype(node, index, self._dtypes)
            )

    def _generate_name(self, stem: str) -> str:
        names = (f"{stem}{index}" for index in count(len(self._nodes)))
        return next(name for name in names if name not in self._dtypes and name not in self._reserved)

    def _check_unused(self, name: str) -> None:
        if name in self._dtypes:
            raise GraphError(f"there is already a tensor named {name!r}")
