"""Where a kernel stores its results, and the epilogue that it applies to them in registers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mnnjax.lowering.kernels.codegen.builder import Index, Pointer, Value
from mnnjax.lowering.kernels.codegen.formula import Formula
from mnnjax.lowering.kernels.library.tiling import Panel


class Output(NamedTuple):
    """`destination = epilogue(result, *operands)`.

    The arrays have one shape. They are Views in a launch, and Refs in a kernel.
    """

    destination: Any
    operands: tuple[Any, ...] = ()
    epilogue: Formula = Formula()

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.destination, *self.operands

    def map(self, function: Callable[[Any], Any]) -> Output:
        return Output(function(self.destination), tuple(map(function, self.operands)), self.epilogue)

    def reshape(self, shape: Sequence[int]) -> Output:
        return self.map(lambda view: view.reshape(shape))

    def index(self, *indices: Index) -> Output:  # type: ignore[override]
        return self.map(lambda ref: ref.index(*indices))

    def shift(self, *indices: Index) -> Output:
        return self.map(lambda ref: ref.shift(*indices))

    def store(self, panel: Panel, results: Sequence[Value], *indices: Index) -> None:
        """Store one panel's vectors, starting at the element `indices`."""
        for pointer, value in self._evaluate(panel, results, *indices):
            pointer.store(value)

    def store_rows(self, panel: Panel, results: Sequence[Sequence[Value]], rows: Sequence[Index]) -> None:
        """Store the first panel of each of `rows`.

        A load waits for an earlier store whose address is equal modulo 4096, as that of a residual's next
        row often is. So a residual is loaded before any store.
        """
        stores = (
            each
            for row, vectors in zip(rows, results, strict=True)
            for each in self._evaluate(panel, vectors, row, 0)
        )
        has_residual = any(isinstance(operand.strides[0], Value) for operand in self.operands)
        for pointer, value in list(stores) if has_residual else stores:
            pointer.store(value)

    def _evaluate(
        self, panel: Panel, results: Sequence[Value], *indices: Index
    ) -> list[tuple[Pointer, Value]]:
        row = self.shift(*indices).index(*[0] * (len(indices) - 1))
        if row.destination.strides != (1,):
            raise ValueError(f"expected a destination of stride 1, got {row.destination.strides}")
        stores = []
        for offset, result in zip(panel.offsets, results, strict=True):
            narrowed = result if result.lanes == panel.lanes else result.shuffle(range(panel.lanes))
            operands = (each.load(panel.lanes, offset) for each in row.operands)
            stores.append((row.destination.at(offset), self.epilogue.emit([narrowed, *operands])))
        return stores
