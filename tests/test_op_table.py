from op_table import HEADER, PAGE, current_page

from mnnjax.lowering.interpreter.registry import OPS

# What MNN 3.6.1 runs on a CPU, without its render and plugin ops.
MNN_OPS = """
ArgMax ArgMin Attention BatchMatMul BatchToSpaceND BinaryOp BroadcastTo Cast CastLike Col2Im Concat Const
Conv2DBackPropFilter ConvertTensor ConvInt8 Convolution Convolution3D ConvolutionDepthwise ConvTranspose3D
CosineSimilarity Crop CropAndResize CumProd CumSum Deconvolution DeconvolutionDepthwise DepthToSpace
DepthwiseConvInt8 Dequantize Det DetectionOutput DetectionPostProcess Dilation2D DynamicQuant Eltwise
EltwiseInt8 ELU ExpandDims EyeLike Fill Flatten FloatToInt8 Gather GatherElements GatherND GatherV2
GridSample Histogram Identity If Im2Col ImageProcess InnerProduct Input InstanceNorm Int8ToFloat Interp
Interp3D LayerNorm LinearAttention LinSpace LRN LSTM LSTMBlockCell MatMul MatrixBandPart Moments
NonMaxSuppressionV2 Normalize OneHot Pack Padding Permute PoolGrad Pooling Pooling3D PReLU PriorBox Proposal
QuantizedAdd QuantizedAvgPool QuantizedConcat QuantizedDepthwiseConv2D QuantizedLogistic QuantizedMaxPool
QuantizedReshape QuantizedSoftmax RandomNormal RandomUniform Range Rank Raster Reduction ReLU ReLU6 Reshape
Resize Reverse ReverseSequence RNN RNNSequenceGRU ROIAlign ROIPooling RoPE Scale ScatterElements ScatterNd
Segment Select Selu SetDiff1D Shape Sigmoid Size Slice SliceTf Softmax SpaceToBatchND SpaceToDepth
SpatialProduct Squeeze Stft StridedSlice Svd TanH TensorArray TensorArrayConcat TensorArrayErase
TensorArrayGather TensorArrayInsert TensorArrayRead TensorArrayScatter TensorArraySize TensorArraySplit
TensorArrayWrite TfQuantizedConv2D Threshold Tile TopKV2 TrainableParam Transpose UnaryOp Unique Unpack
UnravelIndex Unsqueeze Where While ZeroGrad ZerosLike
"""


def test_every_op_that_mnn_runs_is_registered():
    expected = {*MNN_OPS.split(), "MoE", "BatchNorm", "GroupNorm", "Dropout"}
    assert len(expected) == 154
    assert expected - OPS.keys() == {"Input"}  # the loader turns these into the graph's inputs


def test_the_documented_table_is_current():
    assert HEADER in PAGE.read_text()
    assert PAGE.read_text() == current_page(), "run python tests/op_table.py"
