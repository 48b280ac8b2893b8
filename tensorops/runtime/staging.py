"""Bringing tiles to a device and back, while it computes others."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorops.base.forking import thread_pool
from tensorops.runtime.device import Block, Device

_POOL_THREADS = 32


@dataclass(eq=False)
class TileBuffer:
    """Room for one tile, as bytes on the host and as a block on the device. On the CPU those are the same memory."""

    host: np.ndarray
    block: Block
    used: Any = None
    """Marks the end of the last launch that uses the block."""
    copied: Any = None
    """Marks the end of the last copy between the two."""


class Staging(ABC):
    """The calling thread reads and writes the tiles, since it may hold h5py's lock. The device works meanwhile."""

    stream = 0
    """A stream that may be waited for without stalling the device."""

    @abstractmethod
    def buffer(self, nbytes: int) -> TileBuffer: ...

    @abstractmethod
    def launch(self, work: Callable[[int], object], buffers: Sequence[TileBuffer]) -> None:
        """Start `work`, which takes a stream, after the earlier work and the uploads so far."""

    @abstractmethod
    def wait(self, buffer: TileBuffer) -> None:
        """Wait until the host may read or overwrite its side of the buffer."""

    @abstractmethod
    def finish(self) -> None:
        """Wait for everything."""

    def upload(self, buffer: TileBuffer, nbytes: int) -> None:  # noqa: B027
        """Start the copy to the device."""

    def download(self, buffer: TileBuffer, nbytes: int) -> None:  # noqa: B027
        """Start the copy to the host, after the launch that writes the buffer."""


class HostStaging(Staging):
    """Another thread computes one tile at a time."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._last: Future[object] | None = None

    def buffer(self, nbytes: int) -> TileBuffer:
        block = self._device.hold(nbytes, "tile")
        return TileBuffer(np.asarray(block.owner), block)

    def launch(self, work: Callable[[int], object], buffers: Sequence[TileBuffer]) -> None:
        self.finish()
        try:
            self._last = thread_pool("tiles", _POOL_THREADS).submit(work, 0)
        except RuntimeError:  # Pools take no work once the main thread has ended.
            work(0)
        for buffer in buffers:
            buffer.used = self._last

    def wait(self, buffer: TileBuffer) -> None:
        if buffer.used:
            buffer.used.result()

    def finish(self) -> None:
        if last := self._last:
            wait([last])
            self._last = None
            last.result()
