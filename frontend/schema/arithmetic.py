"""Parameters of elementwise ops, reductions and generators."""

from enum import auto, nonmember

from mnnjax.frontend.schema.fields import Choice, FloatArray, Floats, Int8Array, PerAxis, Table, WideChoice
from mnnjax.frontend.schema.tensors import DataType


class Binary(WideChoice):
    first_code = nonmember(-1)

    NONE = auto()  # a scatter that overwrites
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    MAX_TEMP = auto()
    MIN_TEMP = auto()
    POW = auto()
    REALDIV = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    GREATER = auto()
    GREATER_EQUAL = auto()
    LESS = auto()
    FLOORDIV = auto()
    SQUARED_DIFFERENCE = auto()
    EQUAL = auto()
    LESS_EQUAL = auto()
    FLOORMOD = auto()
    UNASSIGNED = auto()
    MOD = auto()
    ATAN2 = auto()
    LOGICAL_OR = auto()
    NOT_EQUAL = auto()
    BITWISE_AND = auto()
    BITWISE_OR = auto()
    BITWISE_XOR = auto()
    LOGICAL_XOR = auto()
    LEFT_SHIFT = auto()
    RIGHT_SHIFT = auto()
    MUL_SILU = auto()


class BinaryOp(Table):
    operation: Binary = Binary.ADD
    dtype: int = 1
    activation: int = 0


class Unary(WideChoice):
    ABS = auto()
    NEG = auto()
    FLOOR = auto()
    CEIL = auto()
    SQUARE = auto()
    SQRT = auto()
    RSQRT = auto()
    EXP = auto()
    LOG = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    RECIPROCAL = auto()
    LOG1P = auto()
    BNLL = auto()
    ACOSH = auto()
    SINH = auto()
    ASINH = auto()
    ATANH = auto()
    SIGN = auto()
    ROUND = auto()
    COSH = auto()
    ERF = auto()
    ERFC = auto()
    ERFINV = auto()
    EXPM1 = auto()
    SIGMOID = auto()
    TANH = auto()
    HARDSWISH = auto()
    GELU = auto()
    GELU_STANDARD = auto()
    SILU = auto()


class UnaryOp(Table):
    operation: Unary = Unary.ABS
    dtype: int = 0
    table_int8: Int8Array = None


class Fold(Choice):
    PROD = auto()
    SUM = auto()
    MAXIMUM = auto()
    SUB = auto()


class Eltwise(Table):
    operation: Fold = Fold.PROD
    coefficients: Floats = None


class Relu(Table):
    slope: float = 0.0


class Relu6(Table):
    min: float = 0.0
    max: float = 6.0


class PRelu(Table):
    slope_count: int = 0
    slope: FloatArray = None


class ELU(Table):
    alpha: float = 0.0


class Selu(Table):
    scale: float = 0.0
    alpha: float = 0.0


class Cast(Table):
    source: int = 0
    target: DataType = DataType.INVALID


class Reduce(Choice):
    SUM = auto()
    ASUM = auto()
    SUMSQ = auto()
    MEAN = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    PROD = auto()
    ANY = auto()
    ALL = auto()


class Reduction(Table):
    operation: Reduce = Reduce.SUM
    axes: PerAxis = None
    coefficient: float = 0.0
    keep_dims: bool = False
    dtype: int = 1


class Moments(Table):
    axes: PerAxis = None
    keep_dims: bool = True
    dtype: int = 1


class ArgMax(Table):
    output_values: int = 0
    top_k: int = 0
    axis: int = 0
    softmax_threshold: int = 0


class TopK(Table):
    dtype: int = 1
    sorted: bool = False
    largest: bool = True


class CumSum(Table):
    exclusive: bool = False
    reverse: bool = False


class Random(Table):
    seed: int = 0
    seed2: int = 0
    dtype: DataType = DataType.FLOAT
    low: float = 0.0
    high: float = 1.0


class Stft(Table):
    n_fft: int = 0
    hop_length: int = 0
    magnitude: bool = True
