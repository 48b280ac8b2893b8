"""A CUDA device: launching in stream order, with every array alive until its work has ended."""

import math
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import cupy
from cupy.cuda import driver, runtime

from tensorops.problem import dtypes
from tensorops.problem.dtypes import DType
from tensorops.problem.errors import DeviceError, InvalidValueError
from tensorops.runtime import streams
from tensorops.runtime.activity import Activity
from tensorops.runtime.arrays import Call, allocate_workspace, gpu_library
from tensorops.runtime.device import Binding, Device, Rates, TestBed
from tensorops.runtime.executable import Executable
from tensorops.runtime.gpu_test_bed import GpuTestBed
from tensorops.runtime.streams import DEFAULT, PER_THREAD, Event, Keeper, OwnedStream, stream_handle

_FORKED = (
    "CUDA cannot be used in a process forked after CUDA started; "
    "use multiprocessing's 'spawn' or 'forkserver' start method"
)
_INITIALIZATION_ERROR = 3
_CUDA_ERRORS = (runtime.CUDARuntimeError, driver.CUDADriverError)


class Gpu(Device):
    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}"
        try:
            count = runtime.getDeviceCount()
            if index >= count:
                raise InvalidValueError(f"there is no {self.name}: this machine has {count} CUDA device(s)")
            with cupy.cuda.Device(index) as device:
                self.total_memory = runtime.memGetInfo()[1]
                self._context = driver.ctxGetCurrent()
                attributes = device.attributes
                self.architecture = int(device.compute_capability)
            self.model = runtime.getDeviceProperties(index)["name"].decode()
        except runtime.CUDARuntimeError as error:
            forked = error.status == _INITIALIZATION_ERROR
            raise DeviceError(f"{self.name} is not usable ({error})" + (f". {_FORKED}" if forked else "")) from error
        self.multiprocessors: int = attributes["MultiProcessorCount"]
        self.rates = _rates(attributes, self.architecture)
        self.keeper = Keeper(capacity=self.total_memory // 8)
        self._forked = False
        self._thread = threading.local()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_forked", True))

    def is_current(self) -> bool:
        if self._forked:
            raise DeviceError(_FORKED)
        current: bool = driver.ctxGetCurrent() == self._context
        return current

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            if self.is_current():
                yield
            else:
                with cupy.cuda.Device(self.index):
                    runtime.setDevice(self.index)  # Gives a new thread its context.
                    yield
        except _CUDA_ERRORS as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> DeviceError:
        return DeviceError(f"CUDA failed on {self.name}: {error}")

    def stream_for(self, call: Call | None, stream: Any) -> int:
        if stream is not None:
            return stream_handle(stream)
        return (gpu_library() if call is None else call.library_on(self.name)).current_stream(self.index)

    def is_capturing(self, call: Call | None, stream: Any) -> bool:
        with self.active():
            return streams.is_capturing(self.stream_for(call, stream))

    def run(self, executable: Executable, call: Call, stream: Any, blocking: bool, activity: Activity) -> None:
        if not self.is_current():
            with self.active():
                return self.run(executable, call, stream, blocking, activity)
        try:
            current = call.library.current_stream(self.index)
            target = current if stream is None else stream_handle(stream)
            given = len(call.arrays)
            if target == current and not call.other_libraries:
                self._launch(executable, call, target)
                if target == DEFAULT and not blocking:
                    # One stream does everything, so its order alone protects the arrays.
                    return self._mark_default_stream(activity)
            else:
                self._follow_producers(call, target)
                with call.library.using_stream(target, self.index):
                    self._launch(executable, call, target)
            self._track(call, given, target, blocking, activity)
        except _CUDA_ERRORS as error:
            raise self._failure(error) from error

    def _launch(self, executable: Executable, call: Call, stream: int) -> None:
        call.allocate_result()
        # Returned to this stream's pool on leaving: only later work on the same stream can get it.
        _workspace, address = self._workspace(executable, call) if executable.workspace_bytes else (None, 0)
        executable.launcher(call.pointers, call.scalars, address, stream)()

    def _workspace(self, executable: Executable, call: Call) -> tuple[Any, int]:
        return allocate_workspace(call.library_on(self.name), executable.workspace_bytes, self.name)

    def _mark_default_stream(self, activity: Activity) -> None:
        marker = activity.markers.get(DEFAULT)
        if isinstance(marker, Event):
            marker.record(DEFAULT)
        else:
            activity.mark(DEFAULT, Event(DEFAULT))

    def _track(self, call: Call, given: int, stream: int, blocking: bool, activity: Activity) -> None:
        if streams.is_capturing(stream):
            return
        event = Event(stream)
        if blocking:
            return event.wait()
        if stream == DEFAULT:
            self._mark_default_stream(activity)
        else:
            activity.mark((stream, threading.get_ident()) if stream == PER_THREAD else stream, event)
        self.keeper.keep(_owners(call)[:given], stream, event)

    def _producers(self, call: Call) -> set[int]:
        return {library.current_stream(self.index) for library in (call.library_on(self.name), *call.other_libraries)}

    def _follow_producers(self, call: Call, stream: int) -> None:
        """Order `stream` after the work that made the operands, and after the last use of any fresh block."""
        if not streams.is_capturing(stream):
            for producer in self._producers(call):
                if not streams.follows(stream, producer):
                    Event(producer).hold_back(stream)

    def hand_over(self, call: Call, stream: Any) -> AbstractContextManager[Any]:
        with self.active():
            if self.is_capturing(call, stream):
                raise DeviceError("work that is being captured in a CUDA graph cannot be awaited")
            producers = self._producers(call)
            target = None if stream is None else stream_handle(stream)
            if target == PER_THREAD:  # It would be another stream on the worker.
                producers, target = producers | {PER_THREAD}, None
            implied = {DEFAULT} if target is not None and streams.follows(target, DEFAULT) else set()
            return self._take_over(call, target, [Event(producer) for producer in producers - implied])

    @contextmanager
    def _take_over(self, call: Call, stream: int | None, ready: list[Event]) -> Iterator[int]:
        with self.active():
            if not hasattr(self._thread, "stream"):
                streams.allow_calls_during_capture()
                self._thread.stream = OwnedStream()
            target: int = self._thread.stream.handle if stream is None else stream
            for event in ready:
                event.hold_back(target)
            call.other_libraries = []
            with call.library_on(self.name).using_stream(target, self.index):
                yield target

    def bind(self, executable: Executable, call: Call, stream: Any, blocking: bool, activity: Activity) -> Binding:
        with self.active():
            target = self.stream_for(call, stream)
            self._follow_producers(call, target)
            with call.library.using_stream(target, self.index):
                call.allocate_result()
                workspace, address = self._workspace(executable, call)
            launch = executable.launcher(call.pointers, call.scalars, address, target)
        # CuPy destroys a stream with its last reference, and the current one may be a temporary.
        stream_objects = (stream, cupy.cuda.get_current_stream(self.index))
        owners = [*_owners(call), (workspace, executable.workspace_bytes), ((launch, stream_objects), 0)]

        def launch_here() -> None:
            if self.is_current():
                launch()
            else:
                with self.active():
                    launch()

        def wait() -> None:
            if event := self._event_now(target):
                event.wait()

        def launch_and_wait() -> None:
            launch_here()
            wait()

        def let_go() -> None:
            if event := self._event_now(target):
                activity.mark(("bound", target), event)
                self.keeper.keep(owners, target, event)

        weakref.finalize(launch_here, let_go).atexit = False
        return Binding(launch_and_wait if blocking else launch_here, wait)

    def _event_now(self, stream: int) -> Event | None:
        """An event behind the work queued on `stream`, if there can be one."""
        if self._forked:
            return None
        with self.active():
            return None if streams.is_capturing(stream) else Event(stream)

    def release_finished(self) -> None:
        if not self._forked:
            self.keeper.release_finished()

    def test_bed(self, tensors: Sequence[tuple[DType, tuple[int, int]]]) -> AbstractContextManager[TestBed]:
        return GpuTestBed(tensors)


def _owners(call: Call) -> list[tuple[object, int]]:
    """Each array with its size."""
    return [
        (array, math.prod(shape) * dtype.itemsize)
        for array, (shape, _, dtype, *_) in zip(call.arrays, call.layouts, strict=True)
    ]


def _rates(attributes: dict[str, int], architecture: int) -> Rates:
    """Sustained rates, from the clocks and from what each multiprocessor can issue in a cycle."""
    cycles = 1e3 * attributes["ClockRate"] * attributes["MultiProcessorCount"]
    single = 0.8 * cycles * (256 if architecture >= 86 else 128)
    double = single if architecture in (80, 90) else single / attributes["SingleToDoublePrecisionPerfRatio"]
    half = single * (14 if architecture in (80, 90, 100) else 4 if architecture >= 70 else 1)
    return Rates(
        bytes_per_second=0.88 * 2e3 * attributes["MemoryClockRate"] * attributes["GlobalMemoryBusWidth"] / 8,
        matrix_flops={
            **dict.fromkeys(dtypes.HALVES, half),
            **dict.fromkeys((dtypes.FLOAT32, dtypes.COMPLEX64), single),
            **dict.fromkeys((dtypes.FLOAT64, dtypes.COMPLEX128), double),
        },
        plain_flops=single,
        launch_seconds=5e-6,
    )
