"""The lowerings, one module per family. A module is imported when a model first needs it."""

import importlib
import pkgutil
from collections.abc import Callable

_FAMILIES = [
    *("reshaping", "convolution", "joining", "sources", "slicing"),
    *("pooling", "gather", "normalization", "matmul"),
    *(module.name for module in pkgutil.iter_modules(__path__)),
]


def register_until(is_done: Callable[[], bool]) -> None:
    """Import the families, the commonest first, until `is_done()`."""
    for family in _FAMILIES:
        if is_done():
            return
        importlib.import_module(f"{__name__}.{family}")


def register_all() -> None:
    register_until(lambda: False)
