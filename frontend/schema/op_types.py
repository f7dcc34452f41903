"""What the passes know about each op type without lowering it. Each op is declared once, here."""

from enum import Flag, auto
from typing import NamedTuple

from mnnjax.frontend import schema as s
from mnnjax.frontend.schema.codes import OP_CODES, PARAMS_TABLES


class Trait(Flag):
    CONSTANT = auto()  # it returns its weight
    SHAPE = auto()  # it reads only its input's shape
    COPY = auto()  # each result element is a copy of an input element
    VIEW = auto()  # a copy that keeps the order of the elements, or only changes the layout
    FILL = auto()  # it copies elements, and writes zeros between them
    POOL = auto()
    ACTIVATION = auto()
    CONVOLUTION = auto()  # of floats, in two dimensions, transposed or not
    MATMUL = auto()
    DYNAMIC_SIZE = auto()  # a result's size depends on data
    ALL_DATA = auto()  # it computes on every input; by default, those after the first are sizes or axes
    NO_DATA = auto()  # every input is a size or a bound
    SAME_DTYPE = auto()  # its inputs must have one dtype
    UNKNOWN_DTYPE = auto()  # its `OpType.dtype` is only a guess
    INDEX_OUTPUTS = auto()  # the results after the first are int32 indices
    NEEDS_TABLE = auto()  # MNN crashes if the attribute table is absent
    DISTINCT = auto()  # equal nodes aren't merged: they may draw random numbers, or have other regions
    UNIT_AXES = auto()  # its lowering treats an axis of size 1 like any other
    KEEPS_RANGE = auto()  # MNN copies int8 quantization info between its input and its output
    KEEPS_SCALE = auto()  # in TensorFlow Lite, its input and output have one scale and zero point
    ROUNDS = auto()  # between int8 tensors, MNN computes it in float32 and rounds the result
    REAL_VALUED = auto()  # its result is wrong if it reads integer codes as real values
    OVERRIDDEN = auto()  # a user has replaced its lowering, so the built-in rules don't know its meaning


class OpType(NamedTuple):
    traits: Trait = Trait(0)
    table: type[s.Table] | None = None  # of its attributes; by default the table of the op's own name
    dtype: str | int = 0  # of its results: a name, or the index of the input that has it


T = Trait
_COPY = T.COPY | T.KEEPS_RANGE | T.KEEPS_SCALE
_VIEW, _FILL, _POOL = _COPY | T.VIEW, T.FILL | T.KEEPS_RANGE, T.POOL | T.KEEPS_RANGE
_MULTI_INPUT = T.ALL_DATA | T.SAME_DTYPE | T.NEEDS_TABLE
_ARITHMETIC, _CONVOLUTION = T.REAL_VALUED | T.UNIT_AXES, T.CONVOLUTION | T.ALL_DATA

_DECLARATIONS = {
    "Const TrainableParam": OpType(T.CONSTANT, s.Blob),
    "Shape": OpType(T.SHAPE | T.UNIT_AXES, dtype="int32"),
    "Size Rank": OpType(T.SHAPE, dtype="int32"),
    "Range": OpType(T.NO_DATA | T.UNKNOWN_DTYPE),
    "LinSpace": OpType(T.NO_DATA),
    "RandomUniform RandomNormal": OpType(T.DISTINCT, s.Random, "float32"),
    "Reshape": OpType(_VIEW | T.UNIT_AXES),
    "ConvertTensor": OpType(_VIEW | T.UNIT_AXES, s.TensorConvert),
    "Flatten": OpType(_VIEW | T.UNIT_AXES | T.NEEDS_TABLE),
    "Squeeze": OpType(_VIEW | T.NEEDS_TABLE),
    "Unsqueeze": OpType(_VIEW, s.Squeeze),
    "ExpandDims": OpType(_VIEW),
    "Identity": OpType(_COPY | T.ALL_DATA | T.UNIT_AXES | T.DISTINCT),
    "Permute Transpose": OpType(_COPY | T.UNIT_AXES),
    "Slice SliceTf StridedSlice Crop Tile BroadcastTo Reverse": OpType(_COPY),
    "Concat": OpType(_COPY | _MULTI_INPUT | T.UNIT_AXES, s.Axis),
    "Pack": OpType(_COPY | _MULTI_INPUT),
    "Unpack": OpType(_COPY | T.NEEDS_TABLE, s.Axis),
    "DepthToSpace SpaceToDepth": OpType(_COPY, s.DepthSpace),
    "BatchToSpaceND": OpType(_COPY, s.SpaceBatch),
    "SpaceToBatchND": OpType(_FILL | T.KEEPS_SCALE | T.REAL_VALUED, s.SpaceBatch),
    "Padding": OpType(_FILL | T.KEEPS_SCALE | _ARITHMETIC, s.Pad),
    "Raster": OpType(_FILL | T.ALL_DATA | T.DISTINCT | T.UNKNOWN_DTYPE, s.Extra),
    "Gather GatherV2": OpType(T.KEEPS_SCALE, s.Axis),
    "ScatterNd": OpType(table=s.BinaryOp, dtype=1),
    "ScatterElements": OpType(table=s.BinaryOp),
    "Fill CastLike": OpType(dtype=1),
    "OneHot": OpType(dtype=2),
    "Select": OpType(T.ALL_DATA, dtype=1),
    "Cast": OpType(T.UNIT_AXES),
    "BinaryOp": OpType(_MULTI_INPUT | _ARITHMETIC | T.ROUNDS),
    "Eltwise": OpType(_MULTI_INPUT | _ARITHMETIC),
    "UnaryOp": OpType(T.ACTIVATION | _ARITHMETIC | T.NEEDS_TABLE),
    "ReLU": OpType(T.ACTIVATION | _ARITHMETIC | T.KEEPS_RANGE | T.NEEDS_TABLE, s.Relu),
    "ReLU6": OpType(T.ACTIVATION | _ARITHMETIC | T.KEEPS_RANGE, s.Relu6),
    "Sigmoid TanH": OpType(T.ACTIVATION | _ARITHMETIC),
    "ELU Selu": OpType(T.ACTIVATION),
    "Threshold": OpType(table=s.ELU),
    "PReLU": OpType(T.ALL_DATA | _ARITHMETIC | T.ROUNDS, s.PRelu),
    "Convolution ConvolutionDepthwise": OpType(_CONVOLUTION | T.UNIT_AXES, s.Convolution2D),
    "Deconvolution": OpType(_CONVOLUTION | T.REAL_VALUED, s.Convolution2D),
    "DeconvolutionDepthwise": OpType(_CONVOLUTION, s.Convolution2D),
    "ConvInt8 DepthwiseConvInt8 Im2Col Col2Im Dilation2D Conv2DBackPropFilter": OpType(table=s.Convolution2D),
    "ConvTranspose3D": OpType(table=s.Convolution3D),
    "MatMul": OpType(T.MATMUL | _MULTI_INPUT | _ARITHMETIC),
    "BatchMatMul": OpType(T.MATMUL | _MULTI_INPUT | T.REAL_VALUED),
    "InnerProduct": OpType(T.MATMUL),
    "LSTM LSTMBlockCell CosineSimilarity SpatialProduct": OpType(T.ALL_DATA),
    "RNN": OpType(T.ALL_DATA, s.LSTM),
    "RNNSequenceGRU": OpType(T.ALL_DATA, s.GRU),
    "MoE": OpType(table=s.Extra),
    "Scale": OpType(T.ROUNDS | T.UNIT_AXES),
    "LayerNorm": OpType(T.ROUNDS | T.ALL_DATA),
    "GatedRMSNorm": OpType(table=s.LayerNorm),
    "InstanceNorm": OpType(T.ALL_DATA, s.BatchNorm),
    "Normalize": OpType(T.REAL_VALUED),
    "Softmax": OpType(_ARITHMETIC | T.ROUNDS | T.NEEDS_TABLE, s.Axis),
    "Reduction": OpType(_ARITHMETIC | T.NEEDS_TABLE),
    "CumProd": OpType(table=s.Axis),
    "ArgMax ArgMin": OpType(table=s.ArgMax, dtype="int32"),
    "Histogram": OpType(T.UNKNOWN_DTYPE, s.ArgMax),
    "TopKV2": OpType(T.INDEX_OUTPUTS, s.TopK),
    "Pooling": OpType(_POOL | T.INDEX_OUTPUTS | T.UNIT_AXES, s.Pool),
    "Pooling3D": OpType(_POOL, s.Pool3D),
    "PoolGrad": OpType(table=s.Pool),
    "Interp Resize": OpType(T.KEEPS_RANGE | T.KEEPS_SCALE | T.ROUNDS),
    "Interp3D": OpType(table=s.Interp),
    "CropAndResize": OpType(T.KEEPS_RANGE),
    "ROIPooling": OpType(T.KEEPS_RANGE, s.Roi),
    "ROIAlign": OpType(table=s.Roi),
    "Where NonMaxSuppressionV2": OpType(T.DYNAMIC_SIZE, dtype="int32"),
    "Unique": OpType(T.DYNAMIC_SIZE | T.INDEX_OUTPUTS),
    "SetDiff1D DetectionOutput": OpType(T.DYNAMIC_SIZE),
    "DetectionPostProcess": OpType(T.REAL_VALUED, dtype="float32"),
    "FloatToInt8": OpType(table=s.Int8Params, dtype="int8"),
    "Int8ToFloat": OpType(table=s.Int8Params, dtype="float32"),
    "Dequantize": OpType(dtype="float32"),
    "TfQuantizedConv2D QuantizedDepthwiseConv2D": OpType(table=s.QuantizedConv),
    "QuantizedAvgPool QuantizedMaxPool": OpType(T.KEEPS_SCALE, s.QuantizedPool),
    "QuantizedReshape": OpType(T.KEEPS_SCALE),
    "While If": OpType(T.ALL_DATA | T.DISTINCT | T.UNKNOWN_DTYPE, dtype="float32"),
    "Extra Plugin": OpType(T.UNKNOWN_DTYPE),
    " ".join(op for op in OP_CODES if op.startswith("TensorArray")): OpType(T.UNKNOWN_DTYPE, s.TensorList),
}
_TABLES = {table.__name__: table for table in PARAMS_TABLES.values()}
OP_TYPES = {op: OpType(table=_TABLES.get(op)) for op in OP_CODES} | {
    op: declared._replace(table=declared.table or _TABLES.get(op))
    for ops, declared in _DECLARATIONS.items()
    for op in ops.split()
}
