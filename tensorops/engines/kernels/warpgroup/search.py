"""Tilings of the warpgroup kernel that suit a problem, and what each should cost."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tensorops.base import dtypes
from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import ceil_div, round_up
from tensorops.engines.kernels import boxes, costs
from tensorops.engines.kernels.direct import WARP
from tensorops.engines.kernels.source import counter_size
from tensorops.engines.kernels.tiled_search import partial_problem
from tensorops.engines.kernels.warpgroup.kernel import most_registers
from tensorops.engines.kernels.warpgroup.tiling import (
    COLUMN_GRAIN,
    DEPTH_GRAIN,
    LAST_BYTES,
    ROW_GRAIN,
    WARPGROUP,
    Panels,
    WarpgroupLayout,
    WarpgroupTiling,
    offset_at,
)
from tensorops.problem.pairing import Pairing
from tensorops.problem.problem import Problem
from tensorops.runtime.device import Chip

ARCHITECTURE = 90
_ROWS, _COLUMNS = (128, 256, 512), (32, 64, 96, 128)
_MORE_HALF_COLUMNS = 192
_FLOAT_DEPTHS, _HALF_DEPTHS = (32, 48, 64), (32, 48, 64, 96)
_MOST_STAGES, _LEAST_STEPS_A_SPLIT = 6, 4
_SHORTEST_BULK_RUN = 128
_RESERVED_SHARED_BYTES = 1024
_EXAMINED = {0: 16, 2: 16}
"""How many boxes are refined, of those whose left operand is gathered and of those that pack both."""
_MULTIPLY_ADDS_PER_CYCLE, _GATHERING_CYCLES = 1900, 400
_GATHERED_BYTES_PER_CYCLE, _BULK_BYTES_PER_CYCLE = 24, 55
_WAITING_COPY_CYCLES = 170
_SCALING_SLOWDOWN = 1.25
_STREAMING = 0.88
"""Bulk stores alone take this share of the time that a copy would take for as many bytes."""
_CROWDING = 3
"""Gathering is this much slower if all the blocks read the same few cache lines, between their stores."""


class WarpgroupEstimate(NamedTuple):
    seconds: float
    layout: WarpgroupLayout


@lru_cache(maxsize=16)
def search(
    problem: Problem, pairing: Pairing, is_rounded: bool, chip: Chip, workspace_limit: int, wanted: str | None = None
) -> list[WarpgroupEstimate]:
    """Return kernels with their estimated seconds, best first. If `wanted` is given, return only that one."""
    finder = _WarpgroupSearch(problem, is_rounded, chip, workspace_limit)
    if wanted is not None:
        named = WarpgroupTiling.named(wanted, problem, pairing)
        layouts = [finder.layout(named)] if named else []
    else:
        rough = sorted((*finder.boxes(pairing), *finder.boxes(pairing.transposed())), key=finder.rough_seconds)
        best = [[tiling for tiling in rough if tiling.packed == packed][:most] for packed, most in _EXAMINED.items()]
        layouts = [layout for tiling in itertools.chain(*best) for layout in finder.refinements(tiling)]
    found = [WarpgroupEstimate(finder.seconds(layout), layout) for layout in layouts if finder.allows(layout)]
    return sorted(found, key=lambda estimate: estimate.seconds)


class _WarpgroupSearch:
    def __init__(self, problem: Problem, is_rounded: bool, chip: Chip, workspace_limit: int) -> None:
        self.problem, self.is_rounded, self.chip, self.workspace_limit = problem, is_rounded, chip, workspace_limit
        self.partial = partial_problem(problem)
        self.partial_bytes = round_up(problem.nbytes(self.partial.output), FULL_ALIGNMENT)
        self.is_half, self.reals = dtypes.is_half(problem.dtype), 2 if problem.dtype.kind == "c" else 1
        self.widths = (*_COLUMNS, _MORE_HALF_COLUMNS) if self.is_half else _COLUMNS
        self.depths = _HALF_DEPTHS if self.is_half else _FLOAT_DEPTHS

    def layout(self, tiling: WarpgroupTiling) -> WarpgroupLayout:
        return WarpgroupLayout(self.partial if tiling.splits > 1 else self.problem, tiling, self.is_rounded)

    def allows(self, layout: WarpgroupLayout) -> bool:
        tiling = layout.tiling
        return (
            layout.columns <= (max(self.widths) if tiling.packed else WARPGROUP)
            and (tiling.packed == 2 or layout.left.dtype == self.problem.dtype)
            and layout.depth <= max(self.depths)
            and layout.rows <= max(_ROWS)
            and layout.consumer_registers <= most_registers(tiling.packed > 0)
            and (not tiling.buffers or layout.runs is not None)
            and layout.shared_bytes <= self.chip.shared_bytes - _RESERVED_SHARED_BYTES
            and tiling.splits <= layout.all_steps
            and layout.packed_bytes + (tiling.splits > 1) * tiling.splits * self.partial_bytes <= self.workspace_limit
        )

    def boxes(self, pairing: Pairing) -> Iterator[WarpgroupTiling]:
        """Yield tilings in which only the box is chosen, and whether the left operand is packed."""
        problem, reals = self.problem, self.reals
        left, right, output = problem.inputs[pairing.left], problem.inputs[pairing.right], problem.output
        sides = [
            boxes.sides(problem, modes, holders, [limit // each for limit in limits], grain // each, finely=True)
            for modes, holders, limits, grain, each in [
                (pairing.rows, (left, output), _ROWS, ROW_GRAIN, 1),
                (pairing.columns, (right, output), self.widths, COLUMN_GRAIN, reals),
                (pairing.inner, (left, right), self.depths, DEPTH_GRAIN, reals),
            ]
        ]
        most_sums = 2 * WARPGROUP * (192 if self.is_half else 96)
        for rows, columns, inner in itertools.product(*sides):
            height = round_up(math.prod(rows.values()), ROW_GRAIN)
            if height * math.prod(columns.values()) * reals <= most_sums:
                block = tuple((rows | columns | inner).get(mode, 1) for mode in range(len(problem.extents)))
                if left.dtype == problem.dtype:
                    yield WarpgroupTiling(pairing, block)
                yield WarpgroupTiling(pairing, block, packed=2)

    def _counts(self, tiling: WarpgroupTiling) -> tuple[int, int, int]:
        """The tiles, the steps of each, and the splits that keep the multiprocessors busy."""
        problem = self.problem
        tiles, steps = (
            math.prod(ceil_div(problem.extents[mode], tiling.block[mode]) for mode in modes)
            for modes in (problem.kept_modes, problem.reduced_modes)
        )
        processors = self.chip.multiprocessors
        most = min(steps // _LEAST_STEPS_A_SPLIT, self.workspace_limit // self.partial_bytes, 2 * processors // tiles)

        def rounds(splits: int) -> float:
            return ceil_div(tiles * splits, processors) * (ceil_div(steps, splits) + _LEAST_STEPS_A_SPLIT) + splits / 4

        fillers = {1, *(max(1, min(most, waves * processors // tiles)) for waves in (1, 2))}
        return tiles, steps, min(sorted(fillers), key=rounds)

    def refinements(self, rough: WarpgroupTiling) -> Iterator[WarpgroupLayout]:
        base = self.layout(replace(rough, splits=self._counts(rough)[2]))
        runs, room = base.runs, self.chip.shared_bytes - _RESERVED_SHARED_BYTES - LAST_BYTES
        has_long_runs = runs and runs.run_bytes >= _SHORTEST_BULK_RUN
        for packed, buffers in itertools.product((2,) if rough.packed else (0, 1), range(3 if has_long_runs else 1)):
            stages = min(_MOST_STAGES, (room - buffers * (runs.nbytes if runs else 0)) // base.stage_bytes)
            keeping = stages - stages % base.all_steps
            for count in (count for count in dict.fromkeys((stages, keeping)) if count >= 2):
                layout = self.layout(replace(base.tiling, stages=count, packed=packed, buffers=buffers))
                layout.runs = runs
                if packed < 2:
                    layout.loader = base.loader
                if count == stages or layout.keeps_panels:
                    yield layout

    # Cost

    def _step_cycles(self, rows: int, columns: int, depth: int, packed: int) -> float:
        """The cycles that the consumers take for one stage. Each prepares its rows while the other multiplies."""
        products = 1 if self.is_half or self.is_rounded else 3
        tensor = (
            rows * columns * depth * products / _MULTIPLY_ADDS_PER_CYCLE * (1 if self.is_half else _SCALING_SLOWDOWN)
        )
        own = (packed < 2) * depth * 0.5 if self.is_half else (packed < 2) * (depth * 12 + 200) + columns * 3 + 150
        return costs.overlapped(tensor, tensor / 2 + rows // ROW_GRAIN * own + 200)

    def _memory_seconds(self, tiling: WarpgroupTiling) -> float:
        problem = self.problem
        moved = sum(problem.nbytes(a) * (1 + boxes.waste(problem, a, tiling.block)) / 2 for a in problem.inputs)
        moved += problem.nbytes(problem.output) * boxes.waste(problem, problem.output, tiling.block, bulk_stores=True)
        return moved / self.chip.rates.bytes_per_second

    def rough_seconds(self, tiling: WarpgroupTiling) -> float:
        pairing, (tiles, steps, splits), chip = tiling.pairing, self._counts(tiling), self.chip
        rows = round_up(tiling.size(pairing.rows), ROW_GRAIN)
        columns = round_up(self.reals * tiling.size(pairing.columns), COLUMN_GRAIN)
        depth = round_up(self.reals * tiling.size(pairing.inner), DEPTH_GRAIN)
        left, line = self.problem.inputs[pairing.left], depth * (2 if self.is_half else 4)
        row = boxes.waste(self.problem, left, tiling.block) ** 0.5 / _GATHERED_BYTES_PER_CYCLE
        loading = line * (
            rows * (1 / _BULK_BYTES_PER_CYCLE if tiling.packed else row) + columns / _BULK_BYTES_PER_CYCLE
        )
        step = costs.overlapped(self._step_cycles(rows, columns, depth, tiling.packed), loading)
        cycles = ceil_div(tiles * splits, chip.multiprocessors) * (ceil_div(steps, splits) * step + 600)
        packing = tiling.packed * self.problem.nbytes(left) / chip.rates.bytes_per_second
        return costs.overlapped(cycles / chip.clock, self._memory_seconds(tiling)) + packing

    def _loading_cycles(self, layout: WarpgroupLayout, panels: Panels) -> float:
        """The cycles that the first-level cache spends on loading one panel."""
        access, terms = self.problem.inputs[panels.operand], counter_size(layout.inner_digits)
        lanes = [offset_at(lane // panels.copies, panels.line_digits, access.strides) for lane in range(WARP)]
        loads = terms // panels.together * panels.writers // WARP
        return loads * costs.lines_touched(lanes, panels.together * access.dtype.itemsize)

    def _storing_cycles(self, layout: WarpgroupLayout) -> float:
        output, elements = layout.problem.output, layout.rows * layout.columns / self.reals / WARP
        if layout.tiling.buffers and layout.runs:
            each = 1.5 * layout.bank_cycles(layout.runs) + (
                0.7 if layout.has_regular_columns or layout.matrix_side else 1.5
            )
            return elements * each + 12 * counter_size(layout.runs.digits) + 500
        sectors = len({offset // costs.SECTOR for offset in layout.lane_offsets(output)})
        return elements / layout.stored_elements * max(3, 2 * sectors) + 200

    def _packing_seconds(self, layout: WarpgroupLayout, panels: Panels) -> float:
        chip, access = self.chip, self.problem.inputs[panels.operand]
        read = self.problem.nbytes(access) * boxes.waste(self.problem, access, layout.tiling.block) ** 0.5
        moving = (read + panels.count * panels.nbytes) / chip.rates.bytes_per_second
        loading = panels.count * self._loading_cycles(layout, panels) / chip.multiprocessors / chip.clock
        return costs.overlapped(moving, loading)

    def seconds(self, layout: WarpgroupLayout) -> float:
        problem, tiling, chip = self.problem, layout.tiling, self.chip
        steps, size = ceil_div(layout.all_steps, tiling.splits), problem.dtype.itemsize
        loading = layout.right_panels.nbytes * (not layout.keeps_panels) / _BULK_BYTES_PER_CYCLE
        producing = 0.0
        if tiling.packed == 2:
            loading += layout.left_bytes / _BULK_BYTES_PER_CYCLE
        else:
            gathered = tiling.size(layout.left.modes) * size * boxes.waste(problem, layout.left, tiling.block) ** 0.5
            loading += gathered / _GATHERED_BYTES_PER_CYCLE * (_CROWDING if layout.mostly_writes else 1)
            each = 6 if layout.loader.is_asynchronous else _WAITING_COPY_CYCLES
            producing += layout.loader.cycles + layout.loader.turns * each + _GATHERING_CYCLES
        if not (tiling.packed or layout.keeps_panels):
            converting = layout.depth * (3 if self.is_half else 24)
            loads = self._loading_cycles(layout, layout.right_panels)
            producing += 2 * (costs.MEMORY_LATENCY_CYCLES + loads) + converting
        step = self._step_cycles(layout.rows, layout.columns, layout.depth, tiling.packed)
        waiting = 1.5 * costs.MEMORY_LATENCY_CYCLES / (tiling.stages - 1)
        tile = costs.overlapped(
            steps * step + self._storing_cycles(layout), steps * producing, steps * loading, steps * waiting
        )
        rounds = ceil_div(layout.work, chip.multiprocessors)
        memory = self._memory_seconds(tiling) * (_STREAMING if layout.mostly_writes and tiling.buffers else 1)
        seconds = costs.overlapped(rounds * tile / chip.clock, memory) + 1.5 * costs.LAUNCH_SECONDS
        if tiling.splits > 1:
            seconds += 2 * tiling.splits * self.partial_bytes / chip.rates.bytes_per_second + 1.5 * costs.LAUNCH_SECONDS
        seconds += 1.5 * costs.LAUNCH_SECONDS * (tiling.packed > 0)
        return seconds + sum(self._packing_seconds(layout, panels) for panels in layout.packed_panels)
