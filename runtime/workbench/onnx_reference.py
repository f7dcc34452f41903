"""Evaluates an ONNX file with the `onnx` package's NumPy reference implementation."""

import os
from collections.abc import Mapping
from importlib.util import find_spec

import numpy as np

from mnnjax.frontend.errors import FormatError, InputError, UnsupportedError


class OnnxReference:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not find_spec("onnx"):
            raise UnsupportedError("reading ONNX needs the onnx package: pip install 'mnnjax[convert]'")
        import onnx

        try:
            self.model = onnx.load(path, format="protobuf")
        except Exception as error:  # protobuf, onnx and the file system each have their own types
            raise FormatError(f"can't read {os.fspath(path)!r} as an ONNX model: {error}") from None
        constants = {tensor.name for tensor in self.model.graph.initializer}
        self.inputs = {x.name: x.type.tensor_type for x in self.model.graph.input if x.name not in constants}
        self.producers = {name: node for node in self.model.graph.node for name in node.output if name}

    def evaluate(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return every numeric tensor that a node computes, by name."""
        from onnx.helper import tensor_dtype_to_np_dtype
        from onnx.reference import ReferenceEvaluator

        if missing := sorted(self.inputs.keys() - feeds.keys()):
            raise InputError(f"the ONNX model's inputs {missing} are missing; got {list(feeds)}")
        try:
            typed = {
                n: feeds[n].astype(tensor_dtype_to_np_dtype(t.elem_type)) for n, t in self.inputs.items()
            }
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(self.model).run(None, typed, intermediate=True)
        except Exception as error:
            raise UnsupportedError(f"ONNX's reference implementation failed on the inputs: {error}") from None
        assert isinstance(results, dict)
        arrays = {n: np.asarray(x) for n, x in results.items() if isinstance(x, np.ndarray | np.generic)}
        return {name: x for name, x in arrays.items() if name in self.producers and x.dtype.kind in "biuf"}
