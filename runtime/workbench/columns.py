"""Columns that several reports share."""

from collections import defaultdict
from collections.abc import Sequence

from mnnjax.runtime.workbench import formats
from mnnjax.runtime.workbench.content import Column, Row

INDEX = Column("index", "#")
OP = Column("op", "Op")
TYPE = Column("type", "Type")
TENSOR = Column("tensor", "Tensor")
COUNT = Column("count", "Ops", formats.integer)
FLOPS = Column("flops", "FLOPs", lambda flops: formats.count(flops) if flops else "")


def sum_by_group(rows: Sequence[Row], group: str, *keys: str) -> list[dict]:
    """One row per value of `group`, with a count and the sums of `keys`, largest first."""
    groups = defaultdict(list)
    for row in rows:
        groups[row[group]].append(row)
    summed = [
        {group: name, "count": len(members)} | {key: sum(row[key] or 0 for row in members) for key in keys}
        for name, members in groups.items()
    ]
    return sorted(summed, key=lambda row: (-row[keys[0]], -row["count"]))
