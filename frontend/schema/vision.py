"""Parameters of image and detection ops."""

from enum import auto

from mnnjax.frontend.schema.fields import Choice, Floats, Int8, Ints, Table, WideChoice
from mnnjax.frontend.schema.layers import PoolType
from mnnjax.frontend.schema.tensors import Blob, DataType


class Coordinates(Choice):
    NOT_SET = auto()
    ALIGN_CORNERS = auto()
    HALF_PIXELS = auto()
    PYTORCH_HALF_PIXELS = auto()
    ASYMMETRIC = auto()
    TENSORFLOW_HALF_PIXELS = auto()
    TENSORFLOW_CROP_AND_RESIZE = auto()


class Interp(Table):
    width_scale: float = 0.0
    height_scale: float = 0.0
    output_width: int = 0
    output_height: int = 0
    resize_type: int = 0
    align_corners: bool = False
    half_pixel_centers: bool = False
    width_offset: float = 0.0
    height_offset: float = 0.0
    cubic_coefficient: float = -0.75
    coordinates: Coordinates = Coordinates.NOT_SET
    depth_scale: float = 0.0
    output_depth: int = 0
    depth_offset: float = 0.0


class Resize(Table):
    x_scale: float = 0.0
    y_scale: float = 0.0


class Sampling(Choice):
    BILINEAR = auto()
    NEAREST = auto()


class CropAndResize(Table):
    extrapolation_value: float = 0.0
    method: Sampling = Sampling.BILINEAR


class Border(Choice):
    ZEROS = auto()
    CLAMP = auto()
    REFLECTION = auto()
    CUBE = auto()


class GridSample(Table):
    mode: Sampling = Sampling.BILINEAR
    border: Border = Border.ZEROS
    align_corners: bool = False
    backward: bool = False


class Roi(Table):
    pooled_width: int = 0
    pooled_height: int = 0
    spatial_scale: float = 0.0
    sampling_ratio: int = -1
    aligned: bool = False
    pool_type: PoolType = PoolType.AVERAGE
    output_gradient: bool = False


class PixelFormat(WideChoice):
    RGBA = auto()
    RGB = auto()
    BGR = auto()
    GRAY = auto()
    BGRA = auto()
    YCRCB = auto()
    YUV = auto()
    HSV = auto()
    XYZ = auto()
    BGR555 = auto()
    BGR565 = auto()
    YUV_NV21 = auto()
    YUV_NV12 = auto()
    YUV_I420 = auto()
    HSV_FULL = auto()


class Filter(Choice):
    NEAREST = auto()
    BILINEAR = auto()
    BICUBIC = auto()


class Wrap(Choice):
    CLAMP_TO_EDGE = auto()
    ZERO = auto()
    REPEAT = auto()


class ImageProcess(Table):
    filter: Filter = Filter.NEAREST
    source_format: PixelFormat = PixelFormat.RGBA
    target_format: PixelFormat = PixelFormat.RGBA
    wrap: Wrap = Wrap.CLAMP_TO_EDGE
    mean: Floats = None
    normal: Floats = None
    transform: Floats = None
    padding_value: Int8 = 0
    shape: Ints = None
    output_dtype: DataType = DataType.INVALID
    draw: bool = False


class PriorBox(Table):
    min_sizes: Floats = None
    max_sizes: Floats = None
    aspect_ratios: Floats = None
    variances: Floats = None
    flip: bool = False
    clip: bool = False
    image_width: int = 0
    image_height: int = 0
    step_width: int = 0
    step_height: int = 0
    offset: float = 0.0


class Proposal(Table):
    feature_stride: int = 0
    base_size: int = 0
    pre_nms_top_n: int = 0
    after_nms_top_n: int = 0
    nms_threshold: float = 0.0
    min_size: int = 0
    ratios: Blob | None = None
    scales: Blob | None = None
    anchors: Blob | None = None


class DetectionOutput(Table):
    class_count: int = 0
    nms_threshold: float = 0.0
    nms_top_k: int = 0
    keep_top_k: int = 0
    confidence_threshold: float = 0.0
    share_location: int = 0
    background_label: int = 0
    variance_encoded_in_target: int = 0
    code_type: int = 0
    objectness_score: float = 0.01


class DetectionPostProcess(Table):
    max_detections: int = 0
    max_classes_per_detection: int = 0
    detections_per_class: int = 0
    score_threshold: float = 0.0
    iou_threshold: float = 0.0
    class_count: int = 0
    regular_nms: bool = False
    center_size_encoding: Floats = None
