"""The register tile of a matrix multiplication, which the matmul and Winograd kernels share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.kernels.codegen.builder import (
    FLOAT32,
    Index,
    Pointer,
    Value,
    Variable,
    constant,
    forbid_reordering,
    loop,
    multiply_add,
    to_llvm_type,
)
from mnnjax.lowering.kernels.codegen.dot_product import DotProduct
from mnnjax.lowering.kernels.expressions import fit_width, is_expression
from mnnjax.lowering.kernels.library.tiling import Panel
from mnnjax.lowering.kernels.target import Target

CACHE_LINE_FLOATS = 16
_MAX_ROW_COUNT = 8  # each row's address takes a general-purpose register
_MAX_VECTOR_COUNT = 4
_FMA_PIPELINE_SLOTS = 8  # with fewer independent sums, the latency of a multiply-add limits the rate
_SEPARATE_ADDITION_SLOWDOWN = 1.4  # of a multiplication and an addition, against one fused instruction
_MANY_ROWS = 840  # a multiple of every row count
_MAX_UNROLL = 7
_UNROLLS = (4, 3, 5, 2, 7, 1)  # of longer runs, best first


@dataclass(frozen=True)
class Tile:
    """`row_count` rows times one panel of columns. Each loop iteration adds `unroll` contiguous terms."""

    row_count: int
    panel: Panel
    unroll: int
    lanes: int  # of the target; more than the panel's if there are few columns
    dot_product: DotProduct | None = None  # with one, each term is a word of several numbers

    def __str__(self) -> str:
        return f"{self.row_count}x{self.panel.width} tiles" + (
            f" of {self.dot_product.name}" if self.dot_product else ""
        )

    @property
    def packed_width(self) -> int:
        """The floats per row of a packed panel."""
        return self.panel.vector_count * self.lanes

    def count_cycles(self, row_count: int, column_count: int) -> float:
        """Estimate the cycles per term of a product with this many rows and columns."""
        tile_count = ceil_div(row_count, self.row_count) * ceil_div(column_count, self.panel.width)
        slowdown = _SEPARATE_ADDITION_SLOWDOWN if self.dot_product and not self.dot_product.intrinsic else 1
        return tile_count * slowdown * _count_tile_cycles(self.row_count, self.panel.vector_count)

    def multiply(
        self,
        rows: Sequence[Pointer],
        weights: Pointer,
        step_count: Index,
        get_offset: Callable[[Value], Value],
        prefetched: Pointer | None = None,
    ) -> list[list[Value]]:
        """Return each row's vectors of `sum(row[k] * weights[k])`.

        Step number `step` reads `unroll` elements of each row at `get_offset(step)`, and prefetches one more
        row of packed weights at any `prefetched`.
        """
        zero = constant(
            0, to_llvm_type(self.dot_product.sum_dtype) if self.dot_product else FLOAT32, self.lanes
        )
        accumulate = self.dot_product.multiply_add if self.dot_product else multiply_add
        # With few sums, consecutive terms go to separate ones, so that a multiply-add's latency is hidden.
        chain_count = min(max(_FMA_PIPELINE_SLOTS // (len(rows) * self.panel.vector_count), 1), self.unroll)
        sums = [[[Variable(zero) for _ in range(chain_count)] for _ in self.panel.offsets] for _ in rows]
        for step in loop(0, step_count, carry=[each for row in sums for chains in row for each in chains]):
            offset = get_offset(step)
            inputs = [row + offset for row in rows]
            step_weights = weights + step * (self.unroll * self.packed_width)
            if prefetched:
                for line in range(0, self.packed_width, CACHE_LINE_FLOATS):
                    (prefetched + step * self.packed_width + line).prefetch()
            for k in range(self.unroll):
                starts = range(k * self.packed_width, (k + 1) * self.packed_width, self.lanes)
                columns = [(step_weights + start).load(self.lanes) for start in starts]
                for row, row_sums in zip(inputs, sums, strict=True):
                    x = row[k].broadcast(self.lanes)
                    for chains, column in zip(row_sums, columns, strict=True):
                        total = chains[k % chain_count]
                        total.value = accumulate(x, column, total.value)
                forbid_reordering()
        return [[reduce(add, (each.value for each in chains)) for chains in row] for row in sums]


def _count_tile_cycles(row_count: int, vector_count: int) -> float:
    """Two multiply-adds and two loads issue per cycle."""
    load_count = row_count + vector_count
    return max(row_count * vector_count, load_count, _FMA_PIPELINE_SLOTS) / 2 + load_count / 32


def get_max_row_count(vector_count: int, register_count: int) -> int:
    return min((register_count - vector_count - 1) // vector_count, _MAX_ROW_COUNT)


def choose_tile(
    row_count: int, column_count: int, run_length: int, target: Target, dot_product: DotProduct | None = None
) -> Tile:
    """Choose the fastest tile for rows that are read in contiguous runs of `run_length` elements.

    The panel depends only on `column_count`, so that every input size uses the same packed weights.
    """
    row_count = _MANY_ROWS if is_expression(row_count) else row_count
    run_length = 1 if is_expression(run_length) else run_length
    column_count = fit_width(column_count, 2 * target.lanes) if is_expression(column_count) else column_count
    unroll = run_length if run_length <= _MAX_UNROLL else next(n for n in _UNROLLS if run_length % n == 0)

    def create_tile(tile_row_count: int, vector_count: int) -> Tile:
        return Tile(
            tile_row_count,
            Panel.fit(column_count, vector_count, target.lanes),
            unroll,
            target.lanes,
            dot_product,
        )

    # Portable code holds each product in a register before it is added.
    register_count = target.register_count - bool(dot_product and not dot_product.intrinsic)
    full_tiles = [
        create_tile(get_max_row_count(n, register_count), n) for n in range(1, _MAX_VECTOR_COUNT + 1)
    ]
    best = min(full_tiles, key=lambda tile: tile.count_cycles(_MANY_ROWS, column_count))
    vector_count = best.panel.vector_count
    max_row_count = min(get_max_row_count(vector_count, register_count), row_count)
    tiles = [create_tile(count, vector_count) for count in range(max_row_count, 0, -1)]
    fewest_cycles = min(tile.count_cycles(row_count, column_count) for tile in tiles)
    # The largest tile that is nearly the fastest, so that layers share code.
    return next(tile for tile in tiles if tile.count_cycles(row_count, column_count) <= 1.02 * fewest_cycles)
