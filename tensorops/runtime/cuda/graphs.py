"""Replaying many launches as one CUDA graph, in which those that are independent run side by side."""

import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from cuda.bindings import driver
from cupy.cuda import runtime

from tensorops.base.errors import DeviceError
from tensorops.runtime.cuda import streams
from tensorops.runtime.cuda.handles import release_with
from tensorops.runtime.cuda.streams import Event, OwnedStream
from tensorops.runtime.executable import Composite, Launch, Scalars
from tensorops.runtime.recording import caller_keeps_arrays

_CAPTURE_STREAMS = 8
_GRAPHS_KEPT = 4
"""A memory pool cycles through a few blocks, so a few graphs cover the addresses that a loop passes."""
_FEWEST_IN_COMPILED_CODE = 24
"""A framework's compiled code passes more addresses than graphs are kept, and a new graph outweighs a few launches."""


class CaptureStreams:
    """The streams on which a GPU's graphs are captured. Nothing ever runs on them."""

    def __init__(self) -> None:
        self._streams = [OwnedStream() for _ in range(_CAPTURE_STREAMS)]
        self._lock = threading.Lock()

    def record(self, replay: "Replay", pointers: Sequence[int], scalars: Scalars, workspace: int) -> int:
        handles = [stream.handle for stream in self._streams[: replay.stream_count]]
        with self._lock:
            runtime.streamBeginCapture(handles[0], runtime.streamCaptureModeRelaxed)
            try:
                fork = Event(handles[0])
                for handle in handles[1:]:
                    fork.make_stream_wait(handle)
                ends: dict[int, Event] = {}
                for number, (index, awaited) in enumerate(replay.assignments):
                    for earlier in awaited:
                        ends[earlier].make_stream_wait(handles[index])
                    replay.parts.part_launcher(number, pointers, scalars, workspace, handles[index])()
                    if number in replay.awaited:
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


class Replay:
    """Runs the parts of a `Composite` as one CUDA graph.

    New arguments need a new capture. If an instance is no longer in use, it is updated instead of building another.
    """

    def __init__(self, parts: Composite, dependencies: Sequence[set[int]], capture: CaptureStreams) -> None:
        self.parts, self.workspace_bytes, self._capture = parts, parts.workspace_bytes, capture
        self.assignments = _assign_streams(dependencies)
        self.stream_count = 1 + max(index for index, _ in self.assignments)
        self.awaited = {earlier for _, awaited in self.assignments for earlier in awaited}
        self._launches: OrderedDict[object, Launch] = OrderedDict()
        self._spare: deque[_GraphInstance] = deque(maxlen=1)
        self._lock = threading.Lock()

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        is_short = caller_keeps_arrays.get() and len(self.assignments) < _FEWEST_IN_COMPILED_CODE
        if is_short or streams.is_capturing(stream):
            return self.parts.launcher(pointers, scalars, workspace, stream)
        key = (*pointers, scalars, workspace, stream)
        with self._lock:
            if key not in self._launches:
                if len(self._launches) >= _GRAPHS_KEPT:
                    self._launches.popitem(last=False)
                instance = self._instantiate(self._capture.record(self, pointers, scalars, workspace), stream)
                without_graph = partial(self.parts.launcher, pointers, scalars, workspace, stream)
                self._launches[key] = launch = partial(_launch, instance.handle, stream, without_graph)
                weakref.finalize(launch, self._spare.append, instance).atexit = False
            return self._launches[key]

    def _instantiate(self, graph: int, stream: int) -> _GraphInstance:
        try:
            spare = self._spare.pop() if self._spare else None
            # Launches of one instance wait for each other, so reusing it on another stream would serialise the two.
            return spare if spare and spare.stream == stream and spare.update(graph) else _GraphInstance(graph, stream)
        finally:
            runtime.graphDestroy(graph)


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
