"""Cutting a problem into tiles that fit a cache, while rereading little and keeping runs of memory long."""

import math
from collections.abc import Iterator, Sequence

from tensorops.base.sizes import ceil_div
from tensorops.problem.problem import Problem

TileShape = tuple[int, ...]

# Starting a run of memory costs about as much as reading this many bytes of it.
_RUN_START_BYTES = 400
_STAYS_CACHED_BYTES = 2**17


class Tiler:
    def __init__(self, problem: Problem) -> None:
        self._extents = problem.extents
        self._tensors = [(access, access.fastest_first, problem.nbytes(access)) for access in problem.tensors]
        self._measured: dict[TileShape, tuple[float, int]] = {}

    def footprint(self, block: TileShape) -> int:
        """Return the bytes that one tile touches."""
        return self._measure(block)[1]

    def traffic(self, block: TileShape) -> float:
        """Return the bytes that all the tiles move, plus a cost for starting each run of memory.

        A small tensor that is not cut stays in the cache, so it counts only once.
        """
        return self._measure(block)[0]

    def _measure(self, block: TileShape) -> tuple[float, int]:
        if block not in self._measured:
            counts = list(map(ceil_div, self._extents, block))
            tiles, traffic, footprint = math.prod(counts), 0.0, 0
            for access, modes, nbytes in self._tensors:
                run = size = access.dtype.itemsize
                pieces = 1
                for mode in modes:
                    if run == size == abs(access.strides[mode]):
                        run *= block[mode]
                    size, pieces = size * block[mode], pieces * counts[mode]
                visits = tiles // pieces if nbytes > _STAYS_CACHED_BYTES or pieces > 1 else 1
                traffic, footprint = traffic + visits * nbytes * (1 + _RUN_START_BYTES / run), footprint + size
            self._measured[block] = traffic, footprint
        return self._measured[block]

    def shrinking(self, block: TileShape, modes: Sequence[int], towards: int | None = None) -> Iterator[TileShape]:
        """Yield `block` and then ever smaller ones. Each step cuts the one of `modes` that adds the least traffic.

        A cut halves its mode, or quarters it while the footprint is far above `towards`.
        """
        while True:
            yield block
            traffic, footprint = self._measure(block)
            parts = 4 if towards and footprint > 8 * towards else 2
            cut = [(*block[:m], ceil_div(block[m], parts), *block[m + 1 :]) for m in modes if block[m] > 1]
            if not cut:
                return
            costs = [(more / traffic - 1) / max(1 - less / footprint, 1e-3) for more, less in map(self._measure, cut)]
            block = cut[costs.index(min(costs))]
