"""A model that runs on one of the host program's JAX devices, such as a GPU."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mnnjax.frontend.errors import InputError
from mnnjax.frontend.graph import Graph
from mnnjax.frontend.graph.params import Params
from mnnjax.runtime import extensions
from mnnjax.runtime.compiler.dispatch import MAX_PROGRAMS
from mnnjax.runtime.compiler.isolation import isolate_jax_context, translate_xla_errors
from mnnjax.runtime.interface.feeds import as_names, check_names
from mnnjax.runtime.model import Model


def resolve_device(device: str | jax.Device) -> jax.Device:
    """Return `device`, or the first local device of the platform that it names."""
    if isinstance(device, jax.Device):
        return device
    if not isinstance(device, str) or not device:
        raise InputError(f'expected a platform name such as "gpu" or a jax.Device for device, got {device!r}')
    try:
        return jax.local_devices(backend=device)[0]
    except RuntimeError as error:
        raise InputError(f"JAX has no device for device={device!r}: {error}") from None


class DeviceModel(Model):
    """Runs the function from `to_jax` on `device`, where its weights stay between calls."""

    def __init__(self, model: Model, device: jax.Device) -> None:
        super().__init__(model._graph, model.options, model._cache)
        self.exported_shapes = model.exported_shapes
        self.device = device
        self._get_function = functools.lru_cache(MAX_PROGRAMS)(self._create_function)
        self._weights: dict[str, dict[str, jax.Array]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"a model on {self.device} can't be pickled; call load in the receiving process")

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        """Like `Model.run`. Inputs that are JAX arrays are not copied to the host."""
        if not isinstance(feeds, Mapping):
            raise InputError(f"expected a dict of arrays for feeds, got a {type(feeds).__name__}")
        names = self._graph.outputs if outputs is None else as_names(outputs)
        required = self._graph.find_required_inputs(names)
        check_names(feeds, self.inputs, required)
        arrays = {name: feeds[name] for name in required}
        if any(isinstance(array, jax.core.Tracer) for array in arrays.values()):
            raise InputError("expected concrete inputs; inside jit, vmap or grad use model.to_jax()")
        with isolate_jax_context(), jax.default_device(self.device), translate_xla_errors():
            function, params = self._get_function(names, extensions.version)
            arrays |= {
                n: jax.device_put(x, self.device) for n, x in arrays.items() if isinstance(x, jax.Array)
            }
            return {name: np.array(array) for name, array in function(params, arrays).items()}

    def _create_function(self, names: Sequence[str], _version: int) -> tuple[Callable[..., Any], Params]:
        """Return the function for the outputs `names`, and weights that all such functions share."""
        function, params = self.to_jax(names)
        return function, {
            key: self._weights.setdefault(key, jax.device_put(weights, self.device))
            for key, weights in params.items()
        }

    def _derive(self, graph: Graph) -> Model:
        return DeviceModel(super()._derive(graph), self.device)
