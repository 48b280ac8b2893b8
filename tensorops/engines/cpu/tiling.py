"""Cutting a problem into tiles that fit a cache, while rereading little and keeping runs of memory long."""

import math
from collections.abc import Iterator, Sequence

from tensorops.problem.layout import slowest_first
from tensorops.problem.problem import Problem
from tensorops.problem.sizes import ceil_div

Block = tuple[int, ...]

# Starting a run of memory costs about as much as reading this many bytes of it.
_RUN_START_BYTES = 400
_STAYS_CACHED_BYTES = 2**17


def tile_count(problem: Problem, block: Block, modes: Sequence[int]) -> int:
    return math.prod(ceil_div(problem.extents[mode], block[mode]) for mode in modes)


class Tiler:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._tensors = [
            (access, [mode for mode in reversed(slowest_first(access.strides)) if access.strides[mode]])
            for access in problem.tensors
        ]

    def footprint(self, block: Block) -> int:
        return sum(access.dtype.itemsize * math.prod(block[mode] for mode in modes) for access, modes in self._tensors)

    def traffic(self, block: Block) -> float:
        """The bytes that all the tiles move, with a charge for each run. A small, uncut tensor is read once."""
        extents, total = self._problem.extents, 0.0
        for access, modes in self._tensors:
            run = access.dtype.itemsize
            for mode in modes:
                if abs(access.strides[mode]) != run:
                    break
                run *= block[mode]
            visits = 1
            if self._problem.nbytes(access) > _STAYS_CACHED_BYTES or any(block[m] < extents[m] for m in modes):
                visits = tile_count(self._problem, block, [mode for mode in range(len(block)) if mode not in modes])
            total += visits * self._problem.nbytes(access) * (1 + _RUN_START_BYTES / run)
        return total

    def shrinking(self, block: Block, modes: Sequence[int]) -> Iterator[Block]:
        """`block`, and then ever smaller ones, each with the one of `modes` halved that costs least."""
        while True:
            yield block
            halved = [(*block[:m], ceil_div(block[m], 2), *block[m + 1 :]) for m in modes if block[m] > 1]
            if not halved:
                return
            traffic, footprint = self.traffic(block), self.footprint(block)
            block = min(
                halved,
                key=lambda new: (self.traffic(new) / traffic - 1) / max(1 - self.footprint(new) / footprint, 1e-3),
            )
