"""Replaying many launches as one CUDA graph, in which those that are independent run side by side."""

import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from cuda.bindings import driver
from cupy.cuda import runtime

from tensorops.base.errors import DeviceError
from tensorops.runtime.cuda import streams
from tensorops.runtime.cuda.handles import release_with
from tensorops.runtime.cuda.streams import Event, OwnedStream
from tensorops.runtime.executable import MANY_LAUNCHES, Composite, Launch, Scalars

_CAPTURE_STREAMS = 8
_GRAPHS_KEPT = 4
"""A memory pool cycles through a few blocks, so a few graphs cover the addresses that a loop passes."""
_RUNS_BEFORE_A_GRAPH = 12
"""Recording costs about what a dozen replays save, so a short plan is recorded only after its arguments recur."""

_will_repeat = ContextVar("tensorops_will_repeat", default=False)


@contextmanager
def repeating() -> Iterator[None]:
    """The launchers that are made inside will run many times, so they record their graphs at once."""
    token = _will_repeat.set(True)
    try:
        yield
    finally:
        _will_repeat.reset(token)


class CaptureStreams:
    """The streams on which a GPU's graphs are captured. Nothing ever runs on them."""

    def __init__(self) -> None:
        self._streams = [OwnedStream() for _ in range(_CAPTURE_STREAMS)]
        self._lock = threading.Lock()

    def record(self, recorder: "_Recorder", pointers: Sequence[int], scalars: Scalars, workspace: int) -> int:
        handles = [stream.handle for stream in self._streams[: recorder.stream_count]]
        with self._lock:
            runtime.streamBeginCapture(handles[0], runtime.streamCaptureModeRelaxed)
            try:
                fork = Event(handles[0])
                for handle in handles[1:]:
                    fork.make_stream_wait(handle)
                ends: dict[int, Event] = {}
                for number, (index, awaited) in enumerate(recorder.assignments):
                    for earlier in awaited:
                        ends[earlier].make_stream_wait(handles[index])
                    recorder.parts.part_launcher(number, pointers, scalars, workspace, handles[index])()
                    if number in recorder.awaited:
                        ends[number] = Event(handles[index])
                for handle in handles[1:]:
                    Event(handle).make_stream_wait(handles[0])
            except BaseException:
                with suppress(runtime.CUDARuntimeError):
                    runtime.graphDestroy(runtime.streamEndCapture(handles[0]))
                raise
            graph: int = runtime.streamEndCapture(handles[0])
            return graph


class _GraphInstance:
    """An instantiated graph, and the stream that it is launched on."""

    def __init__(self, graph: int, stream: int) -> None:
        self.handle = release_with(self, runtime.graphExecDestroy, runtime.graphInstantiate(graph))
        self.stream = stream

    def update(self, graph: int) -> bool:
        """Try to update to `graph`, which is much quicker than instantiating. Queued launches are not affected."""
        return not driver.cuGraphExecUpdate(self.handle, graph)[0]


class _Recorder:
    """Makes graphs of a `Composite`. If an instance is no longer in use, it is updated instead of building another."""

    def __init__(self, parts: Composite, dependencies: Sequence[set[int]], capture: CaptureStreams) -> None:
        self.parts, self._capture, self.assignments = parts, capture, _assign_streams(dependencies)
        self.stream_count = 1 + max(index for index, _ in self.assignments)
        self.awaited = {earlier for _, awaited in self.assignments for earlier in awaited}
        self._spare: deque[_GraphInstance] = deque(maxlen=1)

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        instance = self._instantiate(self._capture.record(self, pointers, scalars, workspace), stream)
        without_graph = partial(self.parts.launcher, pointers, scalars, workspace, stream)
        launch = partial(_launch, instance.handle, stream, without_graph)
        weakref.finalize(launch, self._spare.append, instance).atexit = False
        return launch

    def _instantiate(self, graph: int, stream: int) -> _GraphInstance:
        try:
            with suppress(IndexError):
                # Launches of one instance wait for each other, so reusing it on another stream would serialise the two.
                if (spare := self._spare.pop()).stream == stream and spare.update(graph):
                    return spare
            return _GraphInstance(graph, stream)
        finally:
            runtime.graphDestroy(graph)


class _LaterGraph:
    """Launches the parts in turn, until it has run often enough to repay a graph."""

    def __init__(self, recorder: _Recorder, *arguments: Any) -> None:
        self._recorder, self._arguments = recorder, arguments
        self._launch, self._runs = recorder.parts.launcher(*arguments), 0

    def __call__(self) -> None:
        if self._runs <= _RUNS_BEFORE_A_GRAPH and not streams.is_capturing(self._arguments[-1]):
            self._runs += 1
            if self._runs > _RUNS_BEFORE_A_GRAPH:
                self._launch = self._recorder.launcher(*self._arguments)
        self._launch()


class Replay:
    """Runs the parts of a `Composite` as one CUDA graph. New arguments need a new one."""

    def __init__(self, parts: Composite, dependencies: Sequence[set[int]], capture: CaptureStreams) -> None:
        self.parts, self.workspace_bytes = parts, parts.workspace_bytes
        self._recorder, self._is_long = _Recorder(parts, dependencies, capture), len(dependencies) >= MANY_LAUNCHES
        self._launches: OrderedDict[object, Launch] = OrderedDict()
        self._lock = threading.Lock()

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        if streams.is_capturing(stream):
            return self.parts.launcher(pointers, scalars, workspace, stream)
        is_now = self._is_long or _will_repeat.get()
        key = (*pointers, scalars, workspace, stream, is_now)
        with self._lock:
            if key not in self._launches:
                if len(self._launches) >= _GRAPHS_KEPT:
                    self._launches.popitem(last=False)
                make = self._recorder.launcher if is_now else partial(_LaterGraph, self._recorder)
                self._launches[key] = make(tuple(pointers), scalars, workspace, stream)
            return self._launches[key]


def _launch(instance: int, stream: int, without_graph: "partial[Launch]") -> None:
    try:
        if streams.is_capturing(stream):  # A graph cannot be launched into the user's capture.
            without_graph()()
        else:
            runtime.graphLaunch(instance, stream)
    except runtime.CUDARuntimeError as error:
        raise DeviceError(f"a CUDA graph failed to launch: {error}") from error


def _assign_streams(dependencies: Sequence[set[int]]) -> list[tuple[int, list[int]]]:
    """For each launch, the index of its stream and the launches on other streams that it must wait for."""
    last = [-1] * _CAPTURE_STREAMS
    assignments: list[tuple[int, list[int]]] = []
    for number, earlier in enumerate(dependencies):
        following = [index for index in range(_CAPTURE_STREAMS) if last[index] in earlier]
        index = (
            max(following, key=last.__getitem__) if following else min(range(_CAPTURE_STREAMS), key=last.__getitem__)
        )
        latest = {assignments[other][0]: other for other in sorted(earlier)}
        assignments.append((index, [other for theirs, other in latest.items() if theirs != index]))
        last[index] = number
    return assignments
