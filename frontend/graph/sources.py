"""Records in a graph's metadata which framework each node came from, since that affects some attributes."""

from collections.abc import Mapping

from mnnjax.frontend.schema import Source

NODE_SOURCE_PREFIX = "source:"  # followed by the name of a node whose source differs from its graph's
_NO_FRAMEWORK = "MNN"


def get_source(metadata: Mapping[str, str], node_name: str | None = None) -> Source | None:
    """Return the framework of a node, or of the graph. None stands for `GraphBuilder`."""
    if node_name is not None and NODE_SOURCE_PREFIX + node_name in metadata:
        return Source.__members__.get(metadata[NODE_SOURCE_PREFIX + node_name])
    source = Source(metadata.get("source", Source.ONNX))
    return None if source == Source.ONNX and metadata.get("biz_code", "mnnjax") == "mnnjax" else source


def record_sources(metadata: Mapping[str, str], sources: Mapping[str, Source | None]) -> dict[str, str]:
    """Return `metadata` with the `sources` of nodes, by node name, in place of any recorded earlier."""
    kept = {key: value for key, value in metadata.items() if not key.startswith(NODE_SOURCE_PREFIX)}
    return kept | {
        NODE_SOURCE_PREFIX + name: str(source or _NO_FRAMEWORK)
        for name, source in sources.items()
        if source != get_source(metadata)
    }
