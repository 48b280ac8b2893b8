"""The loop over one node's tiles. The next tile is read, and the last is written, while the device computes."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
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

Place = tuple[dict[int, int], tuple[int, ...]]
"""Where a tile starts along each mode that is cut, and its length along each."""


def _places(plan: TilePlan) -> Iterator[Place]:
    for corner in itertools.product(*(range(0, plan.extents[mode], plan.lengths[mode]) for mode in plan.counts)):
        starts = dict(zip(plan.counts, corner, strict=True))
        yield starts, tuple([min(plan.lengths[mode], plan.extents[mode] - start) for mode, start in starts.items()])


class _Lane:
    """One array's way to or from the device. A staged one has two buffers, which its tiles take in turns."""

    def __init__(
        self, array: TiledArray, source: Any, offset: int, moves: Sequence[tuple[int, int]], plan: TilePlan
    ) -> None:
        """`moves` gives each mode's stride."""
        self._array, self._source, self._offset, self._plan = array, source, offset, plan
        self._moves = [(mode, stride) for mode, stride in moves if stride and mode in plan.counts]
        self.buffers: list[TileBuffer] = []
        """The one in use comes first."""
        self._held: dict[TileBuffer, tuple[int, Layout]] = {}
        self._readers: dict[TileBuffer, Background] = {}
        self._later: Iterator[Place] = iter(())
        """The places that have not been read ahead."""

    def allocate(self, staging: Staging) -> None:
        if self._array.is_staged:
            nbytes = self._stored(self._plan.lengths).nbytes
            self.buffers = [staging.buffer(nbytes) for _ in range(1 + bool(self._moves))]
            if self._moves and nbytes >= _LEAST_BYTES_AHEAD and isinstance(self._source, MemorySource):
                self._later = _places(self._plan)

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
            buffer = self.buffers[0]
            if is_result:
                staging.wait(buffer)
                self._write(buffer)
            elif tile[1].nbytes:
                self._read_ahead(tile, staging)
                if not self._finish_reading(buffer):
                    self._read(tile, buffer, staging)
                staging.upload(buffer, tile[1].nbytes)
            self._held[buffer] = tile
        return self.buffers[0].block.pointer

    def _read(self, tile: tuple[int, Layout], buffer: TileBuffer, staging: Staging) -> None:
        staging.wait(buffer)
        self._source.read(*tile, _view(buffer, tile[1]))

    def _read_ahead(self, present: tuple[int, Layout], staging: Staging) -> None:
        """Start on the next tile before the present one is complete, so that the copying threads never run dry."""
        for starts, shape in self._later:
            if (tile := self._tile(starts, self._plan.lengths_of(shape))) != present:
                buffer = self.buffers[1]
                self._readers[buffer] = Background(lambda _: self._read(tile, buffer, staging))  # noqa: B023
                return

    def _finish_reading(self, buffer: TileBuffer) -> bool:
        """Wait for a tile that is being read ahead into the buffer, and return whether there was one."""
        if reader := self._readers.get(buffer):
            reader.wait()
            del self._readers[buffer]
        return bool(reader)

    def finish_reading(self) -> None:
        for buffer in self.buffers:
            self._finish_reading(buffer)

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

    try:
        for number, (starts, shape) in enumerate(_places(plan)):
            body, lengths, term = plan.bodies[shape], plan.lengths_of(shape), number % plan.terms
            pointers = [lane.go_to(starts, lengths, staging, False) for lane in operands]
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
