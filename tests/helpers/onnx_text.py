"""Small ONNX models written as text, and ONNX's own results for them."""

import onnx.parser
from onnx.reference import ReferenceEvaluator


def parsed(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> net {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in constants.items())
    return model


def onnx_outputs(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)
