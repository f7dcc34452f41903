"""The numbers that stand for op types and parameter tables in a file."""

from mnnjax.frontend import schema as s

# Runs of consecutive op type ids, by first id.
_OP_RUNS = {
    0: """AbsVal QuantizedAdd ArgMax AsString InstanceNorm BatchToSpaceND Copy BinaryOp Bnll Cast""",
    10: """Concat Const Convolution ConvolutionDepthwise Crop CropAndResize ImageProcess Deconvolution
        DeconvolutionDepthwise Dequantize""",
    20: "DetectionOutput Dropout Eltwise ELU Unique Exp ExpandDims Fill Flatten Im2Col",
    30: "Gather GatherV2 Im2Seq InnerProduct Input Interp Log LRN LSTM MatMul",
    40: "MoE NonMaxSuppression NonMaxSuppressionV2 Normalize Pack Padding Permute Pooling Power PReLU",
    50: """PriorBox Proposal QuantizedAvgPool QuantizedBiasAdd QuantizedConcat QuantizedDepthwiseConv2D
        QuantizedLogistic RasterAndInterpolate QuantizedMaxPool Texture""",
    60: """RasterDiff QuantizedReshape QuantizedSoftmax QuantizeMaxMin QuantizeV2 Range Rank ReduceJoin
        Reduction ReLU""",
    70: "ReLU6 RequantizationRange Requantize Reshape Resize RNN ROIPooling Scale Selu Seq2Out",
    80: "Shape Sigmoid Size Slice SliceTf Softmax SpaceToBatchND SpatialProduct Col2Im Segment",
    90: """Squeeze StridedSlice CastLike StringSplit StringToNumber TanH TfQuantizedConv2D Threshold Tile
        TopKV2""",
    100: """Transpose UnaryOp Unpack Where Moments RNNSequenceGRU BatchMatMul Unsqueeze CosineSimilarity
        DepthToSpace""",
    110: """SpaceToDepth ReverseSequence Pooling3D Convolution3D MatrixBandPart GatherND DetectionPostProcess
        UnravelIndex ScatterNd OneHot BroadcastTo Dilation2D Interp3D""",
    128: """Raster ConvertTensor ArgMin LinSpace RandomUniform TensorArray TensorArraySize TensorArrayRead
        TensorArrayWrite TensorArrayGather TensorArrayScatter TensorArraySplit""",
    140: """TensorArrayConcat LSTMBlockCell Reverse ROIAlign RandomNormal TensorArrayInsert TensorArrayErase
        EyeLike CumSum Det""",
    150: "CumProd ScatterElements GatherElements Svd Histogram DynamicQuant Stft",
    256: """Plugin Select ZerosLike Broastcast SetDiff1D ReluGrad Identity PoolGrad SoftmaxGrad
        Conv2DBackPropFilter TrainableParam BatchNorm ConvTranspose3D ZeroGrad""",
    299: """Attention FmhaV2 Fmhca SeqLen2Spatial SplitGeLU GroupNorm LinearAttention RoPE FusedLinear
        GatedRMSNorm""",
    512: "Extra ConvInt8 Int8ToFloat DepthwiseConvInt8",
    516: "PoolInt8 FloatToInt8 EltwiseInt8",
    600: "While If",
    603: "LayerNorm GridSample",
}
OP_NAMES = {code: name for first, run in _OP_RUNS.items() for code, name in enumerate(run.split(), first)}
OP_CODES = {name: code for code, name in OP_NAMES.items()}

# Codes left out belong to ops that no engine runs; their tables are not read.
PARAMS_TABLES: dict[int, type[s.Table]] = {
    1: s.QuantizedAdd, 2: s.ArgMax, 4: s.Axis, 5: s.BatchNorm, 6: s.BinaryOp, 7: s.Blob, 8: s.Cast,
    9: s.Convolution2D, 10: s.Crop, 11: s.CropAndResize, 12: s.Dequantize, 13: s.DetectionOutput,
    14: s.Eltwise, 15: s.ExpandDims, 16: s.Unused, 17: s.Flatten, 18: s.Gather, 19: s.Unused,
    20: s.InnerProduct, 21: s.Input, 22: s.Interp, 23: s.LRN, 24: s.LSTM, 25: s.MatMul, 26: s.Unused,
    27: s.Normalize, 28: s.Pack, 29: s.Permute, 30: s.Plugin, 31: s.Pool, 32: s.PRelu, 33: s.PriorBox,
    34: s.Proposal, 35: s.QuantizedPool, 37: s.QuantizedConcat, 38: s.QuantizedLogistic,
    40: s.QuantizedPool, 43: s.QuantizedReshape, 44: s.QuantizedSoftmax, 47: s.Unused, 48: s.Unused,
    50: s.Reduction, 51: s.Relu, 52: s.Relu6, 55: s.Reshape, 56: s.Resize, 57: s.Roi, 58: s.Scale,
    59: s.Selu, 60: s.Unused, 61: s.Slice, 62: s.Unused, 63: s.SpaceBatch, 64: s.Squeeze,
    65: s.StridedSlice, 66: s.TensorConvert, 67: s.QuantizedConv, 68: s.TopK, 69: s.Unused, 70: s.UnaryOp,
    71: s.Moments, 72: s.GRU, 73: s.BatchMatMul, 74: s.Int8Params, 75: s.DepthSpace, 76: s.EltwiseInt8,
    77: s.ReverseSequence, 78: s.Extra, 79: s.Pool3D, 80: s.Convolution3D, 81: s.ELU,
    82: s.DetectionPostProcess, 83: s.OneHot, 84: s.Pad, 85: s.While, 86: s.If, 87: s.Random,
    88: s.LayerNorm, 89: s.TensorList, 90: s.LSTMBlockCell, 91: s.GridSample, 92: s.Loop,
    93: s.ImageProcess, 94: s.CumSum, 95: s.GroupNorm, 96: s.Heads, 97: s.Heads, 98: s.Attention,
    99: s.Stft, 100: s.LinearAttention, 101: s.Shape, 102: s.RoPE, 103: s.FusedLinear,
}  # fmt: skip

# Where several codes share one of our tables, the op type picks the code.
_SHARED_CODES = {
    "Fill": 16, "GatherV2": 19, "NonMaxSuppressionV2": 26, "QuantizedAvgPool": 35, "QuantizedMaxPool": 40,
    "Range": 47, "Rank": 48, "Size": 60, "SliceTf": 62, "Transpose": 69, "FmhaV2": 96, "Fmhca": 97,
}  # fmt: skip
_TABLE_CODES = {table: code for code, table in PARAMS_TABLES.items()}


def params_code(op: str, params: s.Table | None) -> int:
    """The union tag to write for `params` on an op of this type."""
    if params is None:
        return 0
    shared = _SHARED_CODES.get(op, 0)
    return shared if PARAMS_TABLES.get(shared) is type(params) else _TABLE_CODES[type(params)]
