"""The hook through which the runtime keeps object code between processes, for all models."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar

# Returns the object code for a module's description and the function that compiles it, on any thread.
type ObjectStore = Callable[[Hashable, Callable[[], bytes]], bytes]

object_store: ContextVar[ObjectStore] = ContextVar("object_store", default=lambda _, compile: compile())
