"""Launching one plan again and again on one stream, for a framework that keeps the arrays alive and in order."""

from functools import lru_cache
from typing import Any

from tensorops.runtime.arrays import Library
from tensorops.runtime.cuda.handles import when_dropped
from tensorops.runtime.cuda.streams import DEFAULT, Event, is_capturing
from tensorops.runtime.executable import Executable, Scalars

_LAUNCHES_KEPT = 64
"""One plan may serve each layer of a model, and a memory pool hands out the same blocks again."""


class GpuRelaunch:
    """See `Device.relaunching`. The GPU's context must be current when it is made."""

    def __init__(self, gpu: Any, executable: Executable, library: Library, stream: int) -> None:
        self._gpu, self._library, self._stream, self._nbytes = gpu, library, stream, executable.workspace_bytes
        self._launcher = lru_cache(_LAUNCHES_KEPT)(executable.launcher)
        # A plan's memory is freed in the order of the default stream, so only another stream needs an event.
        self._last = None if stream == DEFAULT else Event(stream)
        if self._last:
            when_dropped(self, _wait, self._last, executable)

    def __call__(self, pointers: tuple[int, ...], scalars: Scalars) -> bool:
        gpu, stream, address = self._gpu, self._stream, 0
        if not gpu.is_current() or (stream and is_capturing(stream)):
            return False
        if self._nbytes:
            try:
                _workspace, address = self._library.scratch_on(stream, self._nbytes, gpu.index)
            except MemoryError:
                return False
        try:
            self._launcher(pointers, scalars, address, stream)()
        finally:
            if self._last:
                self._last.move_to_end_of(stream)
        return True


def _wait(event: Event, _kept_alive: object) -> None:
    event.wait()
