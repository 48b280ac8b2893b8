"""Choosing the tiles of one node, so that they fit in memory and the fewest bytes move."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorops.base.layout import FULL_ALIGNMENT, Layout, slowest_first
from tensorops.base.sizes import ceil_div, round_up

_BEAM = 6
_REPEATING_THE_LARGEST = 4
"""The largest array moves only once, unless that would cost this many times as much."""
_FILE_RUN_BYTES, _MEMORY_RUN_BYTES = 2**14, 2**8
"""A contiguous run of this length is read at half the full rate."""
_TILES_A_PLAN = 20
"""Each shape of tile is planned, which takes as long as starting this many tiles."""

Lengths = tuple[int, ...]


class TiledArray(NamedTuple):
    """An operand or the result of a node."""

    modes: tuple[int, ...]
    layout: Layout
    is_staged: bool
    """Whether its tiles are copied, because the device cannot address it."""
    is_file: bool
    chunks: tuple[int, ...]

    @property
    def axes(self) -> list[int]:
        """Those along which it varies, from the slowest to the fastest."""
        return [axis for axis in slowest_first(self.layout.strides) if self.layout.stored_shape[axis] != 1]

    def tile(self, lengths: Sequence[int]) -> Layout:
        shape = tuple(min(extent, lengths[mode]) for mode, extent in zip(self.modes, self.layout.shape, strict=True))
        return self.layout._replace(shape=shape)


class TileCosts(NamedTuple):
    """In bytes moved to the device."""

    tile: float
    local_byte: float
    """A byte that a launch reads from the device's own memory."""


ON_HOST, ON_GPU = TileCosts(2**20, 0.25), TileCosts(2**23, 0.02)


class TileSearch:
    """The last array is the result. A sum that is cut takes `total_bytes` for each element of the result's tile."""

    def __init__(
        self, arrays: Sequence[TiledArray], extents: Sequence[int], total_bytes: int, costs: TileCosts, in_parts: bool
    ) -> None:
        """With `in_parts`, even a sum that is not cut takes those bytes."""
        self._arrays, self._extents, self._costs = [(array, array.axes) for array in arrays], extents, costs
        self._kept, self._total_bytes, self._in_parts = arrays[-1].modes, total_bytes, in_parts
        moving = [array for array in arrays if array.is_staged or array.is_file]
        moving.sort(key=lambda array: -math.prod(array.layout.stored_shape) * array.layout.dtype.itemsize)
        self._largest = moving[0] if moving else None
        modes = dict.fromkeys(array.modes[axis] for array in (*moving, arrays[-1]) for axis in array.axes)
        self.order = sorted((mode for mode in modes if extents[mode] > 1), key=lambda mode: mode not in self._kept)
        """The loops, from the outermost. Tiles that add up to one part of the result follow each other."""
        self._chunks = {
            mode: chunk for array in moving[::-1] for mode, chunk in zip(array.modes, array.chunks, strict=False)
        }

    def best(self, room: float) -> Lengths:
        """The length of each mode's ranges. If nothing fits, the tiles are the smallest that were found."""
        level = [tuple(self._extents)]
        seen = {level[0]: self.judge(level[0])}

        def quickest() -> Lengths:
            return min(seen, key=lambda lengths: (max(seen[lengths][1], room), seen[lengths][0]))

        while level:
            before = quickest()
            found = {self._halved(one, mode) for one in level for mode in self.order if one[mode] > 1} - seen.keys()
            seen |= {lengths: self.judge(lengths) for lengths in sorted(found)}
            # Halving the memory is worth up to twice the traffic.
            level = sorted(found, key=lambda one: (seen[one][0] * max(seen[one][1], room), one))[:_BEAM]
            if quickest() == before and seen[before][1] <= room:
                break
        return quickest()

    def _halved(self, lengths: Lengths, mode: int) -> Lengths:
        """Ranges hold whole chunks for as long as they can. Without chunks, long ones keep their rows aligned."""
        length, half = lengths[mode], ceil_div(lengths[mode], 2)
        unit = self._chunks.get(mode, 1)
        unit = unit if 1 < unit < length else 16 if half >= 256 else 1
        return (*lengths[:mode], round_up(half, unit), *lengths[mode + 1 :])

    def judge(self, lengths: Lengths) -> tuple[float, int]:
        """The cost, and the bytes of memory that the tiles take."""
        extents, costs = self._extents, self._costs
        counts = {mode: ceil_div(extents[mode], lengths[mode]) for mode in self.order if lengths[mode] < extents[mode]}
        tiles, ragged = math.prod(counts.values()), sum(extents[mode] % lengths[mode] > 0 for mode in counts)
        cost, memory, penalty = costs.tile * (tiles + _TILES_A_PLAN * (2**ragged - 1)), 0, 1
        for array, axes in self._arrays:
            modes, itemsize = [array.modes[axis] for axis in axes], array.layout.dtype.itemsize
            mean = itemsize * math.prod([extents[mode] / counts.get(mode, 1) for mode in modes])
            cost += tiles * mean * costs.local_byte
            if array.is_staged or array.is_file:
                loops = list(counts)
                while loops and loops[-1] not in modes:  # Its tile stays while only the inner loops move.
                    loops.pop()
                visits = math.prod([counts[mode] for mode in loops])
                cost += visits * mean * self._slowdown(array, axes, lengths)
                # One tile is filled while another is used. Chunks are decoded into further copies.
                copies = min(visits, 2) + 2 * bool(array.chunks)
                memory += copies * round_up(itemsize * math.prod([lengths[mode] for mode in modes]), FULL_ALIGNMENT)
                if array is self._largest and not set(modes).issuperset(loops):
                    penalty = _REPEATING_THE_LARGEST
        if self._in_parts or not set(self._kept).issuperset(counts):
            totals = self._total_bytes * math.prod([lengths[mode] for mode in self._kept])
            cost, memory = cost + 2 * tiles * totals * costs.local_byte, memory + totals + 2 * FULL_ALIGNMENT
        return (cost + memory / 2) * penalty, memory  # Nothing overlaps the reading of the first tiles.

    def _slowdown(self, array: TiledArray, axes: Sequence[int], lengths: Lengths) -> float:
        """A chunk is read whole for any part of it, and without chunks each contiguous run is sought."""
        slowdown, run = 1.0, array.layout.dtype.itemsize
        for axis in reversed(axes):
            length, extent = lengths[array.modes[axis]], array.layout.shape[axis]
            run *= max(length, 1)
            if length < extent and not array.chunks:
                return 1 + (_FILE_RUN_BYTES if array.is_file else _MEMORY_RUN_BYTES) / run
            if length < extent:
                chunk = min(array.chunks[axis], extent)
                slowdown *= (length + chunk - math.gcd(length, chunk)) / length
        return slowdown
