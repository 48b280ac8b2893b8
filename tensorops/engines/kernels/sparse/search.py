"""The variants of the sparse kernels, how each divides a step's jobs, and what that is expected to cost."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.base.options import Engine, Precision
from tensorops.engines.decision import Decision, Request
from tensorops.engines.kernels import costs
from tensorops.engines.kernels.direct import WARP
from tensorops.engines.kernels.sparse.jobs import BlockJobs, jobs_of
from tensorops.problem.blocks import BlockProblem
from tensorops.runtime.device import Chip

FAMILY = "sparse"
THREADS, STAGES = 128, 3
FIRST_TENSOR_CORE_ARCHITECTURE = 80

_RESERVED_SHARED_BYTES = 1024
_MOST_TILES = 2**24
_MOST_SPLITS, _MOST_SPLIT_BYTES = 2048, 2**25
_WIDEST_SPARE_TEAM = 8
"""Lanes that share a sum only to fill the GPU leave each row's neighbours enough lanes to use a whole sector."""

# In cycles. A turn is one round of loads by one warp, and a step multiplies one stage of a tile.
_START_LATENCY, _PRODUCT_LATENCY, _TURN_LATENCY, _STEP_LATENCY = 1500, 500, 700, 350
_TURN_CYCLES, _TILE_CYCLES, _PRODUCT_CYCLES = 64, 200, 100
_SHARE_OF_PEAK, _SHARE_OF_PEAK_IF_PLAIN = 0.8, 0.4


class SparseKernel(NamedTuple):
    """One kernel. A direct one gives each thread a box of this size, and a tiled one gives it to a thread block."""

    is_tiled: bool
    rows: int
    columns: int
    depth: int
    """The terms that it loads at once."""
    resident: int
    """How many thread blocks its registers let a multiprocessor hold."""

    @property
    def method(self) -> str:
        return "tiled" if self.is_tiled else "direct"

    @property
    def kernel(self) -> str:
        return f"{self.method}_{self.rows}x{self.columns}x{self.depth}"

    def shared_bytes(self, dtype: DType) -> int:
        """A tile's stages, and the offsets of its rows, its columns and its terms."""
        lines = self.rows + self.columns
        return (STAGES * lines * (self.depth + 4) * dtype.itemsize + 8 * (lines + 2 * THREADS)) * self.is_tiled


class SparseChoice(NamedTuple):
    """A decision's configuration."""

    variant: SparseKernel
    splits: int
    """Each sum is computed in so many parts, which a second launch adds."""


@cache
def variants(dtype: DType) -> Sequence[SparseKernel]:
    if dtype.kind == "c":
        direct, tiles = 2, [(32, 32, 4), (64, 64, 2)]
    else:
        direct, tiles = 4, [(32, 32, 4), (64, 64, 3), (128, 64, 2)]
    depth = min(16, costs.LINE // dtype.itemsize)
    return [
        SparseKernel(False, 4, direct, 1, 4),
        SparseKernel(False, 1, direct, 4, 4),
        *(SparseKernel(True, rows, columns, depth, resident) for rows, columns, resident in tiles),
    ]


def uses_tensor_cores(dtype: DType, request: Request) -> bool:
    """They multiply in double precision, which on a card for data centres is as fast as single precision without."""
    widens = request.chip.double_slowdown <= 2 and request.options.precision is not Precision.STRICT
    is_double = dtypes.real_part(dtype) == dtypes.FLOAT64
    return request.chip.architecture >= FIRST_TENSOR_CORE_ARCHITECTURE and (is_double or widens)


def tile_counts(jobs: BlockJobs, variant: SparseKernel) -> np.ndarray:
    rows, columns = jobs.volume(jobs.rows), jobs.volume(jobs.columns)
    return jobs.volume(jobs.batch) * (-rows // variant.rows) * (-columns // variant.columns)


def teams_and_boxes(jobs: BlockJobs, variant: SparseKernel, chip: Chip) -> tuple[np.ndarray, np.ndarray]:
    """For each job of a direct kernel, the logarithm of the lanes that share a sum, and the boxes of a whole warp."""
    lines, groups = jobs.volume(jobs.lines) / variant.rows, -(-jobs.volume(jobs.columns) // variant.columns)
    spare = chip.multiprocessors * variant.resident * THREADS / max(1, lines @ groups)
    wanted = np.maximum(WARP if jobs.reads_along_inner else min(spare, _WIDEST_SPARE_TEAM), WARP / lines)
    useful = jobs.terms / (np.maximum(jobs.counts, 1) * max(2, variant.depth))
    bits = np.log2(np.minimum(np.maximum(np.minimum(wanted, useful), 1), WARP)).astype(np.int64)
    return bits, np.ceil(lines / (WARP >> bits)).astype(np.int64) * groups


def decisions(problem: BlockProblem, request: Request, workspace_limit: int) -> Iterator[Decision]:
    """None counts as compiling, since the first step of a dtype compiles for all the others."""
    jobs, chip, dtype = jobs_of(problem.table), request.chip, problem.dtype
    result_bytes, work = problem.nbytes(problem.output), np.array([jobs.terms, jobs.counts, np.ones(len(jobs.terms))])
    most_splits = min(_MOST_SPLITS, min(workspace_limit, _MOST_SPLIT_BYTES) // result_bytes)
    launch, moving = costs.LAUNCH_SECONDS * chip.clock, problem.traffic / chip.rates.bytes_per_second * chip.clock
    for variant in variants(dtype):
        name = f"{FAMILY} {variant.kernel.replace('_', ' ')}"
        if request.wanted not in (None, name):
            continue
        if not variant.is_tiled:
            busy, longest = _direct_cycles(jobs, variant, dtype, chip)
        elif len(problem.inputs) == 2 and variant.shared_bytes(dtype) + _RESERVED_SHARED_BYTES <= chip.shared_bytes:
            busy, longest = _tiled_cycles(jobs, work, variant, dtype, request)
        else:
            continue
        busy = math.hypot(busy / chip.multiprocessors, moving)
        splits = max(1, min(most_splits, int(longest / max(busy / 2, _START_LATENCY))))
        adding = launch + _START_LATENCY + 2 * splits * result_bytes * moving / problem.traffic
        cycles, splits = min((math.hypot(busy, longest), 1), (math.hypot(busy, longest / splits) + adding, splits))
        if cycles < math.inf:
            seconds = (launch + _START_LATENCY + cycles) / chip.clock
            yield Decision(Engine.KERNELS, FAMILY, SparseChoice(variant, splits), name, seconds)


def _direct_cycles(jobs: BlockJobs, variant: SparseKernel, dtype: DType, chip: Chip) -> tuple[float, float]:
    """The cycles that all items keep a multiprocessor busy, and the latency of the longest item."""
    bits, boxes = teams_and_boxes(jobs, variant, chip)
    turns = jobs.terms / (variant.depth << bits) + jobs.counts
    arithmetic = variant.rows * variant.columns * variant.depth * costs.arithmetic_slots(dtype, chip) / 4
    busy = boxes @ (turns + 2) * max(_TURN_CYCLES, arithmetic)
    return float(busy), float(turns.max(initial=0)) * _TURN_LATENCY


def _tiled_cycles(
    jobs: BlockJobs, work: np.ndarray, variant: SparseKernel, dtype: DType, request: Request
) -> tuple[float, float]:
    """The rows of `work` hold each job's terms, its products, and 1. A tile's costs are linear in those."""
    chip, (terms, products, tiles) = request.chip, work.dot(tile_counts(jobs, variant)).tolist()
    if tiles > _MOST_TILES:
        return math.inf, 0
    if uses_tensor_cores(dtype, request):
        flops = chip.rates.matrix_flops[dtypes.FLOAT64] * _SHARE_OF_PEAK
    else:
        flops = chip.rates.matrix_flops[dtype] * _SHARE_OF_PEAK_IF_PLAIN
    area, moving = variant.rows * variant.columns, dtype.itemsize / costs.SECOND_LEVEL_BYTES_PER_CYCLE
    multiplying = area * (8 if dtype.kind == "c" else 2) * chip.clock * chip.multiprocessors / flops
    step = variant.depth * max(multiplying, (variant.rows + variant.columns) * moving)
    busy = (terms / variant.depth + products / 2) * step + products * _PRODUCT_CYCLES
    latency = max(step, _STEP_LATENCY)
    longest = np.dot((latency / variant.depth, latency / 2 + _PRODUCT_LATENCY, 0), work).max(initial=0)
    return busy + tiles * (_TILE_CYCLES + area * moving), float(longest)
