"""A tiling for the warpgroup kernel, and the layout in shared memory and order of tiles that follow from it."""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from tensorops.base import dtypes
from tensorops.base.forking import cached_property
from tensorops.base.sizes import ceil_div, round_up
from tensorops.engines.kernels import costs
from tensorops.engines.kernels.boxes import fastest_mode, mode_order
from tensorops.engines.kernels.copier import Copier
from tensorops.engines.kernels.direct import WARP, WIDEST_ACCESS
from tensorops.engines.kernels.source import Digit, counter_size
from tensorops.problem.pairing import Pairing
from tensorops.problem.problem import Access, Problem

WARPGROUP = 128
"""The threads of a warpgroup. One warpgroup produces and two consume."""
ROW_GRAIN, COLUMN_GRAIN, DEPTH_GRAIN = 128, 8, 16
LAST_BYTES = 128
"""Shared memory ends with 16 bytes of barriers for each stage, and 16 more to which padding is stored."""
_BAND = 12
_NAME = re.compile(
    r"warpgroup (\d{1,4}(?:x\d{1,4})*), rows from ([01]), ([2-6]) stages"
    r"(?:, ([12]) packed)?(?:, ([12]) result buffers)?(?:, ([1-9]\d{0,5}) splits)?"
)


@dataclass(frozen=True)
class WarpgroupTiling:
    pairing: Pairing
    block: tuple[int, ...]
    stages: int = 2
    packed: int = 0
    """How many operands a first kernel rewrites as panels in the workspace: none, the right one, or both."""
    buffers: int = 0
    """How many tiles of the result can wait in shared memory for bulk copies. With none, threads store their own."""
    splits: int = 1

    @property
    def name(self) -> str:
        return (
            f"warpgroup {'x'.join(map(str, self.block))}, rows from {self.pairing.left}, {self.stages} stages"
            f"{f', {self.packed} packed' * (self.packed > 0)}{f', {self.buffers} result buffers' * (self.buffers > 0)}"
            f"{f', {self.splits} splits' * (self.splits > 1)}"
        )

    @classmethod
    def named(cls, name: str, problem: Problem, pairing: Pairing) -> Self | None:
        """Return the tiling of this name, or None if `problem` cannot have it. A name from a file may be invalid."""
        if not (match := _NAME.match(name)):
            return None
        block, pairing = tuple(map(int, match[1].split("x"))), pairing.transposed() if int(match[2]) else pairing
        tiling = cls(pairing, block, int(match[3]), int(match[4] or 0), int(match[5] or 0), int(match[6] or 1))
        fits = len(block) == len(problem.extents) and all(map(operator.le, block, problem.extents))
        return tiling if fits and min(block) > 0 and tiling.size(pairing.batch) == 1 and tiling.name == name else None

    def size(self, modes: Sequence[int]) -> int:
        return math.prod(self.block[mode] for mode in modes)


@dataclass(frozen=True)
class Panels:
    """How an operand is cut into panels. Each thread that writes a panel loads one line, which is a row or a column."""

    operand: int
    line_digits: list[Digit]
    lines: int
    copies: int
    """How many lines each row or column of the operand becomes."""
    nbytes: int
    digits: list[Digit]
    """These count the panels, in the order in which they are packed."""
    together: int
    """How many elements each load moves."""

    @property
    def count(self) -> int:
        return counter_size(self.digits)

    @property
    def writers(self) -> int:
        return round_up(self.lines, WARP)


class ResultRuns(NamedTuple):
    """A tile of the result in shared memory, as runs that are contiguous in global memory.

    It starts as far into a sector as the tile does there.
    """

    strides: tuple[int, ...]
    run_bytes: int
    nbytes: int
    mode: int
    """The slowest mode within a run, and the only one along which a run can be ragged."""
    digits: list[Digit]
    """These count the runs."""


class WarpgroupLayout:
    """The sizes and places that follow from a tiling. `columns` and `depth` count real numbers.

    With `is_rounded`, floats have only their high parts. If the sum is split, the problem's output holds one
    packed partial result after another.
    """

    def __init__(self, problem: Problem, tiling: WarpgroupTiling, is_rounded: bool) -> None:
        self.problem, self.tiling, self.is_rounded = problem, tiling, is_rounded
        pairing = tiling.pairing
        self.left, self.right = problem.inputs[pairing.left], problem.inputs[pairing.right]
        self.is_half, self.reals = dtypes.is_half(problem.dtype), 2 if problem.dtype.kind == "c" else 1
        self.rows = round_up(tiling.size(pairing.rows), ROW_GRAIN)
        self.blocks = self.rows // ROW_GRAIN
        """How many blocks of 16 rows each warp has."""
        self.columns = round_up(self.reals * tiling.size(pairing.columns), COLUMN_GRAIN)
        self.depth = round_up(self.reals * tiling.size(pairing.inner), DEPTH_GRAIN)
        row_leaders = (problem.output, self.left) if tiling.packed == 2 else (self.left, problem.output)
        self.row_digits = self._within(mode_order(pairing.rows, *row_leaders))
        self.column_digits = self._within(mode_order(pairing.columns, problem.output, self.right))
        self.inner_digits = self._within(mode_order(pairing.inner, self.left, self.right))
        self.left_panels = self._panels(pairing.left, self.row_digits, self.rows, 1)
        self.right_panels = self._panels(pairing.right, self.column_digits, self.columns, self.reals)
        self._lay_out_stage()
        self.step_digits = self._tiles(pairing.inner, (self.left, self.right))
        self.all_steps = counter_size(self.step_digits)
        self._order_tiles()
        self.work = counter_size(self.tile_digits) * tiling.splits

    def _within(self, modes: Sequence[int]) -> list[Digit]:
        return [Digit(mode, self.tiling.block[mode], 1) for mode in modes if self.tiling.block[mode] > 1]

    def _tiles(self, modes: Sequence[int], tensors: Sequence[Access]) -> list[Digit]:
        """Count the tiles along these modes, so that those that share cache lines come close together."""
        extents, block = self.problem.extents, self.tiling.block
        largest = max(map(self.problem.nbytes, tensors))
        large = [access for access in tensors if 8 * self.problem.nbytes(access) >= largest]
        ordered = sorted(modes, key=lambda m: -min(abs(access.strides[m]) or math.inf for access in large) * block[m])
        return [Digit(m, ceil_div(extents[m], block[m]), block[m]) for m in ordered if block[m] < extents[m]]

    def _lay_out_stage(self) -> None:
        """The left operand lies along the same side as in global memory, with a pitch that avoids bank conflicts."""
        size, depth = self.problem.dtype.itemsize, self.depth // self.reals
        along_rows = fastest_mode(self.left) in self.tiling.pairing.rows
        length, unit = self.rows if along_rows else depth, 4 if size == 8 or (size == 4 and along_rows) else 8
        pitch = length + unit * (length // unit % 2 == 0)
        self.left_strides = (1, pitch) if along_rows else (pitch, 1)
        """The strides of the rows and of the inner positions, in elements."""
        gathered = round_up(pitch * (depth if along_rows else self.rows) * size, costs.LINE)
        self.left_bytes = self.left_panels.nbytes if self.tiling.packed == 2 else gathered
        self.stage_bytes = self.left_bytes + self.right_panels.nbytes

    def _panels(self, operand: int, line_digits: list[Digit], lines: int, copies: int) -> Panels:
        access, matrix = self.problem.inputs[operand], 2 * lines * self.depth
        nbytes = round_up(matrix if self.is_half else 2 * matrix + 4 * lines + 4, costs.LINE)
        fastest = fastest_mode(access)
        together = self.elements_together(access, fastest if fastest in self.tiling.pairing.inner else None)
        return Panels(operand, line_digits, lines, copies, nbytes, self._tiles(access.modes, [access]), together)

    @property
    def mostly_writes(self) -> bool:
        problem = self.problem
        return (
            8 * max(map(problem.nbytes, (self.left, self.right))) < problem.nbytes(problem.output)
            and self.all_steps <= 2
        )

    def _order_tiles(self) -> None:
        """Write a result that dwarfs the operands in its own order. Otherwise let concurrent tiles share operands."""
        problem, pairing, output = self.problem, self.tiling.pairing, self.problem.output
        self.band: tuple[int, int, int] | None = None
        """If set, tiles go in bands: the tiles along the outer side, along the inner side, and across a band."""
        if self.mostly_writes:
            self.tile_digits = self._tiles(problem.kept_modes, [output])
            return
        sides = self._tiles(pairing.rows, (self.left, output)), self._tiles(pairing.columns, (self.right, output))
        outer, inner = sorted(sides, key=counter_size, reverse=True)
        self.tile_digits = [*self._tiles(pairing.batch, problem.tensors), *outer, *inner]
        if counter_size(inner) > _BAND:
            self.band = counter_size(outer), counter_size(inner), _BAND

    @property
    def keeps_panels(self) -> bool:
        """Whether each stage always holds the same panel of the right operand, so that it is written only once."""
        tiling, is_shared = self.tiling, not any(self.right.strides[digit.mode] for digit in self.tile_digits)
        return is_shared and not tiling.packed and tiling.splits == 1 and tiling.stages % self.all_steps == 0

    @cached_property
    def loader(self) -> Copier:
        strides, size = [0] * len(self.tiling.block), self.problem.dtype.itemsize
        for digits, stride in zip((self.row_digits, self.inner_digits), self.left_strides, strict=True):
            for place, digit in enumerate(digits):
                strides[digit.mode] = stride * size * counter_size(digits[place + 1 :])
        shared = Access(self.problem.dtype, tuple(strides))
        return Copier(self.problem.extents, self.tiling.block, self.left, shared, WARPGROUP).without_gathering()

    def elements_together(self, access: Access, mode: int | None, most_bytes: int = WIDEST_ACCESS) -> int:
        """How many elements along a mode one aligned access can move."""
        size = access.dtype.itemsize
        if mode is None or access.strides[mode] != size:
            return 1
        others = (stride for other, stride in enumerate(access.strides) if other != mode)
        lengths = self.tiling.block[mode] * size, self.problem.extents[mode] * size
        return max(1, math.gcd(most_bytes, WIDEST_ACCESS, access.alignment, *others, *lengths) // size)

    @property
    def stored_elements(self) -> int:
        """How many elements of the result a thread stores at once. It holds pairs of neighbouring real columns."""
        mode = self.column_digits[-1].mode if self.column_digits and self.reals == 1 else None
        return self.elements_together(self.problem.output, mode, 2 * self.problem.output.dtype.itemsize)

    @property
    def has_regular_columns(self) -> bool:
        """Whether the lanes' columns differ only in the fastest mode, so that most of each offset is a constant."""
        return len(self.column_digits) < 2 or self.column_digits[-1].size % (COLUMN_GRAIN // self.reals) == 0

    @cached_property
    def matrix_side(self) -> list[Digit] | None:
        """If a buffer can take whole 8 x 8 matrices of halves, the digits of the side along which it is contiguous."""
        output = self.problem.output
        if output.dtype.itemsize == 2 and len(self.problem.inputs) == 2:
            for digits in (self.row_digits, self.column_digits):
                if digits and self.elements_together(output, digits[-1].mode) == 8:
                    return digits
        return None

    def lane_offsets(self, target: Access) -> tuple[int, ...]:
        """Where the lanes of a warp store their first elements."""
        return tuple(
            offset_at(lane // 4, self.row_digits, target.strides)
            + offset_at(lane % 4 * 2 // self.reals, self.column_digits, target.strides)
            for lane in range(WARP)
        )

    @property
    def packed_panels(self) -> list[Panels]:
        """The operands whose panels lie in the workspace, in their order there."""
        return [self.right_panels, self.left_panels][: self.tiling.packed]

    @property
    def packed_bytes(self) -> int:
        return sum(panels.count * panels.nbytes for panels in self.packed_panels)

    @cached_property
    def runs(self) -> ResultRuns | None:
        """The layout for bulk copies of the result, or None if it is nowhere contiguous."""
        output, block, extents = self.problem.output, self.tiling.block, self.problem.extents
        run, within = output.dtype.itemsize, list[int]()
        for mode in output.fastest_first:
            if output.strides[mode] != run or (within and block[within[-1]] < extents[within[-1]]):
                break
            run *= block[mode]
            within.append(mode)
        others = [mode for mode in reversed(output.fastest_first) if mode not in within]
        if not within:
            return None
        digits = self._within(others)

        def padded(padding: int) -> ResultRuns:
            # A bulk copy needs its two ends to lie alike within 16 bytes, and is slow unless they do within a sector.
            strides, end = [stride * (mode in within) for mode, stride in enumerate(output.strides)], run + padding
            for mode, size, _ in reversed(digits):
                strides[mode] = end + (output.strides[mode] - end) % costs.SECTOR
                end = strides[mode] * size
            return ResultRuns(tuple(strides), run, round_up(end + costs.SECTOR, costs.LINE), within[-1], digits)

        return min(map(padded, range(0, costs.LINE, costs.SECTOR)), key=self.bank_cycles)

    def bank_cycles(self, runs: ResultRuns) -> float:
        """The cycles that shared memory takes for each element that the lanes of a warp put in these runs."""
        if self.matrix_side:
            across = self.column_digits if self.matrix_side is self.row_digits else self.row_digits
            return (
                costs.bank_cycles(tuple(offset_at(line, across, runs.strides) for line in range(8)), WIDEST_ACCESS) / 2
            )
        target = Access(self.problem.output.dtype, runs.strides)
        together = self.stored_elements
        return costs.bank_cycles(self.lane_offsets(target), together * target.dtype.itemsize) / together

    @property
    def buffer_bytes(self) -> int:
        return self.runs.nbytes if self.tiling.buffers and self.runs else 0

    @property
    def barriers_offset(self) -> int:
        return self.tiling.stages * self.stage_bytes + self.tiling.buffers * self.buffer_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barriers_offset + LAST_BYTES

    @property
    def consumer_registers(self) -> int:
        """An estimate of the registers that a consumer thread needs."""
        sums = self.blocks * self.columns // 2
        if self.is_half:
            return sums + (self.tiling.packed < 2) * self.blocks * self.depth // 4 + 32
        return sums + self.columns // 2 + (self.tiling.packed < 2) * self.depth // 2 + 32


def offset_at(position: int, digits: Sequence[Digit], strides: Sequence[int]) -> int:
    offset = 0
    for digit in reversed(digits):
        position, coordinate = divmod(position, digit.size)
        offset += coordinate * strides[digit.mode]
    return offset
