"""Tiles on their way through a GPU: pinned buffers, and a stream each for uploads, launches and downloads."""

from collections.abc import Callable, Sequence

import cupy
import numpy as np
from cupy.cuda import runtime

from tensorops.base.dtypes import BYTE
from tensorops.runtime.cuda.streams import Event, OwnedStream
from tensorops.runtime.device import Device
from tensorops.runtime.staging import Staging, TileBuffer


class GpuStaging(Staging):
    """The GPU's context must be current throughout, except for `wait`."""

    def __init__(self, device: Device) -> None:
        self._device, self._owned = device, [OwnedStream() for _ in range(3)]
        self.stream, self._launches, self._downloads = (stream.handle for stream in self._owned)

    def buffer(self, nbytes: int) -> TileBuffer:
        pinned = cupy.cuda.alloc_pinned_memory(max(nbytes, 1))  # Pinning is slow, and CuPy's pool keeps the pages.
        return TileBuffer(np.frombuffer(pinned, BYTE, nbytes), self._device.hold(nbytes, "tile"))

    def upload(self, buffer: TileBuffer, nbytes: int) -> None:
        self._copy(
            buffer, buffer.block.pointer, buffer.host.ctypes.data, nbytes, runtime.memcpyHostToDevice, self.stream
        )
        buffer.copied.make_stream_wait(self._launches)

    def download(self, buffer: TileBuffer, nbytes: int) -> None:
        host, device = buffer.host.ctypes.data, buffer.block.pointer
        self._copy(buffer, host, device, nbytes, runtime.memcpyDeviceToHost, self._downloads)

    def _copy(self, buffer: TileBuffer, target: int, source: int, nbytes: int, kind: int, stream: int) -> None:
        if buffer.used:
            buffer.used.make_stream_wait(stream)
        runtime.memcpyAsync(target, source, nbytes, kind, stream)
        buffer.copied = Event(stream)

    def launch(self, work: Callable[[int], object], buffers: Sequence[TileBuffer]) -> None:
        work(self._launches)
        ended = Event(self._launches)
        for buffer in buffers:
            buffer.used = ended

    def wait(self, buffer: TileBuffer) -> None:
        if buffer.copied:
            with self._device.despite_captures():
                buffer.copied.wait()

    def finish(self) -> None:
        for stream in self._owned:
            Event(stream.handle).wait()
