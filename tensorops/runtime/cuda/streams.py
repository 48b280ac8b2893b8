"""CUDA streams and events as raw handles, and keeping memory alive for the work on them."""

import operator
import os
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

from cuda.bindings import driver
from cupy.cuda import runtime

from tensorops.base.errors import InvalidTypeError, OutOfMemoryError
from tensorops.runtime.cuda.handles import allow_calls_during_capture, current_context, release_with, using_context

DEFAULT, _LEGACY, PER_THREAD = 0, 1, 2
_REAP_INTERVAL_SECONDS = 0.005


def stream_handle(stream: Any) -> int:
    """The handle of a CuPy, PyTorch or cuda.core stream, or of a raw one."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    elif hasattr(stream, "cuda_stream"):
        stream = stream.cuda_stream
    elif hasattr(stream, "getPtr"):  # The handle types of cuda.bindings.
        stream = int(stream)
    if isinstance(stream, bool) or not hasattr(stream, "__index__") or stream < 0:
        raise InvalidTypeError(f"stream must be a CuPy, PyTorch or cuda.core stream or a raw handle, not {stream!r}")
    return DEFAULT if stream == _LEGACY else operator.index(stream)


def is_capturing(stream: int) -> bool:
    return stream != DEFAULT and bool(runtime.streamIsCapturing(stream))


def follows(stream: int, earlier: int) -> bool:
    """Whether CUDA already orders `stream` after `earlier`. A needless event would serialise other streams."""
    if stream == earlier:
        return True
    return earlier == DEFAULT and not runtime.streamGetFlags(stream) & runtime.streamNonBlocking


def order_after(stream: int, earlier: int) -> None:
    """Make later work on `stream` wait for the work now queued on `earlier`. The GPU's context must be current."""
    if not follows(stream, earlier):
        event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
        try:
            runtime.eventRecord(event, earlier)
            runtime.streamWaitEvent(stream, event)
        finally:
            runtime.eventDestroy(event)  # The driver keeps it until the wait has ended.


def default_stream_is_barred() -> bool:
    """Whether using the default stream now would invalidate the capture of a stream that synchronises with it."""
    return bool(driver.cuStreamIsCapturing(DEFAULT)[0] == driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)


class DriverMemory:
    """Allocates from the driver, in stream order if the GPU has memory pools. Virtual GPUs have none."""

    def __init__(self, has_pools: bool) -> None:
        self.has_pools = has_pools

    def allocate(self, nbytes: int, stream: int, error_message: str) -> int:
        try:
            pointer: int = runtime.mallocAsync(nbytes, stream) if self.has_pools else runtime.malloc(nbytes)
        except runtime.CUDARuntimeError as error:
            if error.status != driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise
            raise OutOfMemoryError(error_message) from error
        return pointer

    def free(self, pointer: int, stream: int) -> None:
        """Free memory once the work now queued on `stream` ends. Without pools, this waits for the whole GPU."""
        if self.has_pools:
            runtime.freeAsync(pointer, stream)
        else:
            runtime.free(pointer)


class OwnedStream:
    """A stream that does not synchronise with the default one."""

    def __init__(self, urgent: bool = False) -> None:
        stream = runtime.streamCreateWithPriority(runtime.streamNonBlocking, -int(urgent))
        self.handle = release_with(self, runtime.streamDestroy, stream)


class Event:
    """Marks the work queued on a stream so far. Waiting for it sleeps instead of spinning."""

    def __init__(self, stream: int) -> None:
        flags = runtime.eventBlockingSync | runtime.eventDisableTiming
        self._handle, self._process, self._context = runtime.eventCreateWithFlags(flags), os.getpid(), current_context()
        weakref.finalize(self, _destroy_event, self._handle, self._process).atexit = False
        self.move_to_end_of(stream)

    def move_to_end_of(self, stream: int) -> None:
        runtime.eventRecord(self._handle, stream)

    def make_stream_wait(self, stream: int) -> None:
        runtime.streamWaitEvent(stream, self._handle)

    def is_done(self) -> bool:
        # The driver's call, unlike the runtime's, creates no context on a thread that has none.
        return bool(driver.cuEventQuery(self._handle)[0] != driver.CUresult.CUDA_ERROR_NOT_READY)

    def wait(self) -> None:
        if self._process == os.getpid():
            with using_context(self._context):
                runtime.eventSynchronize(self._handle)


def _destroy_event(handle: int, process: int) -> None:
    """Destroy an event. It needs no context and cannot spoil a capture, so it skips the slower `release_with`."""
    if process == os.getpid():
        driver.cuEventDestroy(handle)


class _HeldArray(NamedTuple):
    """An object that is kept alive until `event` completes."""

    owner: object
    nbytes: int
    event: Event


class InFlightArrays:
    """Holds arrays until the work that uses them has ended.

    CuPy and PyTorch reuse a freed block at once on the stream that allocated it, and do not say which
    stream that was. A host that runs far ahead of the GPU would pile up dead arrays here, so beyond
    `capacity` bytes it waits for the oldest.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held: OrderedDict[tuple[int, int], _HeldArray] = OrderedDict()
        self._nbytes = 0
        self._lock = threading.RLock()  # Reentrant, as dropping an array may run a finalizer that calls `keep`.
        self._not_empty = threading.Event()
        threading.Thread(target=self._reap, args=(current_context(),), name="tensorops-in-flight", daemon=True).start()

    def keep(self, owners: Iterable[tuple[object, int]], stream: int) -> Event:
        """Hold each (owner, bytes) until the work now queued on `stream` ends. Return the event that marks that."""
        with self._lock:
            event = Event(stream)
            for owner, nbytes in owners:
                key = (id(owner), stream if stream != PER_THREAD else -threading.get_ident())
                self._drop(key)
                self._held[key] = _HeldArray(owner, nbytes, event)
                self._nbytes += nbytes
            self._not_empty.set()
        while oldest := self._oldest_beyond_capacity(newest=event):
            oldest.wait()
            self.release_finished()
        return event

    def release_finished(self) -> None:
        with self._lock:
            busy_streams = set()
            for key, held in list(self._held.items()):
                if key[1] in busy_streams or not held.event.is_done():
                    busy_streams.add(key[1])
                else:
                    self._drop(key)

    def _oldest_beyond_capacity(self, newest: Event) -> Event | None:
        with self._lock:
            oldest = next(iter(self._held.values())).event if self._nbytes > self._capacity else None
        return None if oldest is newest else oldest

    def _drop(self, key: tuple[int, int]) -> None:
        if held := self._held.pop(key, None):
            self._nbytes -= held.nbytes

    def _reap(self, context: int) -> None:
        driver.cuCtxSetCurrent(context)  # Dropping an array may call CUDA.
        allow_calls_during_capture()
        # Waking for every event would fight the launching thread for the GIL.
        while self._not_empty.wait():
            time.sleep(_REAP_INTERVAL_SECONDS)
            with self._lock:
                self.release_finished()
                if not self._held:
                    self._not_empty.clear()
