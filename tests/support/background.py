"""Waiting for what tensorops does on its own threads."""

import threading

from tensorops.base.forking import thread_pool
from tensorops.engines.generic.offers import COMPILER_THREADS


def finish_background_work():
    """A pool has finished all earlier work once each of its threads waits at one barrier."""
    for purpose, threads in ("compiler", COMPILER_THREADS), ("tuner", 1):
        barrier = threading.Barrier(threads)
        for waiting in [thread_pool(purpose, threads).submit(barrier.wait) for _ in range(threads)]:
            waiting.result()
