"""The engines under test. Each function imports one and returns `open(path) -> run(feeds) -> dict`."""

import os
from functools import partial


def mnnjax_engine(**options):
    os.environ["MNNJAX_CACHE"] = "off"
    import mnnjax

    return lambda path: mnnjax.load(path, **options).run


def mnn_engine(threads):
    import MNN  # noqa: F401
    from mnn_engine import MnnEngine

    return lambda path: MnnEngine(path, threads).run


def onnxruntime_engine():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    def open_model(path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        session = onnxruntime.InferenceSession(path.with_suffix(".onnx"), options)
        names = [output.name for output in session.get_outputs()]
        return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))

    return open_model


def openvino_engine():
    import openvino  # install it with --no-deps: its telemetry package reports each import

    def open_model(path):
        settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        model = openvino.Core().compile_model(path.with_suffix(".onnx"), "CPU", settings)
        return lambda feeds: {port.any_name: value for port, value in model(feeds).items()}

    return open_model


def multiply_add_engine():
    from roofline import open_multiply_add_loop

    return open_multiply_add_loop


ENGINES = {
    "mnnjax": mnnjax_engine,
    "bfloat16": partial(mnnjax_engine, precision="bfloat16"),
    "xla": partial(mnnjax_engine, kernels="xla"),
    "mnn1": partial(mnn_engine, 1),
    "mnn2": partial(mnn_engine, 2),
    "onnxruntime": onnxruntime_engine,
    "openvino": openvino_engine,
    "multiply-add": multiply_add_engine,
}
