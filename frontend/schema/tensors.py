"""Tensors, their types and free-form attributes."""

from enum import auto

from mnnjax.frontend.schema.fields import (
    Choice,
    FloatArray,
    Floats,
    Int8Array,
    Int32Array,
    Int64Array,
    Ints,
    Longs,
    PerAxis,
    Table,
    UInt8Array,
    WideChoice,
)


class Layout(Choice):
    """The layout MNN gives a tensor. NCHW and NC4HW4 have the same logical dims."""

    NCHW = auto()
    NHWC = auto()
    NC4HW4 = auto()
    NHWC4 = auto()
    UNKNOWN = auto()


class DataType(WideChoice):
    INVALID = auto()
    FLOAT = auto()
    DOUBLE = auto()
    INT32 = auto()
    UINT8 = auto()
    INT16 = auto()
    INT8 = auto()
    STRING = auto()
    COMPLEX64 = auto()
    INT64 = auto()
    BOOL = auto()
    QINT8 = auto()
    QUINT8 = auto()
    QINT32 = auto()
    BFLOAT16 = auto()
    QINT16 = auto()
    QUINT16 = auto()
    UINT16 = auto()
    COMPLEX128 = auto()
    HALF = auto()
    RESOURCE = auto()
    VARIANT = auto()


class Source(Choice):
    CAFFE = auto()
    TENSORFLOW = auto()
    TFLITE = auto()
    ONNX = auto()
    TORCH = auto()


class Blob(Table):
    dims: PerAxis = None
    layout: Layout = Layout.NCHW
    dtype: DataType = DataType.FLOAT
    uint8s: UInt8Array = None
    int8s: Int8Array = None
    int32s: Int32Array = None
    int64s: Int64Array = None
    float32s: FloatArray = None
    strings: tuple[str, ...] = ()
    external: Longs = None


class Input(Table):
    dims: PerAxis = None
    dtype: DataType = DataType.FLOAT
    layout: Layout = Layout.NC4HW4


class AttributeList(Table):
    strings: tuple[str, ...] = ()
    ints: Ints = None
    floats: Floats = None
    bools: UInt8Array = None
    dtypes: Ints = None


class NamedAttributes(Table):
    name: str = ""
    attributes: tuple[Attribute, ...] = ()


class Attribute(Table):
    string: str = ""
    integer: int = 0
    boolean: bool = False
    key: str = ""
    dtype: int = 0
    real: float = 0.0
    tensor: Blob | None = None
    values: AttributeList | None = None
    function: NamedAttributes | None = None


class Extra(Table):
    type: str = ""
    engine: str = ""
    info: Int8Array = None
    attributes: tuple[Attribute, ...] = ()
    vector: bool = False


class Plugin(Table):
    type: str = ""
    attributes: tuple[Attribute, ...] = ()


class Strings(Table):
    data: tuple[str, ...] = ()


class View(Table):
    offset: int = 0
    stride: Ints = None


class Region(Table):
    source: View = View()
    target: View = View()
    size: Ints = None
    origin: int = 0


class TensorQuantInfo(Table):
    scale: float = 0.0
    zero: float = 0.0
    min: float = -128.0
    max: float = 127.0
    dtype: DataType = DataType.INVALID


class TensorDescribe(Table):
    blob: Blob | None = None
    index: int = 0
    name: str = ""
    regions: tuple[Region, ...] = ()
    quant: TensorQuantInfo | None = None
