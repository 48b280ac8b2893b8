"""The work that one operation has in flight, and the threads on which it is awaited."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any, Protocol, TypeVar

from tensorops.problem.errors import ClosedError

Result = TypeVar("Result")

_STREAMS_REMEMBERED = 64

_pinned: dict["Activity", dict[int, object]] = {}


class Marker(Protocol):
    """A point in a stream."""

    def is_done(self) -> bool: ...

    def wait(self) -> None: ...


@cache
def _workers(purpose: str) -> ThreadPoolExecutor:
    # Threads here mostly sleep on the GPU, so there are more of them than cores.
    return ThreadPoolExecutor(32, thread_name_prefix=f"tensorops-{purpose}")


os.register_at_fork(after_in_child=_workers.cache_clear)


async def wait_in_thread(function: Callable[[], Result]) -> Result:
    """Await a function that waits for work. It has its own threads, so it cannot starve that work."""
    return await asyncio.shield(asyncio.wrap_future(_workers("waiter").submit(function)))


class Activity:
    """Counts the calls running on any thread, and remembers the last work queued on each stream.

    Each call runs inside `with activity:`, which takes no lock.
    """

    def __init__(self) -> None:
        self.closed = False
        self.markers: dict[Hashable, Marker] = {}
        self._calls: list[int] = []
        self._call_ended = threading.Condition()
        self._futures: set[Future[Any]] = set()
        self._accepted = threading.local()

    def __enter__(self) -> None:
        self._calls.append(0)
        if self.closed and not getattr(self._accepted, "before_close", False):
            self.__exit__()
            raise ClosedError("the operation is closed")

    def __exit__(self, *_: object) -> None:
        self._calls.pop()
        if self.closed:
            with self._call_ended:
                self._call_ended.notify_all()

    def mark(self, stream: Hashable, marker: Marker) -> None:
        self.markers[stream] = marker
        if len(self.markers) > _STREAMS_REMEMBERED:
            for key, old in list(self.markers.items()):
                if old.is_done():
                    self.markers.pop(key, None)

    def pin(self, executable: object) -> None:
        """Keep a plan until `close`, even if it is replaced or its operation is dropped: a graph has captured it."""
        _pinned.setdefault(self, {})[id(executable)] = executable

    async def in_thread(self, function: Callable[[], Result]) -> Result:
        """Await `function` on a worker. If the await is cancelled, what has started runs to its end."""

        def accepted() -> Result:
            self._accepted.before_close = True
            try:
                return function()
            finally:
                self._accepted.before_close = False

        with self:
            future = _workers("worker").submit(contextvars.copy_context().run, accepted)
            self._futures.add(future)
            future.add_done_callback(self._futures.discard)
        return await asyncio.wrap_future(future)

    def wait(self) -> None:
        """Return once the work submitted so far has ended."""
        wait(self._futures.copy())
        for marker in list(self.markers.values()):
            marker.wait()

    def close(self) -> None:
        """Refuse new calls, and wait for the others."""
        self.closed = True
        with self._call_ended:
            self._call_ended.wait_for(lambda: not self._calls)
        self.wait()
        self.markers.clear()
        _pinned.pop(self, None)
