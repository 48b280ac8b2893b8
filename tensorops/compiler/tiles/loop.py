"""The loop over one node's tiles. The next tile is read, and the last is written, while the device computes."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from tensorops.base.layout import HOST, Layout, packed_layout
from tensorops.compiler.tiles.plans import TilePlan
from tensorops.compiler.tiles.search import TiledArray
from tensorops.compiler.tiles.sources import MemorySource, OffsetSource, SourceView
from tensorops.engines.cpu.threads import despite_interrupts
from tensorops.runtime.device import Device
from tensorops.runtime.executable import Executable, Scalars
from tensorops.runtime.staging import Background, Staging, TileBuffer

_LEAST_BYTES_AHEAD = 2**23
"""A smaller tile is copied too soon to repay the start of a thread."""


class _Lane:
    """One array's way to or from the device. A staged one has two buffers, which its tiles take in turns."""

    def __init__(
        self, array: TiledArray, source: Any, offset: int, moves: Sequence[tuple[int, int]], plan: TilePlan
    ) -> None:
        """`moves` gives each mode's stride."""
        self._array, self._source, self._offset, self._lengths = array, source, offset, plan.lengths
        self._moves = [(mode, stride) for mode, stride in moves if stride and mode in plan.counts]
        self.buffers: list[TileBuffer] = []
        """The one in use comes first."""
        self._held: dict[TileBuffer, tuple[int, Layout]] = {}
        self._reading: Background | None = None

    def allocate(self, staging: Staging) -> None:
        if self._array.is_staged:
            nbytes = self._stored(self._lengths).nbytes
            self.buffers = [staging.buffer(nbytes) for _ in range(1 + bool(self._moves))]

    def _stored(self, lengths: Sequence[int]) -> Layout:
        tile = self._array.tile(lengths)
        return tile._replace(shape=tile.stored_shape)

    def _tile(self, starts: Mapping[int, int], lengths: Sequence[int]) -> tuple[int, Layout]:
        return self._offset + sum([starts[mode] * stride for mode, stride in self._moves]), self._stored(lengths)

    def go_to(self, starts: Mapping[int, int], lengths: Sequence[int], staging: Staging, is_result: bool) -> int:
        """Return the tile's address on the device, once an operand's is on its way there."""
        tile = self._tile(starts, lengths)
        if not self.buffers:
            return int(self._source.block.pointer + tile[0])
        if self._held.get(self.buffers[0]) != tile:
            self.buffers.reverse()
            staging.wait(buffer := self.buffers[0])
            if is_result:
                self._write(buffer)
            elif tile[1].nbytes:
                if not self.finish_reading():
                    self._source.read(*tile, _view(buffer, tile[1]))
                staging.upload(buffer, tile[1].nbytes)
            self._held[buffer] = tile
        return self.buffers[0].block.pointer

    def read_ahead(self, starts: Mapping[int, int], lengths: Sequence[int], staging: Staging) -> None:
        """Copy the next tile from memory on other threads, while this one writes the last result and launches."""
        if len(self.buffers) < 2 or self._reading or not isinstance(self._source, MemorySource):
            return
        tile, (current, buffer) = self._tile(starts, lengths), self.buffers
        if tile != self._held[current] and tile[1].nbytes >= _LEAST_BYTES_AHEAD:
            staging.wait(buffer)
            self._reading = Background(lambda _: self._source.read(*tile, _view(buffer, tile[1])))

    def finish_reading(self) -> bool:
        """Wait for the tile that is being read ahead, and return whether there was one."""
        if reading := self._reading:
            reading.wait()
            self._reading = None
        return bool(reading)

    def download(self, staging: Staging) -> None:
        for buffer in self.buffers[:1]:
            staging.download(buffer, self._held[buffer][1].nbytes)

    def drain(self, staging: Staging) -> None:
        for buffer in reversed(self.buffers):
            staging.wait(buffer)
            self._write(buffer)

    def _write(self, buffer: TileBuffer) -> None:
        if tile := self._held.pop(buffer, None):
            self._source.write(*tile, _view(buffer, tile[1]))


def _view(buffer: TileBuffer, tile: Layout) -> np.ndarray:
    packed = tile.repacked(HOST)
    return np.ndarray(packed.shape, packed.dtype, buffer.host, 0, packed.strides)


def run_tiles(
    plan: TilePlan,
    views: Sequence[SourceView],
    scalars: Scalars,
    device: Device,
    staging: Staging,
    report: Callable[[], None],
) -> None:
    """Return once the result is complete. `views` are the operands and then the result."""

    def lane_for(array: TiledArray, view: SourceView) -> _Lane:
        return _Lane(array, view.source, view.offset, list(zip(array.modes, array.layout.strides, strict=True)), plan)

    shared: dict[object, _Lane] = {}  # An array that is given twice with the same modes is read once.
    operands, result = [], lane_for(plan.arrays[-1], views[-1])
    for array, view in zip(plan.arrays[:-1], views[:-1], strict=True):
        place = view.source.block.pointer if isinstance(view.source, MemorySource) else id(view.source.array)
        operands.append(shared.setdefault((place, view.offset, array), lane_for(array, view)))
    for position in plan.positions:
        offsets = TiledArray((), packed_layout((), position.dtype, HOST), True, False, ())
        operands.append(_Lane(offsets, OffsetSource(), 0, list(enumerate(position.steps)), plan))
    lanes = [*operands, result]
    for lane in dict.fromkeys(lanes):
        lane.allocate(staging)
    sums, workspace = device.hold(plan.sum_bytes, "sum of tiles"), device.hold(plan.workspace_bytes, "workspace")

    def launch(
        executables: Sequence[Executable], pointers: list[int], stream: int, _keep_alive: object = lanes
    ) -> None:
        pointers += [sums.pointer + offset for offset in plan.sum_offsets]
        for executable in executables:
            executable.launcher(pointers, scalars, workspace.pointer, stream)()

    def place_of(corner: Sequence[int]) -> tuple[dict[int, int], tuple[int, ...]]:
        starts = dict(zip(plan.counts, corner, strict=True))
        return starts, tuple([min(plan.lengths[mode], plan.extents[mode] - start) for mode, start in starts.items()])

    corners = itertools.product(*(range(0, plan.extents[mode], plan.lengths[mode]) for mode in plan.counts))
    places, later = itertools.tee(map(place_of, corners))
    next(later, None)
    try:
        for number, (starts, shape) in enumerate(places):
            next_starts, next_shape = next(later, (starts, shape))
            body, lengths, term = plan.bodies[shape], plan.lengths_of(shape), number % plan.terms
            pointers = [lane.go_to(starts, lengths, staging, False) for lane in operands]
            for lane in operands:
                lane.read_ahead(next_starts, plan.lengths_of(next_shape), staging)
            pointers.append(result.go_to(starts, lengths, staging, True))
            is_last = term == plan.terms - 1
            executables = [*(body.later if term else body.first), *(body.finish if is_last else ())]
            staging.launch(partial(launch, executables, pointers), [one for lane in lanes for one in lane.buffers[:1]])
            if is_last:
                result.download(staging)
            report()
        result.drain(staging)
    finally:
        with ExitStack() as waits:
            waits.callback(staging.finish)
            for lane in operands:  # Those threads read through raw pointers into the caller's arrays.
                waits.callback(despite_interrupts, lane.finish_reading)
