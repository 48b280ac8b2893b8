"""The index arithmetic that the parts of the warpgroup kernel share."""

from collections.abc import Sequence

from tensorops.engines.kernels.source import Digit, Indexing, counter_size
from tensorops.engines.kernels.warpgroup.tiling import WarpgroupLayout
from tensorops.problem.problem import Access


class TileWriter:
    """Writes source for a layout that runs on so many thread `blocks`."""

    def __init__(self, layout: WarpgroupLayout, blocks: int) -> None:
        self.layout, self.problem, self.tiling, self.blocks = layout, layout.problem, layout.tiling, blocks
        results = self.problem.nbytes(self.problem.output) * self.tiling.splits
        self.indexing = Indexing(
            self.problem, max(layout.work + blocks, layout.all_steps, results, layout.packed_bytes)
        )

    def _offset(self, counter: str, digits: Sequence[Digit], access: Access) -> str:
        return f"({self.indexing.offset(counter, digits, access.strides)})"

    def _edges(self, counter: str, digits: Sequence[Digit]) -> list[str]:
        left_over = self.indexing.left_over(self.problem.extents, counter, digits)
        return [f"const int {name} = {value};" for name, value in left_over.items()]

    def _is_ragged(self, mode: int) -> bool:
        return self.problem.extents[mode] % self.tiling.block[mode] > 0

    def _coordinates(self, position: str, digits: Sequence[Digit], nudge: str = "0") -> str:
        """Declare the coordinates of a position within a tile. The `nudge` is added to the fastest."""
        values = [self.indexing.coordinate(position, digits, digit.mode) for digit in digits]
        return " ".join(
            f"const int at{digit.mode} = {value}{f' + {nudge}' * (digit is digits[-1])};"
            for digit, value in zip(digits, values, strict=True)
        )

    def _inside(self, position: str, digits: Sequence[Digit], padded_size: int, has_edges: bool = True) -> str:
        """The condition that a position, whose coordinates are declared, is neither padding nor beyond an edge."""
        conditions = [f"{position} < {counter_size(digits)}"] * (counter_size(digits) < padded_size)
        conditions += [
            f"at{digit.mode} < left{digit.mode}" for digit in digits if has_edges and self._is_ragged(digit.mode)
        ]
        return " && ".join(conditions) or "true"

    @staticmethod
    def _place(digits: Sequence[Digit], strides: Sequence[int]) -> str:
        return " + ".join(f"at{digit.mode} * Offset({strides[digit.mode]})" for digit in digits) or "0"
