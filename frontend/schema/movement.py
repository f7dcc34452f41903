"""Parameters of ops that move, index or describe data."""

from enum import auto

from mnnjax.frontend.schema.fields import Choice, Ints, PerAxis, Table
from mnnjax.frontend.schema.tensors import Blob, DataType, Layout, Source


class Axis(Table):
    axis: int = 0


class Unused(Table):
    """Stands for tables that hold only type hints, which MNN ignores."""

    first: int = 0
    second: int = 0
    third: int = 0


class TensorConvert(Table):
    source: Layout = Layout.NCHW
    target: Layout = Layout.NCHW


class Reshape(Table):
    dims: PerAxis = None
    layout: Layout = Layout.NCHW


class Flatten(Table):
    axis: int = 0
    end_axis: int = 0


class Squeeze(Table):
    axes: PerAxis = None


class ExpandDims(Table):
    dtype: int = 0
    axis_dtype: int = 0
    axis: int = 0


class Permute(Table):
    dims: PerAxis = None


class Pack(Table):
    dtype: int = 0
    axis: int = 0


class Slice(Table):
    axis: int = 0
    points: Ints = None
    source: Source = Source.CAFFE


class StridedSlice(Table):
    index_dtype: int = 0
    dtype: int = 0
    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0
    from_type: int = 0


class Crop(Table):
    axis: int = 2
    offsets: Ints = None


class PadFill(Choice):
    CONSTANT = auto()
    REFLECT = auto()
    SYMMETRIC = auto()
    EDGE = auto()


class Pad(Table):
    mode: PadFill = PadFill.CONSTANT


class Gather(Table):
    index_dtype: int = 0
    dtype: int = 0
    validate: bool = False
    axis: int = 0


class OneHot(Table):
    dtype: DataType = DataType.FLOAT
    axis: int = -1


class DepthOrder(Choice):
    DCR = auto()
    CRD = auto()


class DepthSpace(Table):
    block_size: int = 0
    mode: DepthOrder = DepthOrder.DCR


class SpaceBatch(Table):
    block_shape: Blob | None = None
    padding: Blob | None = None


class ReverseSequence(Table):
    batch_axis: int = 0
    sequence_axis: int = 0


class Shape(Table):
    has_start: bool = False
    start: int = 0
    has_end: bool = False
    end: int = 0
