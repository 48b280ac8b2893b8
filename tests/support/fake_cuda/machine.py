"""The driver's contexts, streams, events and graphs.

Work forms a graph of what must end before what. A wait finishes the work that it names and that work's ancestors,
and nothing else, so a missing dependency shows as work that is not done.
"""

import itertools
import threading
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import wraps

DEVICE_COUNT = 2
LEGACY, PER_THREAD = 1, 2


class Status(IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_INVALID_HANDLE = 400
    CUDA_ERROR_NOT_READY = 600
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901
    CUDA_ERROR_STREAM_CAPTURE_UNJOINED = 904
    CUDA_ERROR_STREAM_CAPTURE_ISOLATION = 905
    CUDA_ERROR_STREAM_CAPTURE_IMPLICIT = 906


class CaptureMode(IntEnum):
    CU_STREAM_CAPTURE_MODE_GLOBAL = 0
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1
    CU_STREAM_CAPTURE_MODE_RELAXED = 2


GLOBAL, THREAD_LOCAL, RELAXED = CaptureMode


class CudaError(RuntimeError):
    def __init__(self, status):
        super().__init__(Status(status).name)
        self.status = status


@dataclass(eq=False)
class Work:
    """A launch, a copy, or with no `name` just a point in a stream."""

    name: str = ""
    details: str = ""
    pointers: tuple[int, ...] = ()
    reads: tuple[range, ...] = ()
    """The addresses that it reads. Only the libraries' launches say, as a kernel's cannot be known."""
    writes: tuple[range, ...] = ()
    source: str = field(default="", repr=False)
    """The source of a generated kernel."""
    effect: Callable[[], object] | None = field(default=None, repr=False)
    allocations: tuple = field(default=(), repr=False)
    """For each pointer, the allocation that it pointed into when the work was queued, or None."""
    predecessors: set["Work"] = field(default_factory=set, repr=False)
    stream: int = 0
    in_graph: bool = False
    done: bool = False

    def follows(self, earlier):
        """Whether CUDA orders this after `earlier`, without any help from the host."""
        return earlier in ancestors(self.predecessors)


@dataclass(eq=False)
class Capture:
    mode: CaptureMode
    thread: int
    nodes: list[Work] = field(default_factory=list)
    spoiled: bool = False


@dataclass(eq=False)
class Stream:
    device: int
    blocking: bool
    """Whether it synchronises with its device's legacy default stream."""
    last: set[Work] = field(default_factory=set)
    capture: Capture | None = None
    last_captured: set[Work] = field(default_factory=set)


@dataclass(eq=False)
class Event:
    work: set[Work] = field(default_factory=set)
    capture: Capture | None = None


class _Thread(threading.local):
    device = None
    """The device whose primary context is current."""
    capture_mode = GLOBAL


launches: list[Work] = []
"""All the named work that has been queued, oldest first. A graph's nodes are added each time that it is launched."""
faults: list[str] = []
"""Misuse that a real GPU would punish silently or only sometimes. A test fails if it leaves any."""
contexts: set[int] = set()
"""The devices on which a context has been made."""
thread = _Thread()
objects: dict[int, object] = {}
"""What each live handle stands for."""
on_launch: list[Callable[[Work], None]] = []

_streams: dict[object, Stream] = {}
_unfinished: dict[Work, None] = {}
_handles = itertools.count(0x1000)
_lock = threading.RLock()
_running = threading.Event()
_running.set()


def locked(function):
    @wraps(function)
    def call(*arguments, **keywords):
        with _lock:
            return function(*arguments, **keywords)

    return call


def new_handle(value):
    objects[handle := next(_handles)] = value
    return handle


def lookup(handle):
    if handle not in objects:
        faults.append(f"handle {handle:#x} is used, but it does not exist or has been destroyed")
        raise CudaError(Status.CUDA_ERROR_INVALID_HANDLE)
    return objects[handle]


def destroy(handle):
    lookup(handle)
    del objects[handle]


def set_device(device):
    thread.device = device
    contexts.add(device)


def current_device():
    """As in CUDA's runtime, a call on a thread that has no context makes one on GPU 0."""
    if thread.device is None:
        set_device(0)
    return thread.device


# Streams


@locked
def create_stream(blocking):
    stream = Stream(current_device(), blocking)
    _streams[handle := new_handle(stream)] = stream
    return handle


@locked
def stream_of(handle):
    device = current_device()
    if handle > PER_THREAD:
        return lookup(handle)
    key = (device, threading.get_ident()) if handle == PER_THREAD else (device, None)
    return _streams.setdefault(key, Stream(device, blocking=True))


def _synchronised_with(handle):
    """The streams whose earlier work precedes new work on this one."""
    stream = stream_of(handle)
    if handle <= LEGACY:
        return [other for other in _streams.values() if other.blocking and other.device == stream.device]
    return [stream, _streams.get((stream.device, None), stream)] if stream.blocking else [stream]


@locked
def frontier(handle):
    """The work that anything queued on the stream now would wait for directly."""
    return set().union(*(stream.last for stream in _synchronised_with(handle)))


@locked
def submit(work, handle):
    stream = stream_of(handle)
    if stream.device != current_device():
        faults.append(f"{work} is queued on a stream of GPU {stream.device} while GPU {current_device()} is current")
    if handle <= LEGACY:
        _spoil(captures_barring_legacy_stream(), Status.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
    if stream.capture:
        work.predecessors |= stream.last_captured
        stream.capture.nodes.append(work)
        stream.last_captured = {work}
    else:
        work.predecessors |= frontier(handle)
        _queue(work, handle)
        stream.last = {work}
    return work


def _queue(work, handle):
    work.stream = handle
    _unfinished[work] = None
    if work.name:
        launches.append(work)
        for observer in on_launch:
            observer(work)


# Events and waiting


@locked
def record_event(event, handle):
    stream = stream_of(handle)
    event.capture = stream.capture
    event.work = set(stream.last_captured) if stream.capture else {submit(Work(), handle)}


@locked
def wait_event(handle, event):
    stream = stream_of(handle)
    if event.capture:
        stream.capture = event.capture
        stream.last_captured = stream.last_captured | event.work
    elif stream.capture:
        _spoil([stream.capture], Status.CUDA_ERROR_STREAM_CAPTURE_ISOLATION)
    else:
        submit(Work(predecessors=set(event.work)), handle)


def ancestors(works, unfinished_only=False):
    """The given work, and all that precedes it."""
    found, pending = set(), list(works)
    while pending:
        work = pending.pop()
        if work not in found and not (unfinished_only and work.done):
            found.add(work)
            pending += work.predecessors
    return found


def is_reached(event):
    """Only named work is deferred, so an event on an idle stream is reached at once."""
    return not any(work.name for work in ancestors(event.work, unfinished_only=True))


def finish(works=None):
    """Let the given work end, and so all that precedes it. By default, that is all the work of every device."""
    _running.wait()
    with _lock:
        ending = ancestors(_unfinished if works is None else works, unfinished_only=True)
        for work in [work for work in _unfinished if work in ending]:
            if work.effect:
                work.effect()
            work.done = True
            del _unfinished[work]


def synchronize_event(event):
    check_allowed_during_capture()
    _spoil([event.capture] if event.capture else [], Status.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    finish(event.work)


def synchronize_stream(handle):
    record_event(event := Event(), handle)
    synchronize_event(event)


@contextmanager
def paused():
    """No work ends inside the block, so a thread that waits for some really blocks."""
    _running.clear()
    try:
        yield
    finally:
        _running.set()


# Capture and graphs


@locked
def begin_capture(handle, mode):
    stream_of(handle).capture = Capture(CaptureMode(mode), threading.get_ident())


@locked
def end_capture(handle):
    """The graph, as a list of nodes."""
    origin = stream_of(handle)
    capture, joined = origin.capture, ancestors(origin.last_captured)
    for stream in _streams.values():
        if stream.capture is capture:
            stream.capture, stream.last_captured = None, set()
    if capture.spoiled:
        raise CudaError(Status.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
    if not joined.issuperset(capture.nodes):
        raise CudaError(Status.CUDA_ERROR_STREAM_CAPTURE_UNJOINED)
    return capture.nodes


@locked
def launch_graph(nodes, handle):
    if capture := stream_of(handle).capture:
        _spoil([capture], Status.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    start, copies = submit(Work(), handle), {}
    for node in nodes:
        copies[node] = replace(node, predecessors={copies[n] for n in node.predecessors} or {start}, in_graph=True)
        _queue(copies[node], handle)
    submit(Work(predecessors=set(copies.values())), handle)


@locked
def captures_barring_legacy_stream():
    return [stream.capture for stream in _synchronised_with(LEGACY) if stream.capture]


@locked
def check_allowed_during_capture():
    """Freeing, unloading and waiting spoil the captures that watch this thread, unless it is in relaxed mode."""
    if thread.capture_mode != RELAXED:
        captures = {stream.capture for stream in _streams.values() if stream.capture}
        own = [one for one in captures if one.mode != RELAXED and one.thread == threading.get_ident()]
        watching = [one for one in captures if one.mode == thread.capture_mode == GLOBAL]
        _spoil(own + watching, Status.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)


def _spoil(captures, status):
    for capture in captures:
        capture.spoiled = True
    if captures:
        raise CudaError(status)
