"""Parameters of EltwiseInt8 and of the TFLite uint8 ops."""

from enum import auto

from mnnjax.frontend.schema.arithmetic import Fold
from mnnjax.frontend.schema.fields import Choice, Floats, Int32Array, Ints, PerAxis, Table, UInt8Array
from mnnjax.frontend.schema.layers import ConvCommon, Int8Params, PadMode
from mnnjax.frontend.schema.tensors import DataType


class EltwiseInt8(Table):
    operation: Fold = Fold.PROD
    first: Int8Params = Int8Params()
    second: Int8Params = Int8Params()
    output: Int8Params = Int8Params()


class Activation(Choice):
    NONE = auto()
    RELU = auto()
    RELU1 = auto()
    RELU6 = auto()
    TANH = auto()
    SIGN_BIT = auto()
    SIGMOID = auto()


class ModelFormat(Choice):
    TENSORFLOW = auto()
    TFLITE = auto()


class Affine(Table):
    """real = scale * (quantized - zero_point)"""

    zero_point: int = 0
    scale: float = 0.0


class QuantizedAdd(Table):
    activation: Activation = Activation.NONE
    first: Affine = Affine()
    second: Affine = Affine()
    output: Affine = Affine()


class RangeMode(Choice):
    MIN_COMBINED = auto()
    MIN_FIRST = auto()
    SCALED = auto()


class Dequantize(Table):
    input: Affine | None = None
    mode: RangeMode = RangeMode.MIN_COMBINED
    model_format: ModelFormat = ModelFormat.TENSORFLOW
    dtype: DataType = DataType.INVALID


class QuantizedPool(Table):
    kernel_x: int = 0
    kernel_y: int = 0
    model_format: ModelFormat = ModelFormat.TENSORFLOW
    output_max: int = 0
    output_min: int = 0
    pad_mode: PadMode = PadMode.CAFFE
    pad_x: int = 0
    pad_y: int = 0
    stride_x: int = 0
    stride_y: int = 0
    dtype: int = 0


class QuantizedConcat(Table):
    activation: Activation = Activation.NONE
    axis: int = 0
    input_scales: Floats = None
    input_zero_points: Ints = None
    output: Affine = Affine()


class QuantizedLogistic(Table):
    input: Affine = Affine()
    output: Affine = Affine()


class QuantizedReshape(Table):
    dims: PerAxis = None
    model_format: ModelFormat = ModelFormat.TENSORFLOW


class QuantizedSoftmax(Table):
    beta: float = 0.0
    input_scale: float = 0.0


class QuantizedConv(Table):
    """TfQuantizedConv2D in MNN."""

    bias: Int32Array = None
    has_bias: bool = False
    common: ConvCommon = ConvCommon()
    weight: UInt8Array = None
    activation: Activation = Activation.NONE
    multiplier: int = 0
    output_max: int = 0
    output_min: int = 0
    shift: int = 0
    bias_affine: Affine = Affine()
    depth_multiplier: int = 0
    weight_affine: Affine = Affine()
    input_affine: Affine = Affine()
    model_format: ModelFormat = ModelFormat.TENSORFLOW
    output_affine: Affine = Affine()
