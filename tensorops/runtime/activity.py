"""The work that one operation has in flight, and the threads on which it is awaited."""

import contextvars
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import Any, Protocol, TypeVar, TypeVarTuple

from tensorops.base.errors import ClosedError
from tensorops.base.forking import import_module, new_lock, thread_pool

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_STREAMS_REMEMBERED = 64
_POOL_THREADS = 32
"""The pool's threads mostly sleep while the GPU works, so there are more of them than cores."""

_pinned: dict["Activity", dict[int, object]] = {}


class Marker(Protocol):
    """A point in a stream."""

    def is_done(self) -> bool: ...

    def wait(self) -> None: ...


async def wait_in_thread(function: Callable[[], Result]) -> Result:
    """Await a blocking wait. It runs in a separate pool, so it cannot take threads from the work it waits for."""
    asyncio = import_module("asyncio")
    return await asyncio.shield(asyncio.wrap_future(thread_pool("waiter", _POOL_THREADS).submit(function)))


class Activity:
    """Tracks which threads are inside a call of one operation, and the last work queued on each stream.

    Each thread holds its own lock during a call. A counter could be left wrong by an interrupt, but a lock is always
    released.
    """

    def __init__(self) -> None:
        self.closed = False
        self.markers: dict[Hashable, Marker] = {}
        self.backward: Activity | None = None
        """The activity of the operation's backward passes. `wait` and `close` wait for it, but never close it."""
        self._locks: dict[int, threading.RLock] = defaultdict(new_lock)
        self._futures: dict[Future[Any], int] = {}
        """The pending futures, each with the id of the process that runs it. A forked child must not wait for them."""
        self._accepted = threading.local()

    def call(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Call `function` unless the operation is closed. `close` waits for it to return."""
        with self.thread_lock():
            if self.closed:
                self.refuse_new_call()
            return function(*arguments)

    def thread_lock(self) -> threading.RLock:
        """What this thread holds during a call. The commonest calls take it directly, to save time."""
        return self._locks[threading.get_ident()]

    def refuse_new_call(self) -> None:
        """Once the operation is closed, only an awaited call that was accepted before may go on."""
        if not getattr(self._accepted, "before_close", False):
            raise ClosedError("the operation is closed")

    def mark(self, stream: Hashable, marker: Marker) -> None:
        self.markers[stream] = marker
        if len(self.markers) > _STREAMS_REMEMBERED:
            for key, old in list(self.markers.items()):
                if old.is_done():
                    self.markers.pop(key, None)

    def pin(self, captured: object) -> None:
        """Keep a plan or a workspace that a CUDA graph uses alive until `close`, even if its operation is dropped."""
        _pinned.setdefault(self, {})[id(captured)] = captured

    async def in_thread(self, function: Callable[[], Result]) -> Result:
        """Await `function` on a worker. If the await is cancelled, what has started runs to its end."""

        def accepted() -> Result:
            self._accepted.before_close = True
            try:
                return function()
            finally:
                self._accepted.before_close = False

        def submit() -> Future[Result]:
            future = thread_pool("worker", _POOL_THREADS).submit(contextvars.copy_context().run, accepted)
            self._futures[future] = os.getpid()
            future.add_done_callback(self._futures.pop)
            return future

        return await import_module("asyncio").wrap_future(self.call(submit))

    def wait(self) -> None:
        """Return once the work submitted so far has ended."""
        wait([future for future, process in self._futures.copy().items() if process == os.getpid()])
        for marker in list(self.markers.values()):
            marker.wait()
        if self.backward:
            self.backward.wait()

    def close(self) -> None:
        """Refuse new calls, and wait for those that have begun."""
        self.closed = True
        self._wait_for_calls()
        self.wait()
        self.markers.clear()
        _pinned.pop(self, None)

    def _wait_for_calls(self) -> None:
        for lock in list(self._locks.values()):
            with lock:
                pass
        if self.backward:
            self.backward._wait_for_calls()
