"""Compile and run MNN models with JAX and XLA."""

from mnnjax.frontend import schema
from mnnjax.frontend.errors import Error, FormatError, GraphError, InputError, LimitError, UnsupportedError
from mnnjax.frontend.format.packing import pack, unpack
from mnnjax.frontend.graph import Graph, Node, TensorSpec
from mnnjax.frontend.limits import Limits
from mnnjax.frontend.passes import RULES
from mnnjax.lowering.fully_connected import Quantization, fully_connected
from mnnjax.runtime import demo
from mnnjax.runtime.cache.directory import cache_folder, clear_cache
from mnnjax.runtime.converter import convert
from mnnjax.runtime.editing import GraphBuilder
from mnnjax.runtime.export.info import inspect_export
from mnnjax.runtime.extensions import op, rule, unregister
from mnnjax.runtime.images import prepare_image
from mnnjax.runtime.llm.loading import load_llm
from mnnjax.runtime.llm.model import LanguageModel
from mnnjax.runtime.loading import load
from mnnjax.runtime.model import Model

__all__ = [
    "RULES",
    "Error",
    "FormatError",
    "Graph",
    "GraphBuilder",
    "GraphError",
    "InputError",
    "LanguageModel",
    "LimitError",
    "Limits",
    "Model",
    "Node",
    "Quantization",
    "TensorSpec",
    "UnsupportedError",
    "cache_folder",
    "clear_cache",
    "convert",
    "demo",
    "fully_connected",
    "inspect_export",
    "load",
    "load_llm",
    "op",
    "pack",
    "prepare_image",
    "rule",
    "schema",
    "unpack",
    "unregister",
]
