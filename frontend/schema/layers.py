"""Parameters of convolution, pooling, normalization and recurrent layers."""

from enum import auto

from mnnjax.frontend.schema.fields import (
    Choice,
    FloatArray,
    Int8,
    Int8Array,
    Int32Array,
    Ints,
    Longs,
    PerAxis,
    Table,
    UInt16Array,
    UInt32,
    UInt32Array,
)
from mnnjax.frontend.schema.tensors import Attribute, Blob, DataType, TensorQuantInfo


class PadMode(Choice):
    CAFFE = auto()
    VALID = auto()
    SAME = auto()


class ConvCommon(Table):
    pad_x: int = 0
    pad_y: int = 0
    kernel_x: int = 1
    kernel_y: int = 1
    stride_x: int = 1
    stride_y: int = 1
    dilate_x: int = 1
    dilate_y: int = 1
    pad_mode: PadMode = PadMode.CAFFE
    group: int = 1
    output_count: int = 0
    input_count: int = 0
    relu: bool = False
    relu6: bool = False
    pads: Ints = None
    out_pads: Ints = None
    has_output_shape: bool = False


class ScaleStorage(Choice):
    FP32 = auto()
    FP16 = auto()


class PackedWeights(Table):
    """Compressed weights (IDSTQuan in MNN)."""

    buffer: Int8Array = None
    alpha: FloatArray = None
    type: int = 0
    use_int32: bool = False
    quant_scale: float = 0.0
    scale_in: float = 0.0
    scale_out: float = 0.0
    a_max_or_bits: int = 0
    a_min: int = 0
    read_type: int = 0
    has_scale_int: bool = False
    shape_int32: bool = False
    weight_size: UInt32 = 0
    index: UInt32Array = None
    alpha_fp16: UInt16Array = None
    scale_storage: ScaleStorage = ScaleStorage.FP32


class Int8Params(Table):
    """Parameters of the int8 ops (QuantizedFloatParam in MNN)."""

    weight: Int8Array = None
    bias: Int32Array = None
    scale: FloatArray = None
    tensor_scale: FloatArray = None
    method: Int8 = 0
    bits: int = 8
    zero_point: Int8 = 0
    output_zero_point: Int8 = 0
    clamp_min: Int8 = -128
    clamp_max: Int8 = 127
    winograd: Ints = None
    output_dtype: DataType = DataType.INT8
    float_zeros: FloatArray = None


class SparseHint(Table):
    method: Int8 = 0
    arguments: tuple[Attribute, ...] = ()


class Convolution2D(Table):
    common: ConvCommon = ConvCommon()
    weight: FloatArray = None
    bias: FloatArray = None
    packed: PackedWeights | None = None
    int8: Int8Params | None = None
    sparse: SparseHint | None = None
    external: Longs = None


class Conv3DCommon(Table):
    dilates: Ints = None
    strides: Ints = None
    kernels: PerAxis = None
    pads: Ints = None
    pad_mode: PadMode = PadMode.CAFFE
    input_count: int = 0
    output_count: int = 0
    relu: bool = False
    relu6: bool = False
    group: int = 1
    out_pads: Ints = None
    has_output_shape: bool = False


class Convolution3D(Table):
    common: Conv3DCommon = Conv3DCommon()
    weight: FloatArray = None
    bias: FloatArray = None
    external: Longs = None


class InnerProduct(Table):
    output_count: int = 0
    bias_term: int = 0
    weight_size: int = 0
    weight: FloatArray = None
    bias: FloatArray = None
    axis: int = 0
    transpose: bool = False
    packed: PackedWeights | None = None


class MatMul(Table):
    dtype: int = 0
    transpose_a: bool = False
    transpose_b: bool = False
    weight: FloatArray = None
    bias: FloatArray = None


class BatchMatMul(Table):
    transpose_a: bool = False
    transpose_b: bool = False


class PoolType(Choice):
    MAX = auto()
    AVERAGE = auto()


class PoolCount(Choice):
    DEFAULT = auto()
    INCLUDE_PADDING = auto()
    EXCLUDE_PADDING = auto()


class Pool(Table):
    pad_x: int = 0
    pad_y: int = 0
    is_global: bool = False
    kernel_x: int = 0
    kernel_y: int = 0
    stride_x: int = 0
    stride_y: int = 0
    type: PoolType = PoolType.MAX
    pad_mode: PadMode = PadMode.CAFFE
    dtype: int = 1
    ceil: bool = True
    pads: Ints = None
    count: PoolCount = PoolCount.DEFAULT


class Pool3D(Table):
    strides: Ints = None
    kernels: PerAxis = None
    pads: Ints = None
    type: PoolType = PoolType.MAX
    pad_mode: PadMode = PadMode.CAFFE
    is_global: bool = False


class BatchNorm(Table):
    channels: int = 0
    slope: FloatArray = None
    mean: FloatArray = None
    variance: FloatArray = None
    bias: FloatArray = None
    a: FloatArray = None
    b: FloatArray = None
    epsilon: float = 0.001


class Scale(Table):
    channels: int = 0
    scale: FloatArray = None
    bias: FloatArray = None
    external: Longs = None


class LayerNorm(Table):
    axis: Ints = None
    epsilon: float = 0.0
    gamma: FloatArray = None
    beta: FloatArray = None
    group: int = 1
    external: Longs = None
    rms: bool = False


class GroupNorm(Table):
    axis: int = 0
    epsilon: float = 0.0
    gamma: FloatArray = None
    beta: FloatArray = None
    group: int = 1
    swish: int = 0
    external: Longs = None


class LRN(Table):
    region_type: int = 0
    local_size: int = 0
    alpha: float = 0.0
    beta: float = 0.0
    bias: float = 1.0


class Normalize(Table):
    across_spatial: int = 0
    channel_shared: int = 0
    epsilon: float = 0.0
    scale: FloatArray = None


class LSTM(Table):
    output_count: int = 0
    weight_size: int = 0
    clip: float = 0.0
    weight_input: Blob | None = None
    weight_hidden: Blob | None = None
    bias: Blob | None = None
    weight_input_q: Blob | None = None
    weight_input_a: Blob | None = None
    quant_scale: float = 0.0


class GRU(Table):
    """RNNParam in MNN."""

    units: int = 0
    bidirectional: bool = False
    linear_before_reset: bool = False
    keep_all_outputs: bool = False
    forward_gate_weight: Blob | None = None
    forward_gate_bias: Blob | None = None
    forward_candidate_weight: Blob | None = None
    forward_candidate_bias: Blob | None = None
    forward_recurrent_bias: Blob | None = None
    backward_gate_weight: Blob | None = None
    backward_gate_bias: Blob | None = None
    backward_candidate_weight: Blob | None = None
    backward_candidate_bias: Blob | None = None
    backward_recurrent_bias: Blob | None = None


class LSTMBlockCell(Table):
    cell_clip: float = 3.0
    forget_bias: float = 1.0
    use_peephole: bool = False


class Attention(Table):
    kv_cache: bool = True
    kv_shared_layer: str = ""
    layer_index: int = -1
    kv_shared_layer_index: int = -1
    quant: tuple[TensorQuantInfo, ...] = ()
    output_c4: bool = False
    scale: float = 0.0


class LinearAttention(Table):
    type: str = ""
    key_heads: int = 0
    value_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    qk_l2norm: bool = False
    gate_fold: bool = False
    gate_coefficient: FloatArray = None
    gate_bias: FloatArray = None


class RoPE(Table):
    rotated_dim: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    q_norm: LayerNorm | None = None
    k_norm: LayerNorm | None = None


class FusedLinear(Table):
    convolutions: tuple[Convolution2D, ...] = ()
    silu_mul: bool = False
    has_norm: bool = False
    norm: LayerNorm | None = None
    norm_fold: bool = False


class Heads(Table):
    heads: int = 0
