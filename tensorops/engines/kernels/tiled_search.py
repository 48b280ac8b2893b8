"""Tilings of the tiled kernel that suit a problem, and what each should cost."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tensorops.base import dtypes
from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import ceil_div, round_up
from tensorops.engines.kernels import boxes, costs
from tensorops.engines.kernels.direct import WARP
from tensorops.engines.kernels.tiling import BLOCK_COLUMNS, BLOCK_ROWS, TileLayout, Tiling, depth_of, is_short_sum
from tensorops.problem.pairing import Pairing
from tensorops.problem.problem import Problem
from tensorops.runtime.device import Chip
from tensorops.scalar.formula import SCALING

_SIDES = (16, 32, 48, 64, 96, 128, 192, 256, 512)
_WARP_GRIDS = [(r, c) for r in range(1, 9) for c in range(1, 9) if r * c in (1, 2, 3, 4, 5, 6, 8)]
_MOST_SUM_REGISTERS = 96
_EXAMINED = 28
_LEAST_STEPS_A_SPLIT = 4
_RESERVED_SHARED_BYTES = 1024
_WASTE_REACHING_MEMORY = 0.7
_SHARE_OF_PEAK = {"PLAIN": 0.6, "NATIVE": 0.65, "SPLIT": 0.62}
_SCHEDULERS = 4
_STALLS, _WAITING_SLOWDOWN = 1.35, 2


class Estimate(NamedTuple):
    seconds: float
    layout: TileLayout
    resident: int
    """How many thread blocks each multiprocessor holds at once."""


@lru_cache(maxsize=16)
def search(
    problem: Problem, pairing: Pairing, method: str, chip: Chip, workspace_limit: int, wanted: str | None = None
) -> list[Estimate]:
    """Return kernels with their estimated seconds, best first. If `wanted` is given, return only that one."""
    finder = _TiledSearch(problem, method, chip, workspace_limit)
    if wanted is not None:
        tiling = Tiling.named(wanted, problem, pairing)
        return list(finder.estimates(finder.layout(tiling))) if tiling and finder.allows(tiling) else []
    ranked = sorted(
        itertools.chain(finder.rough_tilings(pairing), finder.rough_tilings(pairing.transposed())),
        key=lambda pair: pair[0],
    )
    found = [estimate for _, rough in ranked[:_EXAMINED] for estimate in finder.refinements(rough)]
    return sorted(found, key=lambda estimate: estimate.seconds)


def partial_problem(problem: Problem) -> Problem:
    """The problem that each split solves: the bare sum, packed, in the type of the arithmetic."""
    output = problem.packed(problem.output, dtypes.arithmetic(problem.dtype))
    output = output._replace(alignment=math.gcd(output.alignment, problem.nbytes(output)))
    return replace(problem, inputs=problem.inputs[:2], output=output, epilogue=SCALING)


class _TiledSearch:
    def __init__(self, problem: Problem, method: str, chip: Chip, workspace_limit: int) -> None:
        self.problem, self.method, self.chip = problem, method, chip
        self.size, self.depth = problem.dtype.itemsize, depth_of(problem.dtype)
        self.sum_words = dtypes.arithmetic(problem.dtype).itemsize // 4
        self.parts = 2 if problem.dtype.kind == "c" else 1
        self.partial = partial_problem(problem)
        self._most_splits = workspace_limit // round_up(problem.nbytes(self.partial.output), FULL_ALIGNMENT)
        real, flops = dtypes.real_part(problem.dtype), chip.rates.matrix_flops
        if method == "PLAIN":
            rate = chip.rates.plain_flops * _SHARE_OF_PEAK[method]
        elif real == dtypes.FLOAT64:
            rate = flops[real] * 0.9
        else:
            products = (4 if is_short_sum(problem) else 3) if method == "SPLIT" else 1
            rate = flops[dtypes.FLOAT16] / (1 if dtypes.is_half(real) else 2) / products * _SHARE_OF_PEAK[method]
        self.cycles_a_product = 2 * self.parts**2 * chip.clock * chip.multiprocessors / rate

    # Boxes

    def rough_tilings(self, pairing: Pairing) -> Iterator[tuple[float, Tiling]]:
        """Yield tilings in which only the box and the warps are chosen, each with a rough estimate."""
        problem = self.problem
        left, right, output = problem.inputs[pairing.left], problem.inputs[pairing.right], problem.output
        depths = sorted({max(self.depth, nbytes // self.size) for nbytes in (128, 192, 256, 512)} | {24})
        all_rows = boxes.sides(problem, pairing.rows, (left, output), _SIDES, BLOCK_ROWS)
        all_columns = boxes.sides(problem, pairing.columns, (right, output), (8, *_SIDES), BLOCK_COLUMNS)
        all_inner = boxes.sides(problem, pairing.inner, (left, right), depths, self.depth)
        for rows, columns in itertools.product(all_rows, all_columns):
            grids = self._warp_grids(math.prod(rows.values()), math.prod(columns.values()))
            for inner, warps in itertools.product(all_inner, grids):
                block = tuple((rows | columns | inner).get(mode, 1) for mode in range(len(problem.extents)))
                tiling = Tiling(pairing, block, warps, stages=2, persistent=True)
                if (seconds := self._rough_seconds(tiling)) < math.inf:
                    yield seconds, tiling

    def allows(self, tiling: Tiling) -> bool:
        return self._holds_sums(*tiling.blocks_per_warp) and tiling.splits <= max(1, self._most_splits)

    def _holds_sums(self, m: int, n: int) -> bool:
        return 4 * m * n * self.sum_words <= _MOST_SUM_REGISTERS

    def _warp_grids(self, rows: int, columns: int) -> list[tuple[int, int]]:
        """The best grid with up to four warps, and the best with more."""
        best: dict[bool, tuple[float, tuple[int, int]]] = {}
        for grid in _WARP_GRIDS:
            m, n = ceil_div(rows, BLOCK_ROWS * grid[0]), ceil_div(columns, BLOCK_COLUMNS * grid[1])
            warps = math.prod(grid)
            if self._holds_sums(m, n):
                work = warps * (m * n + (2 * m + n) / 2) * (1 + 0.5 / warps) * (1.05 if warps % 4 else 1)
                best[warps > 4] = min(best.get(warps > 4, (math.inf, grid)), (work, grid))
        return [grid for _, grid in best.values()]

    # Cost

    def _registers(self, tiling: Tiling) -> int:
        m, n = tiling.blocks_per_warp
        fragments = (4 * m + 2 * n) * self.sum_words * (2 if self.method == "SPLIT" else 1)
        return round_up(4 * m * n * self.sum_words + fragments + 44, 8)

    def _resident(self, tiling: Tiling, shared_bytes: int) -> int:
        by_memory = self.chip.shared_bytes // (shared_bytes + _RESERVED_SHARED_BYTES)
        # Registers are handed out within each scheduler.
        warps_each = costs.REGISTERS_PER_MULTIPROCESSOR // _SCHEDULERS // WARP // self._registers(tiling)
        by_registers = _SCHEDULERS * warps_each * WARP // tiling.threads
        return min(by_memory, by_registers, 16, costs.THREADS_PER_MULTIPROCESSOR // tiling.threads)

    def _counts(self, tiling: Tiling) -> tuple[int, int]:
        problem = self.problem
        tiles, steps = (
            math.prod(ceil_div(problem.extents[mode], tiling.block[mode]) for mode in modes)
            for modes in (problem.kept_modes, problem.reduced_modes)
        )
        return tiles, steps

    def _splits(self, tiling: Tiling, resident: int) -> int:
        tiles, steps = self._counts(tiling)
        most_splits = self._most_splits
        splits = max(1, min(self.chip.multiprocessors * resident // tiles, steps // _LEAST_STEPS_A_SPLIT, most_splits))
        return ceil_div(steps, ceil_div(steps, splits))

    def _rough_seconds(self, tiling: Tiling) -> float:
        rows, columns, depth = map(tiling.size, tiling.pairing[2:5])
        stage = (rows + columns) * (round_up(depth, self.depth) + 4) * self.size
        resident = self._resident(tiling, 3 * stage + rows * columns * self.size // 2)
        if not resident:
            return math.inf
        tiling = replace(tiling, stages=3, splits=self._splits(tiling, resident))
        copying = (rows + columns) * depth * self.size / costs.LINE * 1.5
        return costs.overlapped(
            *self._parts(tiling, resident, copying, 3 * rows * columns * self.size / costs.LINE, copying)
        )

    def refinements(self, rough: Tiling) -> Iterator[Estimate]:
        problem, steps = self.problem, self._counts(rough)[1]
        orders = (False, True) if 4 * problem.nbytes(problem.output) > problem.traffic else (False,)
        layouts = [TileLayout(problem, replace(rough, follows_result=order), self.method) for order in orders]
        base = min(layouts, key=self._copying)
        for persistent, stages in itertools.product((True, False), (2, 3, 4)):
            if persistent or stages <= max(2, steps):
                layout = base.pipelined(replace(base.tiling, persistent=persistent, stages=stages))
                if resident := self._resident(layout.tiling, layout.shared_bytes):
                    splits = self._splits(layout.tiling, resident)
                    yield from self.estimates(
                        layout if splits == 1 else self.layout(replace(layout.tiling, splits=splits))
                    )

    def layout(self, tiling: Tiling) -> TileLayout:
        return TileLayout(self.partial if tiling.splits > 1 else self.problem, tiling, self.method)

    def estimates(self, layout: TileLayout) -> Iterator[Estimate]:
        """Yield the layout's estimate, or nothing if it does not fit a multiprocessor."""
        tiling = layout.tiling
        if resident := self._resident(tiling, layout.shared_bytes):
            loads = list(zip(layout.loaders, layout.reloads, strict=True))
            copying = sum(loader.cycles * share for loader, share in loads)
            copies = sum(loader.turns * share for loader, share in loads) * tiling.threads / WARP
            parts = self._parts(tiling, resident, copying, layout.staging[0], copies, layout.reloads)
            waited = sum(loader.turns * share for loader, share in loads if not loader.is_asynchronous)
            slowdown = 1 + waited * tiling.threads / WARP / copies * (_WAITING_SLOWDOWN - 1)
            seconds = costs.overlapped(*parts) * slowdown + costs.LAUNCH_SECONDS * (1.5 if tiling.splits == 1 else 3)
            yield Estimate(seconds, layout, resident)

    def _copying(self, layout: TileLayout) -> float:
        loading = sum(loader.cycles * share for loader, share in zip(layout.loaders, layout.reloads, strict=True))
        return layout.steps * loading + layout.staging[0]

    def _parts(
        self,
        tiling: Tiling,
        resident: int,
        copying: float,
        staging: float,
        copies: float,
        reloads: Sequence[float] = (1, 1),
    ) -> tuple[float, ...]:
        """Return how long each hardware unit is busy. `copying` and `staging` count first-level cache cycles."""
        problem, chip, pairing = self.problem, self.chip, tiling.pairing
        (m, n), warps = tiling.blocks_per_warp, math.prod(tiling.warps)
        tiles, steps = self._counts(tiling)
        steps, work = ceil_div(steps, tiling.splits), tiles * tiling.splits
        advances = ceil_div(tiling.size(pairing.inner), self.depth)
        wastes = [boxes.waste(problem, access, tiling.block) for access in problem.tensors]
        tile_bytes = [tiling.size(a.modes) * a.dtype.itemsize * w for a, w in zip(problem.tensors, wastes, strict=True)]

        # Cycles for one tile.
        tensor = steps * advances * warps * m * n * BLOCK_ROWS * BLOCK_COLUMNS * self.depth * self.cycles_a_product
        fragments, split = 4 * m + 2 * n, self.method == "SPLIT"
        per_advance = (m + n if self.size == 2 else fragments * (1 + 5 * split * self.parts)) + m * n * (
            3 * self.parts**2 + 4 * self.parts if split else self.parts**2
        )
        issue = steps * (warps * (advances * (per_advance + 4) + 40) + 4 * copies) + warps * (
            12 * m * n * self.parts + 60
        )
        first_level = steps * (advances * warps * fragments * max(1, self.size / 4) + copying) + staging
        loaded = sum(tile_bytes[index] * share for index, share in zip(pairing[:2], reloads, strict=True))
        second_level = (steps * loaded + sum(tile_bytes[2:])) / costs.SECOND_LEVEL_BYTES_PER_CYCLE
        waiting = steps * costs.MEMORY_LATENCY_CYCLES / (tiling.stages - 1)
        waiting += 0 if tiling.persistent else 2 * costs.MEMORY_LATENCY_CYCLES
        alone = 2.5 * issue / warps + max(tensor * 4 / min(warps, 4) / 2, first_level / 2) + 100 * steps

        share = ceil_div(work, chip.multiprocessors) / chip.clock
        uneven = round_up(warps * resident, _SCHEDULERS) / (warps * resident)
        rounds = ceil_div(work, chip.multiprocessors * resident) / chip.clock
        memory = sum(
            problem.nbytes(a) * (1 + (w - 1) * _WASTE_REACHING_MEMORY)
            for a, w in zip(problem.tensors, wastes, strict=True)
        )
        memory += 2 * (tiling.splits > 1) * tiling.splits * problem.nbytes(self.partial.output)
        return (
            memory / chip.rates.bytes_per_second,
            share * tensor * uneven,
            share * issue * uneven / costs.ISSUE_PER_CYCLE,
            share * first_level,
            share * second_level,
            rounds * waiting,
            rounds * alone * _STALLS,
        )
