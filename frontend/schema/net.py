"""The file's root, its ops and control flow."""

from enum import auto

from mnnjax.frontend.schema.fields import AnyTable, Choice, Int8, Int8Array, Ints, PerAxis, Table, UInt8
from mnnjax.frontend.schema.tensors import DataType, Layout, Source, Strings, TensorDescribe, View


class Op(Table):
    inputs: Ints = None
    params_type: UInt8 = 0
    params: AnyTable = None
    name: str = ""
    outputs: Ints = None
    type: int = 0
    layout: Layout = Layout.NHWC
    external_path: str = ""


class While(Table):
    cond_graph: str = ""
    body_graph: str = ""
    aliases_inputs: tuple[Strings, ...] = ()
    aliases_outputs: tuple[str, ...] = ()
    aliases_updates: tuple[Strings, ...] = ()


class If(Table):
    then_graph: str = ""
    else_graph: str = ""
    aliases_inputs: tuple[Strings, ...] = ()
    aliases_outputs: tuple[Strings, ...] = ()


class RegionCommand(Table):
    op: Op | None = None
    steps: Ints = None
    size: Ints = None
    indexes: Ints = None
    views: tuple[View, ...] = ()
    fuse: int = -1
    iter_indexes: Ints = None


class Loop(Table):
    tensor_count: int = 0
    output_indexes: Ints = None
    input_indexes: Ints = None
    extra_tensors: tuple[TensorDescribe, ...] = ()
    parallel: bool = True
    loop_count: int = 0
    commands: tuple[RegionCommand, ...] = ()
    init_commands: tuple[RegionCommand, ...] = ()


class TensorList(Table):
    """TensorArray in MNN."""

    dynamic_size: bool = False
    identical_element_shapes: bool = False
    element_shape: PerAxis = None
    dtype: DataType = DataType.FLOAT
    axis: int = 0
    keep_dims: bool = True
    new_axis: bool = False


class SubGraph(Table):
    name: str = ""
    inputs: Ints = None
    outputs: Ints = None
    tensor_names: tuple[str, ...] = ()
    ops: tuple[Op, ...] = ()
    described: tuple[TensorDescribe, ...] = ()


class ExtraInfo(Table):
    buffer: Int8Array = None
    name: str = ""
    version: str = ""


class Usage(Choice):
    INFERENCE = auto()
    TRAIN = auto()
    INFERENCE_STATIC = auto()


class Net(Table):
    biz_code: str = ""
    described: tuple[TensorDescribe, ...] = ()
    extra_info: ExtraInfo | None = None
    ops: tuple[Op, ...] = ()
    output_names: tuple[str, ...] = ()
    preferred_backend: Int8 = 0
    source: Source = Source.CAFFE
    tensor_names: tuple[str, ...] = ()
    tensor_count: int = 0
    usage: Usage = Usage.INFERENCE
    subgraphs: tuple[SubGraph, ...] = ()
    uuid: str = ""
