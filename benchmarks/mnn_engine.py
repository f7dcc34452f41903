"""The real MNN engine on dense arrays, for tests and benchmarks.

Only `MNN` itself and its `_tools` extension are safe to import: `MNN.tools` sends usage data.
"""

import numpy as np

WINOGRAD_HINT = 3


class MnnEngine:
    def __init__(self, path, threads=1, winograd=True, outputs=()):
        import MNN

        self.expr = MNN.expr
        settings = {"backend": 0, "precision": "high", "memory": "normal", "numThread": threads}
        self.manager = MNN.nn.create_runtime_manager((settings,))
        if not winograd:
            self.manager.set_hint(WINOGRAD_HINT, 0)
        self.module = MNN.nn.load_module_from_file(str(path), [], list(outputs), runtime_manager=self.manager)
        info = self.module.get_info()
        self.output_names = list(outputs) or info["outputNames"]
        self.input_types = {
            name: (spec.data_format, spec.dtype)
            for name, spec in zip(info["inputNames"], info["inputs"], strict=True)
        }

    def run(self, feeds):
        inputs = [self._to_mnn(feeds[name], *types) for name, types in self.input_types.items()]
        results = self.module.forward(inputs)
        if len(results) != len(self.output_names):
            raise RuntimeError("MNN could not run the model")
        return dict(zip(self.output_names, map(self._to_numpy, results), strict=True))

    def _to_mnn(self, array, layout, dtype):
        expr = self.expr
        array = np.asarray(
            array, {expr.float: np.float32, expr.uint8: np.uint8}.get(dtype, np.int32), order="C"
        )
        if layout != expr.NC4HW4:
            return expr.const(array, list(array.shape), layout, dtype)
        return expr.convert(expr.const(array, list(array.shape), expr.NCHW, dtype), layout)

    def _to_numpy(self, variable):
        if variable.data_format == self.expr.NC4HW4:
            variable = self.expr.convert(variable, self.expr.NCHW)
        shape = variable.shape
        return np.zeros(shape) if 0 in shape else np.array(variable.read()).reshape(shape)


def convert_onnx(source, target, *flags):
    import _tools

    _tools.mnnconvert(
        ["mnnconvert", "-f", "ONNX", "--modelFile", str(source), "--MNNModel", str(target), *flags]
    )
