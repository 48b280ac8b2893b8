"""A tiling of a contraction, and the layout in shared memory that follows from it."""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple, Self

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.base.forking import cached_property
from tensorops.base.sizes import ceil_div, round_up
from tensorops.engines.kernels import costs
from tensorops.engines.kernels.boxes import fastest_mode, mode_order
from tensorops.engines.kernels.copier import Copier
from tensorops.engines.kernels.direct import WARP, WIDEST_ACCESS
from tensorops.engines.kernels.source import Digit, counter_size
from tensorops.problem.pairing import Pairing
from tensorops.problem.problem import Access, Problem

BLOCK_ROWS, BLOCK_COLUMNS = 16, 8
MOST_WARPS = 8
_LONGEST_SHORT_SUM = 80
_NAME = re.compile(
    r"tiled (\d{1,4}(?:x\d{1,4})*), rows from ([01]), ([1-8])x([1-8]) warps, ([2-4]) stages"
    r"(, persistent)?(?:, ([1-9]\d{0,5}) splits)?(, in the order of the result)?"
)


def depth_of(dtype: DType) -> int:
    """How many inner positions one tensor-core instruction takes."""
    return 16 if dtypes.is_half(dtype) else 8


def is_short_sum(problem: Problem) -> bool:
    """Whether SGEMM hardly errs, so that a product of TF32 parts needs that of the low parts too."""
    return problem.volume(problem.reduced_modes) <= _LONGEST_SHORT_SUM


@dataclass(frozen=True)
class Tiling:
    pairing: Pairing
    block: tuple[int, ...]
    warps: tuple[int, int]
    """How many warps lie along the rows, and how many along the columns."""
    stages: int
    persistent: bool
    """Whether a block takes many tiles. If not, the result can reuse the stages' memory."""
    splits: int = 1
    follows_result: bool = False
    """Whether shared memory takes the result's order of modes, where that differs from an operand's."""

    @property
    def name(self) -> str:
        return (
            f"tiled {'x'.join(map(str, self.block))}, rows from {self.pairing.left}, "
            f"{self.warps[0]}x{self.warps[1]} warps, "
            f"{self.stages} stages{', persistent' * self.persistent}{f', {self.splits} splits' * (self.splits > 1)}"
            f"{', in the order of the result' * self.follows_result}"
        )

    @classmethod
    def named(cls, name: str, problem: Problem, pairing: Pairing) -> Self | None:
        """Return the tiling of this name, or None if `problem` cannot have it. A name from a file may be invalid."""
        if not (match := _NAME.match(name)):
            return None
        block, (left, *warps, stages) = tuple(map(int, match[1].split("x"))), map(int, match.groups()[1:5])
        pairing = pairing.transposed() if left else pairing
        tiling = cls(pairing, block, (warps[0], warps[1]), stages, bool(match[6]), int(match[7] or 1), bool(match[8]))
        fits = len(block) == len(problem.extents) and all(map(operator.le, block, problem.extents))
        fits &= math.prod(warps) <= MOST_WARPS
        return tiling if fits and min(block) > 0 and tiling.size(pairing.batch) == 1 and tiling.name == name else None

    @property
    def threads(self) -> int:
        return WARP * math.prod(self.warps)

    def size(self, modes: Sequence[int]) -> int:
        return math.prod(self.block[mode] for mode in modes)

    @property
    def blocks_per_warp(self) -> tuple[int, int]:
        rows, columns = self.size(self.pairing.rows), self.size(self.pairing.columns)
        return ceil_div(rows, BLOCK_ROWS * self.warps[0]), ceil_div(columns, BLOCK_COLUMNS * self.warps[1])


class _SharedMatrix(NamedTuple):
    """A padded matrix in shared memory."""

    access: Access
    strides: tuple[int, int]
    """The strides of the rows and the columns, in elements."""
    nbytes: int


class TileLayout:
    """Where a tiling puts the operands and the result in shared memory, and in which order it visits the tiles.

    If the sum is split, the problem's output holds one packed partial result after another.
    """

    def __init__(self, problem: Problem, tiling: Tiling, method: str) -> None:
        self.problem, self.tiling, self.method = problem, tiling, method
        pairing = tiling.pairing
        assert problem.product is not None
        self.product = problem.product
        self._left, self._right = problem.inputs[pairing.left], problem.inputs[pairing.right]
        per_warp = tiling.blocks_per_warp
        self.rows, self.columns = (
            BLOCK_ROWS * per_warp[0] * tiling.warps[0],
            BLOCK_COLUMNS * per_warp[1] * tiling.warps[1],
        )
        self.depth = round_up(tiling.size(pairing.inner), depth_of(problem.dtype))
        priority = -1 if tiling.follows_result else 1
        self._row_order = mode_order(pairing.rows, *(self._left, problem.output)[::priority])
        self._column_order = mode_order(pairing.columns, *(self._right, problem.output)[::priority])
        larger, smaller = sorted((self._left, self._right), key=problem.nbytes, reverse=True)
        self._inner_order = mode_order(pairing.inner, larger, smaller)
        self.left = self._operand(self._left, self._row_order, self.rows)
        self.right = self._operand(self._right, self._column_order, self.columns)
        self.stage_bytes = self.left.nbytes + self.right.nbytes
        largest = max(map(problem.nbytes, problem.tensors))
        self._large = [access for access in problem.tensors if 8 * problem.nbytes(access) >= largest]
        self.takes_runs = tiling.persistent and self._large == [problem.output]
        """Whether each block takes consecutive tiles. Otherwise blocks take turns, which reads memory more evenly."""
        self.tile_digits = self._digits(problem.kept_modes)
        self.step_digits = self._digits(problem.reduced_modes)
        self.steps = ceil_div(counter_size(self.step_digits), tiling.splits)
        self.work = counter_size(self.tile_digits) * tiling.splits

    def pipelined(self, tiling: Tiling) -> "TileLayout":
        """Return the layout of a tiling that differs only in its stages and persistence. It shares the copiers."""
        other = TileLayout(self.problem, tiling, self.method)
        other.loaders, other.staging = self.loaders, self.staging
        return other

    def _digits(self, modes: range) -> list[Digit]:
        """Order the tiles so that those that share cache lines or an operand run close together in time."""
        problem, block = self.problem, self.tiling.block

        def distance(mode: int) -> float:
            return min(abs(a.strides[mode]) * block[mode] if a.strides[mode] else 4 * costs.LINE for a in self._large)

        ordered = sorted(modes, key=distance, reverse=True)
        if self.takes_runs:
            # A block can then keep one operand for many tiles. It keeps the one that has the result's fastest mode.
            kept = self._left if fastest_mode(problem.output) in self.tiling.pairing.rows else self._right
            ordered.sort(key=lambda mode: not kept.strides[mode] or distance(mode) < 2 * costs.LINE)
        return [
            Digit(m, ceil_div(problem.extents[m], block[m]), block[m]) for m in ordered if block[m] < problem.extents[m]
        ]

    def _matrix(
        self, dtype: DType, orders: Sequence[list[int]], sizes: Sequence[int], contiguous: int, pitch: int
    ) -> _SharedMatrix:
        strides = (1, pitch) if contiguous == 0 else (pitch, 1)
        by_mode = [0] * len(self.tiling.block)
        for order, stride in zip(orders, strides, strict=True):
            for place, mode in enumerate(order):
                by_mode[mode] = stride * self.tiling.size(order[place + 1 :]) * dtype.itemsize
        return _SharedMatrix(
            Access(dtype, tuple(by_mode)), strides, round_up(pitch * sizes[1 - contiguous] * dtype.itemsize, 16)
        )

    def _operand(self, access: Access, free: list[int], size: int) -> _SharedMatrix:
        """Lay out an operand along the same side as in global memory, with a pitch that avoids bank conflicts."""
        contiguous, itemsize = int(fastest_mode(access) not in free), access.dtype.itemsize
        length = (size, self.depth)[contiguous]
        unit = {2: 8, 4: 4 if contiguous else 8, 8: 4, 16: 4 if contiguous else 2}[itemsize]
        pitch = length + unit * (length // unit % 2 == 0)  # An odd number of units.
        return self._matrix(access.dtype, (free, self._inner_order), (size, self.depth), contiguous, pitch)

    @cached_property
    def loaders(self) -> tuple[Copier, Copier]:
        extents, block, threads = self.problem.extents, self.tiling.block, self.tiling.threads
        return (
            Copier(extents, block, self._left, self.left.access, threads).without_gathering(),
            Copier(extents, block, self._right, self.right.access, threads).without_gathering(),
        )

    @cached_property
    def reloads(self) -> tuple[float, ...]:
        """For each operand, the share of tiles that must copy it. Stages that hold it already are left alone."""
        tiling = self.tiling

        def share(access: Access) -> float:
            unmoved = list(takewhile(lambda digit: not access.strides[digit.mode], reversed(self.tile_digits)))
            keeps = tiling.persistent and tiling.stages % self.steps == 0 and tiling.splits == 1
            # In a view that overlaps itself, a whole tile can start where a ragged one did.
            keeps &= self.problem.is_nested(access)
            if keeps and (self.takes_runs or len(unmoved) == len(self.tile_digits)):
                return min(1, tiling.stages / self.steps / counter_size(unmoved))
            return 1

        return share(self._left), share(self._right)

    @cached_property
    def _staged_dtype(self) -> DType:
        """Without an addend the values are final before they are staged, which halves the bytes of half types."""
        return dtypes.arithmetic(self.problem.dtype) if self.product.addend else self.problem.output.dtype

    @cached_property
    def staging(self) -> tuple[float, _SharedMatrix, Copier]:
        """The cycles, the matrix in shared memory and the copier for the result, at the pitch that is fastest."""
        problem, dtype = self.problem, self._staged_dtype
        contiguous = int(fastest_mode(problem.output) not in self._row_order)
        sizes = (self.rows, self.columns)
        addend = problem.inputs[self.product.addend.operand] if self.product.addend else None
        pair = 2 if contiguous and dtype.itemsize < WIDEST_ACCESS else 1
        unit, options = max(pair, WIDEST_ACCESS // dtype.itemsize), []
        for padding in (0, unit, 2 * unit, 4 * unit):
            matrix = self._matrix(
                dtype, (self._row_order, self._column_order), sizes, contiguous, sizes[contiguous] + padding
            )
            copier = Copier(
                problem.extents, self.tiling.block, problem.output, matrix.access, self.tiling.threads, addend
            )
            down, across = (stride * dtype.itemsize for stride in matrix.strides)
            addresses = tuple(lane // 4 * down + lane % 4 * 2 * across for lane in range(WARP))
            writing = self.rows * self.columns / pair / WARP * costs.bank_cycles(addresses, pair * dtype.itemsize)
            options.append((writing + copier.cycles, matrix, copier))
        return min(options, key=lambda option: option[0])

    @property
    def shared_bytes(self) -> int:
        ring, result = self.tiling.stages * self.stage_bytes, self.staging[1].nbytes
        return ring + result if self.tiling.persistent else max(ring, result)
