"""Validates the caller's arrays, names and shapes against a model's inputs."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mnnjax.frontend.errors import InputError, format_suggestion
from mnnjax.frontend.graph import TensorSpec, format_tensor_type
from mnnjax.frontend.limits import Limits

type Names = Iterable[str] | str


def call_by_position(
    run: Callable[[dict[str, Any]], dict[str, np.ndarray]], names: Collection[str], arrays: Sequence[Any]
) -> Any:
    """Call `run` on `arrays` as the inputs `names`. Return one array, or a tuple for several outputs."""
    if arrays and isinstance(arrays[0], dict):
        raise InputError("calling the model takes arrays by position; give a dict to model.run")
    if len(arrays) != len(names):
        raise InputError(f"expected the {len(names)} inputs {list(names)}, got {len(arrays)}")
    outputs = tuple(run(dict(zip(names, arrays, strict=True))).values())
    return outputs[0] if len(outputs) == 1 else outputs


def convert_feeds(
    feeds: Mapping[str, Any], inputs: Mapping[str, TensorSpec], required: Collection[str]
) -> dict[str, np.ndarray]:
    """Return the `required` feeds as NumPy arrays of the dtypes in `inputs`."""
    if type(feeds) is not dict and not isinstance(feeds, Mapping):  # the first test is the faster
        raise InputError(f"expected a dict of arrays named {list(inputs)}, got a {type(feeds).__name__}")
    if feeds.keys() != inputs.keys():
        check_names(feeds, inputs, required)
    return {name: as_array(name, feeds[name], inputs[name]) for name in required}


def as_names(names: Names) -> tuple[str, ...]:
    """Return one name or several as a tuple."""
    if not isinstance(names, Iterable):
        raise InputError(f"expected a name or a list of names, got {names!r}")
    return (names,) if isinstance(names, str) else tuple(names)


def as_dict(value: Any, inputs: Collection[str], parameter: str) -> Mapping[str, Any]:
    """Validate `value`, the optional argument for `parameter`, whose keys are some of the `inputs`."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InputError(f"expected {parameter} as a dict with keys among {list(inputs)}, got {value!r}")
    check_names(value, inputs, ())
    return value


def check_names(given: Collection[str], inputs: Collection[str], required: Collection[str]) -> None:
    """Raise InputError if a `given` name is not in `inputs`, or a `required` name is not given."""
    for name in given:
        if name not in inputs:
            hint = format_suggestion(name, inputs)
            raise InputError(f"the model has no input {name!r}; its inputs are {list(inputs)}{hint}")
    if missing := [name for name in required if name not in given]:
        raise InputError(f"the inputs {missing} are missing; got {list(given)}")


def as_array(name: str, value: Any, spec: TensorSpec) -> np.ndarray:
    """Return `value` in the dtype of `spec`. Raises InputError where that would truncate or overflow it."""
    if type(value) is np.ndarray and value.dtype == spec.dtype:
        return value
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        traced = "Tracer" in type(error).__name__
        cause = "inside jit, vmap or grad use model.to_jax()" if traced else error
        raise InputError(f"the input {name!r} is not an array of values: {cause}") from None
    expected = f"the input {name!r} takes {format_tensor_type(spec.shape, spec.dtype)}"
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise InputError(f"{expected}, but got values of type {array.dtype}")
    if spec.dtype.kind != "f" and array.size:
        if array.dtype.kind not in "biu":
            raise InputError(f"{expected}, but got {array.dtype}; pass integers")
        bounds, low, high = np.iinfo(spec.dtype), int(array.min()), int(array.max())
        if low < bounds.min or high > bounds.max:
            raise InputError(f"{expected}, but the value {low if low < bounds.min else high} doesn't fit")
    try:
        with np.errstate(over="raise"):
            return array.astype(spec.dtype, copy=False)
    except FloatingPointError:
        raise InputError(f"{expected}, but some values are too large for it") from None


def check_shapes(
    shapes: Mapping[str, tuple[int, ...]], inputs: Mapping[str, TensorSpec], limits: Limits | None = None
) -> None:
    """Raise InputError for a wrong rank or channel axis. Other sizes are left to the ops to check."""
    for name, shape in shapes.items():
        if limits:
            limits.check_tensor(shape, inputs[name].dtype.itemsize, f"the input {name!r}")
        declared = inputs[name].shape
        if not declared:
            continue
        problem = f"the input {name!r} takes {inputs[name]}, but got the shape {list(shape)}"
        if len(shape) != len(declared):
            raise InputError(problem + ("; add the batch axis" if len(shape) == len(declared) - 1 else ""))
        if len(shape) == 4 and (order := _find_channel_transpose(shape, declared)):
            raise InputError(f"{problem}; move the channels with .transpose{order}")


def _find_channel_transpose(
    shape: tuple[int, ...], declared: tuple[int | None, ...]
) -> tuple[int, ...] | None:
    """Return the permutation that fixes an image whose channel axis is at the wrong end, if any."""
    for channels, other_end, order in ((1, 3, (0, 3, 1, 2)), (3, 1, (0, 2, 3, 1))):
        if shape[channels] != declared[channels] == shape[other_end]:
            fits_moved = all(declared[axis] in (None, shape[order[axis]]) for axis in (1, 2, 3))
            if fits_moved or (shape[other_end] in (1, 3, 4) and shape[other_end] != declared[other_end]):
                return order
    return None
