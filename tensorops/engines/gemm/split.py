"""Single precision through cuBLASLt on tensor cores: each operand as a high and a low part of float16.

a * b = high(a) * high(b) + low(a) * high(b) + high(a) * low(b), to within 2^-22. Tensor cores truncate as they
accumulate, so the first product is taken over short ranges of the sum, which cuBLASLt then adds with rounding.
"""

import math
from collections.abc import Iterator

from tensorops.base.dtypes import FLOAT16
from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import ceil_div, round_up
from tensorops.engines.chain import Link, WorkspaceOffset
from tensorops.engines.decision import Request
from tensorops.engines.gemm.padded import GRAIN, PaddedProduct, PartProduct
from tensorops.engines.kernels import source
from tensorops.engines.kernels.source import EntryPoint, KernelSource
from tensorops.problem.pairing import Pairing
from tensorops.problem.problem import Problem
from tensorops.runtime.device import Chip

_LOW_UNIT, _RANGE_BYTES, _TILE, _THREADS = 2.0**-11, 12, 128, 256
"""As in the kernels for float16 parts."""
_SHORTEST_SUM, _LONGEST_SUM = 2048, 100_000
"""The accuracy of this method is tested for sums between these lengths. Longer sums need over 7 GB of copies."""
_SHORTEST_SIDE, _FIRST_ARCHITECTURE = 128, 80
_RESULTS_PER_MULTIPROCESSOR = 4 * 128 * 128


def can_split(problem: Problem, pairing: Pairing, chip: Chip) -> bool:
    return (
        _SHORTEST_SUM <= problem.volume(pairing.inner) <= _LONGEST_SUM
        and chip.architecture >= _FIRST_ARCHITECTURE
        and min(problem.volume(pairing.rows), problem.volume(pairing.columns)) >= _SHORTEST_SIDE
        # With fewer results cuBLAS splits its own sums, and becomes too accurate for this method to match.
        and problem.volume(problem.kept_modes) >= chip.multiprocessors * _RESULTS_PER_MULTIPROCESSOR
    )


class SplitProduct(PaddedProduct):
    """The parts have a scale for each line, which is a row or a column.

    One kernel makes the parts from the copies. Another applies the scales to the sum, and computes again each tile for
    which the parts lacked the range. The workspace goes on with a line of both parts for each line of the copies, and
    then with what is known of each line.
    """

    name = "split into float16"

    def __init__(self, problem: Problem, pairing: Pairing) -> None:
        super().__init__(problem, pairing)
        self._factor_dtype, self._factor_pitch = FLOAT16, 2 * self.pitch
        self._halves = round_up(self._buffer_bytes, FULL_ALIGNMENT)
        self._ranges = self._halves + sum(self._lines) * self._factor_pitch * FLOAT16.itemsize
        self._buffer_bytes = self._ranges + sum(self._lines) * _RANGE_BYTES

    def products(self) -> Iterator[PartProduct]:
        # A left line has its high parts first and a right line its low ones, so one product pairs each with the other.
        size = FLOAT16.itemsize
        left, right = self._halves, self._halves + self._lines[0] * self._factor_pitch * size
        yield PartProduct(left, right, self._factor_pitch, (_LOW_UNIT, 0))
        # The bias of a range grows with its length. SGEMM's error grows with the square root of the number of terms,
        # so ranges in proportion to that root keep the two errors in step.
        whole, length = range(self.pitch), round_up(int(4 * math.sqrt(self.terms)), GRAIN)
        for terms in (whole[start : start + length] for start in whole[::length]):
            yield PartProduct(left + terms.start * size, right + (self.pitch + terms.start) * size, len(terms), (1, 1))

    def _seconds(self, request: Request) -> float:
        moved = 2 * (self._total + self._total_bytes)
        return super()._seconds(request) + moved / request.chip.rates.bytes_per_second

    def _multiplying_links(self, request: Request) -> list[Link]:
        from tensorops.engines.kernels.loaded import load  # Only loading needs CuPy.

        places, start = tuple(range(len(self._problem.tensors))), WorkspaceOffset(0)
        splitting, finishing = (
            Link(load(self._problem, kernel, request.device), places, None, start) for kernel in self.kernels()
        )
        return [splitting, *super()._multiplying_links(request), finishing]

    def kernels(self) -> list[KernelSource]:
        """The kernel that runs before the products, and the one that runs after them."""
        constants = {
            "BATCH": self._batch,
            "ROWS": self._reals * self._problem.volume(self._pairing.rows),
            "PADDED_ROWS": self._rows,
            "COLUMNS": self._columns,
            "PITCH": self.pitch,
            "TOTAL": self._total,
            "HALVES": self._halves,
            "RANGES": self._ranges,
            "RANGE_BYTES": _RANGE_BYTES,
        }
        declared = "".join(f"constexpr long long {name} = {value};\n" for name, value in constants.items())
        pieces = [source.preamble(self._problem), source.header("tiles"), source.header("float16_parts"), declared]
        text = "".join([*pieces, source.header("split_lines")])
        tiles = self._batch * ceil_div(constants["ROWS"], _TILE) * ceil_div(self._columns, _TILE)
        entries = EntryPoint("split_lines", sum(self._lines), _THREADS), EntryPoint("finish_tiles", tiles, _THREADS)
        return [KernelSource(text, (entry,)) for entry in entries]
