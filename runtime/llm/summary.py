"""The report of `LanguageModel.summary`."""

import math
from collections import Counter
from typing import TYPE_CHECKING

from mnnjax.runtime.llm.sampling import SamplingOptions
from mnnjax.runtime.workbench import formats
from mnnjax.runtime.workbench.content import Figure
from mnnjax.runtime.workbench.report import Report

if TYPE_CHECKING:
    from mnnjax.runtime.llm.decoder import Decoder


def create_summary(decoder: Decoder, defaults: SamplingOptions) -> Report:
    nodes, layout = decoder.graph.all_nodes(), decoder.layout
    op_counts, parameter_counts = Counter(node.op for node in nodes), Counter[str]()
    for weight in (node.weights["weight"] for node in nodes if "weight" in node.weights):
        parameter_counts[weight.encoding] += weight.size
    layer_counts = {op: op_counts[op] for op in ("Attention", "LinearAttention", "MoE") if op_counts[op]}
    sampling = {name: getattr(defaults, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    cache_bytes = sum(8 * math.prod(sizes) for sizes in layout.caches.values())
    figures = [
        Figure("parameter_count", "Parameters in linear layers", parameter_counts.total(), formats.count),
        Figure("encodings", "Encodings", [name for name, _ in parameter_counts.most_common()], ", ".join),
        Figure("layers", "Layers", layer_counts, _format_pairs),
        Figure("hidden_size", "Hidden size", decoder.settings.hidden_size),
        Figure("vocabulary_size", "Vocabulary", layout.vocabulary_size),
        Figure("context_length", "Context length", decoder.context_length),
        Figure("cache_bytes_per_token", "Cache per token", cache_bytes, formats.size),
        Figure("sampling", "Sampling", sampling, _format_pairs),
    ]
    return Report("Language model", figures)


def _format_pairs(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())
