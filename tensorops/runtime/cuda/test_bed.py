"""Scratch tensors and a stopwatch on a GPU."""

from collections.abc import Sequence
from typing import Self

import cupy
from cupy.cuda import runtime

from tensorops.base.dtypes import DType
from tensorops.base.errors import OutOfMemoryError
from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import round_up
from tensorops.runtime.cuda.graphs import repeating
from tensorops.runtime.cuda.streams import DriverMemory, Event, OwnedStream
from tensorops.runtime.executable import Executable, Launch, Scalars
from tensorops.runtime.host import sample_bytes


class GpuTestBed:
    """A `TestBed` on a GPU. It allocates from the driver, so that nothing stays cached in CuPy's pool."""

    def __init__(self, tensors: Sequence[tuple[DType, tuple[int, int]]], memory: DriverMemory) -> None:
        self._tensors, self._memory = tensors, memory
        self._stream = OwnedStream(urgent=True)  # High priority, so that other work disturbs the timings less.
        self._allocated: list[int] = []
        self._workspace = self._workspace_bytes = 0
        self._start, self._stop = (cupy.cuda.Event(block=True) for _ in range(2))

    def __enter__(self) -> Self:
        try:
            self._pointers = [self._filled(dtype, *span) for dtype, span in self._tensors]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for pointer in list(self._allocated):
            self._free(pointer)
        Event(self._stream.handle).wait()

    def _allocate(self, nbytes: int) -> int:
        pointer = self._memory.allocate(nbytes, self._stream.handle, "tuning's scratch does not fit")
        self._allocated.append(pointer)
        return pointer

    def _filled(self, dtype: DType, low: int, high: int) -> int:
        lead = round_up(-low, FULL_ALIGNMENT)
        nbytes, stream = lead + high, self._stream.handle
        pointer, sample = self._allocate(nbytes), sample_bytes(dtype, nbytes)
        filled = min(nbytes, sample.size)
        runtime.memcpyAsync(pointer, sample.ctypes.data, filled, runtime.memcpyHostToDevice, stream)
        while filled < nbytes:
            more = min(filled, nbytes - filled)
            runtime.memcpyAsync(pointer + filled, pointer, more, runtime.memcpyDeviceToDevice, stream)
            filled += more
        return pointer + lead

    def launcher(self, executable: Executable, scalars: Scalars) -> Launch:
        if executable.workspace_bytes > self._workspace_bytes:
            try:
                self._resize_workspace(executable.workspace_bytes)
            except OutOfMemoryError:
                self._resize_workspace(self._workspace_bytes)
                raise

        def launch() -> None:  # Read the workspace's address late, as a later candidate may have moved it.
            with repeating():
                executable.launcher(self._pointers, scalars, self._workspace, self._stream.handle)()

        return launch

    def _resize_workspace(self, nbytes: int) -> None:
        """All the candidates share one block, so that tuning keeps within the workspace limit."""
        if self._workspace:
            self._free(self._workspace)
            self._workspace = 0
        if nbytes:
            self._workspace, self._workspace_bytes = self._allocate(nbytes), nbytes

    def _free(self, pointer: int) -> None:
        self._allocated.remove(pointer)
        self._memory.free(pointer, self._stream.handle)

    def seconds(self, launch: Launch, repeats: int) -> float:
        if repeats > 1:
            launch()  # The GPU would otherwise wait for the host at first, and longest for the libraries' calls.
        runtime.eventRecord(self._start.ptr, self._stream.handle)
        for _ in range(repeats):
            launch()
        runtime.eventRecord(self._stop.ptr, self._stream.handle)
        self._stop.synchronize()
        return float(cupy.cuda.get_elapsed_time(self._start, self._stop)) / 1e3 / repeats
