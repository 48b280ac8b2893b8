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

_LANES = 8
_GRAPHS_KEPT = 4
"""A memory pool hands out a few blocks in turn, so the arguments of a loop repeat."""


class CaptureLanes:
    """A GPU's streams for capturing. Nothing ever runs on them."""

    def __init__(self) -> None:
        self._streams = [OwnedStream() for _ in range(_LANES)]
        self._lock = threading.Lock()

    def record(self, replay: "Replay", pointers: Sequence[int], scalars: Scalars, workspace: int) -> int:
        lanes = [stream.handle for stream in self._streams[: replay.lane_count]]
        with self._lock:
            runtime.streamBeginCapture(lanes[0], runtime.streamCaptureModeRelaxed)
            try:
                fork = Event(lanes[0])
                for lane in lanes[1:]:
                    fork.hold_back(lane)
                ends: dict[int, Event] = {}
                for number, (lane, awaited) in enumerate(replay.routes):
                    for earlier in awaited:
                        ends[earlier].hold_back(lanes[lane])
                    replay.parts.part_launcher(number, pointers, scalars, workspace, lanes[lane])()
                    if number in replay.awaited:
                        ends[number] = Event(lanes[lane])
                for lane in lanes[1:]:
                    Event(lane).hold_back(lanes[0])
            except BaseException:
                with suppress(runtime.CUDARuntimeError):
                    runtime.graphDestroy(runtime.streamEndCapture(lanes[0]))
                raise
            graph: int = runtime.streamEndCapture(lanes[0])
            return graph


class _Instance:
    def __init__(self, graph: int, stream: int) -> None:
        self.handle = release_with(self, runtime.graphExecDestroy, runtime.graphInstantiate(graph))
        self.stream = stream

    def update(self, graph: int) -> bool:
        """Much quicker than a new instance. Launches already queued are not affected."""
        return not driver.cuGraphExecUpdate(self.handle, graph)[0]


class Replay:
    """For new arguments the launches are captured again, and an instance that nobody uses is updated to them."""

    def __init__(self, parts: Composite, dependencies: Sequence[set[int]], lanes: CaptureLanes) -> None:
        self.parts, self.workspace_bytes, self._lanes = parts, parts.workspace_bytes, lanes
        self.routes = _routes(dependencies)
        self.lane_count = 1 + max(lane for lane, _ in self.routes)
        self.awaited = {earlier for _, awaited in self.routes for earlier in awaited}
        self._launches: OrderedDict[object, Launch] = OrderedDict()
        self._spare: deque[_Instance] = deque(maxlen=1)
        self._lock = threading.Lock()

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        if streams.is_capturing(stream):
            return self.parts.launcher(pointers, scalars, workspace, stream)
        key = (*pointers, scalars, workspace, stream)
        with self._lock:
            if key not in self._launches:
                if len(self._launches) >= _GRAPHS_KEPT:
                    self._launches.popitem(last=False)
                instance = self._instantiate(self._lanes.record(self, pointers, scalars, workspace), stream)
                in_turn = partial(self.parts.launcher, pointers, scalars, workspace, stream)
                self._launches[key] = launch = partial(_launch, instance.handle, stream, in_turn)
                weakref.finalize(launch, self._spare.append, instance).atexit = False
            return self._launches[key]

    def _instantiate(self, graph: int, stream: int) -> _Instance:
        try:
            spare = self._spare.pop() if self._spare else None
            # Launches of one instance wait for each other, which must not tie two streams together.
            return spare if spare and spare.stream == stream and spare.update(graph) else _Instance(graph, stream)
        finally:
            runtime.graphDestroy(graph)


def _launch(instance: int, stream: int, in_turn: "partial[Launch]") -> None:
    try:
        if streams.is_capturing(stream):  # A graph cannot be launched into the user's.
            in_turn()()
        else:
            runtime.graphLaunch(instance, stream)
    except runtime.CUDARuntimeError as error:
        raise DeviceError(f"a CUDA graph failed to launch: {error}") from error


def _routes(dependencies: Sequence[set[int]]) -> list[tuple[int, list[int]]]:
    """For each launch, its lane and the launches on other lanes that it must wait for."""
    last = [-1] * _LANES
    routes: list[tuple[int, list[int]]] = []
    for number, earlier in enumerate(dependencies):
        following = [lane for lane in range(_LANES) if last[lane] in earlier]
        lane = max(following, key=last.__getitem__) if following else min(range(_LANES), key=last.__getitem__)
        latest = {routes[other][0]: other for other in sorted(earlier)}
        routes.append((lane, [other for theirs, other in latest.items() if theirs != lane]))
        last[lane] = number
    return routes
