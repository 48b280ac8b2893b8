"""Sharing tiles among threads. NumPy releases the GIL inside its loops.

An interrupt can leave a `Future` or a `Condition` locked for good, so this uses only queues and locks written in C.
"""

import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import FrameType
from typing import Any

import numpy as np

from tensorops.base.forking import at_fork

Work = Callable[[Any, int], Iterator[None]]
"""A function that takes an item and the number of a thread, computes the item's tiles, and yields after each."""


def share_out(items: Iterator[Any], work: Work, threads: int) -> None:
    """Do the `work` for each item. The caller is one of the `threads`, so it finishes even if the pool is busy.

    After an error or an interrupt, each thread finishes its present tile and no more.
    """
    team = _Team(items, work, threads, sys._getframe(1))
    try:
        for thread in range(1, threads):
            _pool().submit(partial(team.help, thread), threads - 1)
        team.take_work(0)
        team.wait()
    except BaseException:
        team.stopped = True
        despite_interrupts(team.wait)
        raise
    if team.errors:
        raise team.errors.pop()


def despite_interrupts(clean_up: Callable[[], object]) -> None:
    """Call `clean_up` until it gets to its end, and only then raise what interrupted it. It must be repeatable."""
    try:
        clean_up()
    except BaseException:
        despite_interrupts(clean_up)
        raise


class _Team:
    """The threads that share one call's tiles."""

    def __init__(self, items: Iterator[Any], work: Work, threads: int, caller: FrameType) -> None:
        self.stopped = False
        self.errors: list[Exception] = []
        self._items, self._work = items, work
        self._busy = [threading.Lock() for _ in range(threads)]
        # Tiles are raw pointers into arrays that the calling frames own. Holding those frames keeps the memory alive
        # even if interrupts come so fast that the caller leaves without waiting.
        self._caller: FrameType | None = caller

    @np.errstate(all="ignore")
    def take_work(self, thread: int) -> None:
        while not self.stopped and (item := next(self._items, None)) is not None:
            for _ in self._work(item, thread):
                if self.stopped:
                    return

    def help(self, thread: int) -> None:
        with self._busy[thread]:
            try:
                self.take_work(thread)
            except Exception as error:
                self.errors.append(error)
                self.stopped = True

    def wait(self) -> None:
        """Wait for the threads that have started. Those that start later find nothing to do."""
        for lock in self._busy:
            with lock:
                pass
        self._caller = None


class _ThreadPool:
    """Threads that are started when they are first needed."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._count = 0

    def submit(self, task: Callable[[], None], threads_wanted: int) -> None:
        if self._count < threads_wanted:
            with suppress(RuntimeError):  # No thread can start once the main thread has ended.
                threading.Thread(target=self._serve, name="tensorops-tile", daemon=True).start()
                self._count += 1
        if self._count:
            self._tasks.put(task)

    def _serve(self) -> None:
        while True:
            self._tasks.get()()


_pool = cache(_ThreadPool)
at_fork(after_in_child=_pool.cache_clear)
