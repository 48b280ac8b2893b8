"""What the checks share: arrays on either device, exact comparison, and a gauge of memory."""

import gc
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import psutil

from bench import devices
from tensorops.base.forking import thread_pool

_MOST_BYTES_GAINED = 16 * 2**20
_MOST_OBJECTS_GAINED = 2000


class Usage(NamedTuple):
    host: int
    device: int
    objects: int


class Rig:
    def __init__(self, device: str) -> None:
        self.device, self.on_gpu = device, device == "cuda"
        self.xp = devices.arrays_for(device)

    def put(self, arrays: list[np.ndarray]) -> list[Any]:
        """Ready for use on any stream."""
        placed = [self.xp.asarray(array) for array in arrays]
        if self.on_gpu:
            self.xp.cuda.get_current_stream().synchronize()
        return placed

    def compare(self, result: Any, expected: np.ndarray, subject: object, stream: Any = None) -> None:
        fetched = result.get(stream=stream) if self.on_gpu else result
        require(fetched.dtype == expected.dtype and np.array_equal(fetched, expected), f"{subject} is wrong")

    def usage(self) -> Usage:
        """Once any tuning in the background has ended."""
        thread_pool("tuner", 1).submit(gc.collect).result()
        free, total = self.xp.cuda.runtime.memGetInfo() if self.on_gpu else (0, 0)
        return Usage(psutil.Process().memory_info().rss, total - free, sys.getallocatedblocks())


def whole_numbers(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """So small that every order of summation gives the same bits."""
    return rng.integers(-3, 4, shape).astype(dtype)


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def require_flat(before: Usage, after: Usage) -> str:
    host, device, objects = (late - early for early, late in zip(before, after, strict=True))
    growth = f"host {host // 1024:+,} KiB, device {device // 1024:+,} KiB, Python objects {objects:+,}"
    require(max(host, device) <= _MOST_BYTES_GAINED and objects <= _MOST_OBJECTS_GAINED, f"memory grew: {growth}")
    return growth


@contextmanager
def limited(kind: int, amount: int) -> Iterator[None]:
    """Lower one of this process's resource limits."""
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (amount, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)
