"""Seeing, probing, comparing and profiling a model. Each tool is imported when it is first used."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from mnnjax.runtime.base_model import BaseModel
from mnnjax.runtime.interface.feeds import Names
from mnnjax.runtime.interface.options import override_options
from mnnjax.runtime.workbench import Shapes

if TYPE_CHECKING:
    import numpy as np

    from mnnjax.frontend.graph import TensorSpec
    from mnnjax.runtime.workbench.compare import Comparison
    from mnnjax.runtime.workbench.drawing import Drawing
    from mnnjax.runtime.workbench.explain import Explanation
    from mnnjax.runtime.workbench.probe import Probe
    from mnnjax.runtime.workbench.report import Report


class Workbench(BaseModel):
    """The methods of `Model` that inspect it.

    `feeds` is a dict of arrays, one array for a model with one input, or None for `sample_feeds()`. `shapes`
    are input shapes by name. Each method raises InputError for an unknown name, and otherwise as `run` does.
    """

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def summary(self, shapes: Shapes | None = None) -> Report:
        """Report the inputs, outputs, weights, FLOPs and ops for `shapes`, or else for guessed sizes."""
        from mnnjax.runtime.workbench.summary import summary

        return summary(self, shapes)

    def draw(
        self, shapes: Shapes | None = None, *, merged: bool = False, constants: bool | None = None
    ) -> Drawing:
        """Draw the file's graph, or the `merged` one that runs, with the tensor types for `shapes`.

        `constants` says whether to draw ops that are computed at compile time; by default, in small graphs.
        """
        from mnnjax.runtime.workbench.drawing import draw
        from mnnjax.runtime.workbench.partial_inference import infer_partially

        if merged:
            return self.explain(shapes).draw(constants=constants)
        return draw("Graph", self.graph, infer_partially(self, shapes), constants)

    def explain(self, shapes: Shapes | None = None) -> Explanation:
        """Report the merges, near misses, kernels and programs that the compiler produces for `shapes`."""
        from mnnjax.runtime.workbench.explain import Explanation

        return Explanation(self, shapes)

    def probe(self, feeds: Any = None, names: Names | None = None) -> Probe:
        """Run on `feeds`, and return every tensor, or those of `names`, with statistics and the first NaN."""
        from mnnjax.runtime.workbench.probe import probe

        return probe(self, feeds, names)

    def cut(self, inputs: Names | Mapping[str, TensorSpec] = (), outputs: Names | None = None) -> Self:
        """Return the model from the tensors or ops `inputs` to `outputs`, with any other input it needs."""
        from mnnjax.runtime.workbench.cut import cut

        return cut(self, inputs, outputs)

    def compare(
        self,
        reference: BaseModel | Mapping[str, Any] | str | os.PathLike[str],
        feeds: Any = None,
        *,
        tolerance: float = 1e-3,
    ) -> Comparison:
        """Report each tensor's error against `reference`: a model, a dict, an .npz or an ONNX file.

        Against a model or an ONNX file, `feeds` may be an iterable of feeds, over which errors accumulate.
        The result's `first` is the first tensor whose relative error exceeds `tolerance`.
        """
        from mnnjax.runtime.workbench.compare import compare

        return compare(self, reference, feeds, tolerance)

    def profile(self, feeds: Any = None, *, seconds: float = 1.0) -> Report:
        """Report the time of each op in the compiled program, run on `feeds` for about `seconds`."""
        from mnnjax.runtime.workbench.profile import profile

        return profile(self, feeds, seconds)

    def bench(self, feeds: Any = None, *, seconds: float = 1.0) -> Report:
        """Report the compile time, and latency percentiles over about `seconds` of calls on `feeds`."""
        from mnnjax.runtime.workbench.bench import bench

        return bench(self, feeds, seconds)

    def variant(self, **options: Any) -> Self:
        """Return a model of the same graph, with the given `options` of `load` replaced."""
        return type(self)(self.graph, override_options(self.options, options))

    def sample_feeds(self, shapes: Shapes | None = None) -> dict[str, np.ndarray]:
        """Return feeds of `shapes`: seeded noise in [0, 1) for float inputs, and ones for ids and masks."""
        from mnnjax.runtime.workbench.partial_inference import sample_feeds

        return sample_feeds(self, shapes)
