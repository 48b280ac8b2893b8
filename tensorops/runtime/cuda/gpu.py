"""A CUDA device: launching in stream order, with every array alive until its work has ended."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import cupy
import numpy as np
from cuda.bindings.driver import cuDevicePrimaryCtxRetain
from cupy.cuda import driver, runtime

from tensorops.base.dtypes import DType
from tensorops.base.errors import DeviceError, InvalidValueError, TensorOpsError
from tensorops.base.forking import at_fork
from tensorops.base.sizes import format_size
from tensorops.runtime.activity import Activity
from tensorops.runtime.arrays import Call, allocate_workspace, gpu_library, loaded_libraries
from tensorops.runtime.cuda import streams
from tensorops.runtime.cuda.graphs import CaptureStreams, Replay, repeating
from tensorops.runtime.cuda.handles import (
    allow_calls_during_capture,
    current_context,
    despite_captures,
    using_context,
    when_dropped,
)
from tensorops.runtime.cuda.relaunch import GpuRelaunch
from tensorops.runtime.cuda.streams import (
    DEFAULT,
    PER_THREAD,
    DriverMemory,
    Event,
    InFlightArrays,
    OwnedStream,
    stream_handle,
)
from tensorops.runtime.cuda.test_bed import GpuTestBed
from tensorops.runtime.device import Binding, Block, Chip, Device, Relaunch, TestBed
from tensorops.runtime.executable import Composite, Executable
from tensorops.runtime.recording import caller_keeps_arrays

_FORKED = (
    "CUDA cannot be used in a process forked after CUDA started; "
    "use multiprocessing's 'spawn' or 'forkserver' start method"
)
_INITIALIZATION_ERROR = 3
_CUDA_ERRORS = (runtime.CUDARuntimeError, driver.CUDADriverError)


class Gpu(Device):
    """One CUDA device, used through its primary context."""

    has_graphs = True

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}"
        try:
            count = runtime.getDeviceCount()
            if index >= count:
                raise InvalidValueError(f"there is no {self.name}: this machine has {count} CUDA device(s)")
            status, context = cuDevicePrimaryCtxRetain(index)
            if status:
                raise DeviceError(f"{self.name} is not usable ({status.name})")
            self._context, device = int(context), cupy.cuda.Device(index)
            with using_context(self._context):
                self.model, attributes = runtime.getDeviceProperties(index)["name"].decode(), device.attributes
                self.chip = Chip.describe(attributes, int(device.compute_capability), self.model)
                self.total_memory = runtime.memGetInfo()[1]
                self._capture_streams = CaptureStreams()
                self.in_flight = InFlightArrays(capacity=self.total_memory // 8)
        except runtime.CUDARuntimeError as error:
            forked = error.status == _INITIALIZATION_ERROR
            raise DeviceError(f"{self.name} is not usable ({error})" + (f". {_FORKED}" if forked else "")) from error
        self.rates = self.chip.rates
        self._memory = DriverMemory(has_pools=bool(attributes.get("MemoryPoolsSupported")))
        self._is_default, self._forked = index == 0, False
        self._end_of_default_stream = _EndOfDefaultStream(self)
        self._thread = threading.local()
        self._deferred: deque[Callable[[], object]] = deque()
        """Releases that need the default stream, and were put off because a capture was in progress."""
        at_fork(after_in_child=lambda: setattr(self, "_forked", True))

    def is_current(self) -> bool:
        if self._forked:
            raise DeviceError(_FORKED)
        current: bool = driver.ctxGetCurrent() == self._context
        return current

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            if not self.is_current() and self._is_default and not current_context():
                # A thread's first CUDA call would set this context too, so it need not be restored.
                driver.ctxSetCurrent(self._context)
            with nullcontext() if self.is_current() else using_context(self._context):
                yield
        except _CUDA_ERRORS as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> DeviceError:
        return DeviceError(f"CUDA failed on {self.name}: {error}")

    def free_memory(self) -> int:
        with self.active():
            free: int = runtime.memGetInfo()[0]
            return free + sum(library.cached_bytes(self.index) for library in loaded_libraries())

    def hold(self, nbytes: int, purpose: str) -> Block:
        """Allocate from the driver. A library's pool could reuse the block while another stream still reads it."""
        if not nbytes:
            return Block(0)
        with self.own_stream() as stream:
            self._release_deferred()
            if nbytes > runtime.memGetInfo()[0] // 2:
                for library in loaded_libraries():
                    library.release_cached(self.index)
            error_message = f"the {purpose} needs {format_size(nbytes)}, which {self.name} does not have free"
            block = Block(self._memory.allocate(nbytes, stream, error_message))
            # Work on the default stream is not tracked, so the release is ordered after it.
            when_dropped(block, self._release_deferred, partial(self._memory.free, block.pointer, DEFAULT))
        return block

    def _release_deferred(self, *more: Callable[[], object]) -> None:
        """Run the releases that need the default stream. During a capture that bars it, leave them for later."""
        self._deferred += more
        with suppress(IndexError):  # Another thread has taken the last one.
            while self._deferred and not streams.default_stream_is_barred():
                self._deferred.popleft()()

    @contextmanager
    def own_stream(self) -> Iterator[int]:
        with self.active():
            stream = self._thread_stream("own")
            try:
                yield stream
            finally:
                Event(stream).wait()

    def _thread_stream(self, purpose: str) -> int:
        if not hasattr(self._thread, purpose):
            setattr(self._thread, purpose, OwnedStream())
        handle: int = getattr(self._thread, purpose).handle
        return handle

    def write(self, pointer: int, array: np.ndarray) -> None:
        with self.own_stream() as stream:
            runtime.memcpyAsync(pointer, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, stream)

    def read(self, pointer: int, array: np.ndarray) -> None:
        with self.own_stream() as stream:
            runtime.memcpyAsync(array.ctypes.data, pointer, array.nbytes, runtime.memcpyDeviceToHost, stream)

    def await_inputs(self, call: Call, stream: Any) -> None:
        with self.active():
            if self.is_capturing(call, stream):
                raise DeviceError("a call that passes through the host cannot be captured in a CUDA graph")
            for producer in {self.stream_for(call, stream), *self._producers(call)}:
                Event(producer).wait()

    def replaying(self, parts: Composite, dependencies: Sequence[set[int]]) -> Executable:
        return Replay(parts, dependencies, self._capture_streams)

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
            given, blocking = len(call.arrays), blocking or call.library.is_immutable
            capturing = target != DEFAULT and streams.is_capturing(target)
            launch = self._launch_in_capture if capturing else self._launch
            if target == current and not call.other_libraries:
                workspace = launch(executable, call, target)
                if target == DEFAULT and not blocking:
                    # One stream does everything, so its order alone protects the arrays. An event would
                    # cost a third as much as the launch, so none is recorded until somebody waits.
                    activity.markers[DEFAULT] = self._end_of_default_stream
                    return
            else:
                self._follow_producers(call, target)
                with call.library.using_stream(target, self.index):
                    workspace = launch(executable, call, target)
            if capturing:
                activity.pin(executable)
                if not call.library.has_graph_pools:
                    activity.pin(workspace)
            elif blocking:
                Event(target).wait()
            else:
                owners = [] if caller_keeps_arrays.get() else _owners(call)[:given]
                self._track([*owners, (executable, 0)], target, activity)
        except _CUDA_ERRORS as error:
            raise self._failure(error) from error
        except TensorOpsError:
            raise
        except BaseException:  # After an interrupt, nothing holds the arrays for the work that is already queued.
            self.wait_for(self.stream_for(call, stream))
            raise

    def _launch(self, executable: Executable, call: Call, stream: int) -> object:
        """Return the workspace. It goes back to this stream's pool, so only later work on that stream can reuse it."""
        call.allocate_result()
        workspace, address = self._workspace(executable, call) if executable.workspace_bytes else (None, 0)
        executable.launcher(call.pointers, call.scalars, address, stream)()
        return workspace

    def _launch_in_capture(self, executable: Executable, call: Call, stream: int) -> object:
        """CuPy's pool may have to grow, which a capture in global mode would forbid."""
        with despite_captures():
            return self._launch(executable, call, stream)

    def _workspace(self, executable: Executable, call: Call) -> tuple[Any, int]:
        return allocate_workspace(call.library_on(self.name), executable.workspace_bytes, self.name)

    def _track(self, owners: list[tuple[object, int]], stream: int, activity: Activity) -> None:
        event = self.in_flight.keep(owners, stream)
        # The key includes the thread, so that a slow thread cannot replace a later event with its earlier one.
        activity.mark((stream, threading.get_ident()), event)

    def _producers(self, call: Call) -> set[int]:
        return {library.current_stream(self.index) for library in (call.library_on(self.name), *call.other_libraries)}

    def _follow_producers(self, call: Call, stream: int) -> None:
        """Order `stream` after the work that made the operands, and after earlier uses of newly allocated memory."""
        if not streams.is_capturing(stream):
            for producer in self._producers(call):
                streams.order_after(stream, producer)

    def hand_over(self, call: Call, stream: Any) -> AbstractContextManager[Any]:
        with self.active():
            if self.is_capturing(call, stream):
                raise DeviceError("work that is being captured in a CUDA graph cannot be awaited")
            producers = self._producers(call)
            target = None if stream is None else stream_handle(stream)
            if target == PER_THREAD:  # On the worker thread, this handle would name a different stream.
                producers, target = producers | {PER_THREAD}, None
            implied = {DEFAULT} if target is not None and streams.follows(target, DEFAULT) else set()
            return self._take_over(call, target, [Event(producer) for producer in producers - implied])

    @contextmanager
    def _take_over(self, call: Call, stream: int | None, ready: list[Event]) -> Iterator[int]:
        with self.active():
            self.prepare_thread()
            target = self._thread_stream("calls") if stream is None else stream
            for event in ready:
                event.make_stream_wait(target)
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
            with repeating():
                launch = executable.launcher(call.pointers, call.scalars, address, target)
        # CuPy destroys a stream with its last reference, and the current one may be a temporary.
        stream_objects = (stream, cupy.cuda.get_current_stream(self.index))
        owners = [*_owners(call), (workspace, executable.workspace_bytes), ((executable, launch, stream_objects), 0)]

        def launch_here() -> None:
            if self.is_current():
                launch()
            else:
                with self.active():
                    launch()

        wait = partial(self.wait_for, target)

        def launch_and_wait() -> None:
            launch_here()
            wait()

        def release_owners() -> None:
            if target == DEFAULT:
                self._release_deferred(partial(self._track, owners, target, activity))
            elif not streams.is_capturing(target):
                self._track(owners, target, activity)

        with self.active():
            when_dropped(launch_here, release_owners)
        return Binding(launch_and_wait if blocking else launch_here, wait)

    def relaunching(self, executable: Executable, call: Call, stream: Any) -> Relaunch | None:
        with self.active():
            library, target = call.library_on(self.name), self.stream_for(call, stream)
            return None if streams.is_capturing(target) else GpuRelaunch(self, executable, library, target)

    def wait_for(self, stream: int) -> None:
        if not self._forked:
            with self.active():
                if not streams.is_capturing(stream):
                    Event(stream).wait()

    def prepare_thread(self) -> None:
        allow_calls_during_capture()

    def despite_captures(self) -> AbstractContextManager[object]:
        return despite_captures()

    def release_finished(self) -> None:
        if not self._forked:
            if self._deferred:
                with self.active():
                    self._release_deferred()
            self.in_flight.release_finished()

    def test_bed(self, tensors: Sequence[tuple[DType, tuple[int, int]]]) -> AbstractContextManager[TestBed]:
        return GpuTestBed(tensors, self._memory)


def identities() -> list[str]:
    """The PCI address of each visible GPU. Unlike its index, that is the same in every process."""
    try:
        return [runtime.deviceGetPCIBusId(index).replace(":", "-") for index in range(runtime.getDeviceCount())]
    except runtime.CUDARuntimeError as error:
        raise DeviceError(f"no GPU is usable ({error})") from error


@dataclass
class _EndOfDefaultStream:
    """A marker for all work on the default stream. It records an event only when somebody waits."""

    gpu: Gpu

    def is_done(self) -> bool:
        return False

    def wait(self) -> None:
        self.gpu.wait_for(DEFAULT)


def _owners(call: Call) -> list[tuple[object, int]]:
    """The object that owns each array's memory, with the array's size in bytes."""
    return [
        (array, math.prod(shape) * dtype.itemsize)
        for array, (shape, _, dtype, *_) in zip(call.storages(), call.layouts, strict=True)
    ]
