"""Bringing tiles to a device and back, while it computes others."""

import _thread
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorops.runtime.device import Block, Device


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
    """The calling thread reads and writes datasets, since it may hold h5py's lock. The device works meanwhile."""

    stream = 0
    """A stream that may be waited for without stalling the device."""

    @abstractmethod
    def buffer(self, nbytes: int) -> TileBuffer: ...

    @abstractmethod
    def launch(self, work: Callable[[int], object], buffers: Sequence[TileBuffer]) -> None:
        """Start `work`, which takes a stream, after the earlier work and the uploads so far."""

    @abstractmethod
    def wait(self, buffer: TileBuffer) -> None:
        """Wait until the host may read or overwrite its side of the buffer. Any thread may do so."""

    @abstractmethod
    def finish(self) -> None:
        """Wait for everything."""

    def upload(self, buffer: TileBuffer, nbytes: int) -> None:  # noqa: B027
        """Start the copy to the device."""

    def download(self, buffer: TileBuffer, nbytes: int) -> None:  # noqa: B027
        """Start the copy to the host, after the launch that writes the buffer."""


class Background:
    """Work on a thread of its own. An interrupt could leave a `Future` locked for good, but not a plain lock."""

    def __init__(self, work: Callable[[int], object]) -> None:
        self._running, self._errors = _thread.allocate_lock(), list[BaseException]()
        self._work = [work]
        self._running.acquire()
        try:
            _thread.start_new_thread(self._run, ())
        except RuntimeError:  # No thread can start once the main thread has ended.
            self._run()

    def _run(self) -> None:
        try:
            self._work.pop()(0)  # It holds the buffers, which must be free when the wait ends.
        except BaseException as error:
            self._errors.append(error)
        finally:
            self._running.release()

    def wait(self) -> None:
        with self._running:
            if self._errors:
                raise self._errors.pop()


class HostStaging(Staging):
    """Another thread computes one tile at a time."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._last: Background | None = None

    def buffer(self, nbytes: int) -> TileBuffer:
        block = self._device.hold(nbytes, "tile")
        return TileBuffer(np.asarray(block.owner), block)

    def launch(self, work: Callable[[int], object], buffers: Sequence[TileBuffer]) -> None:
        self.finish()
        if not buffers:  # Nothing is read or written meanwhile.
            work(0)
            return
        self._last = Background(work)
        for buffer in buffers:
            buffer.used = self._last

    def wait(self, buffer: TileBuffer) -> None:
        if buffer.used:
            buffer.used.wait()

    def finish(self) -> None:
        if self._last:
            self._last.wait()
