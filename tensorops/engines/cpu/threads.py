"""Sharing work among threads. NumPy releases the GIL inside its loops."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="tensorops-tile")


os.register_at_fork(after_in_child=_helpers.cache_clear)


def share_out(items: Iterator[Item], work: Callable[[Item, int], None], threads: int) -> None:
    """Call `work(item, thread)` for each item. The caller takes part, so busy helpers only slow it down."""

    @np.errstate(all="ignore")
    def take_turns(thread: int) -> None:
        for item in items:
            work(item, thread)

    helpers = []
    try:
        with suppress(RuntimeError):  # Pools take no work once the main thread has ended.
            for thread in range(1, threads):
                helpers.append(_helpers().submit(take_turns, thread))
        take_turns(0)
    finally:
        for _ in items:  # After an interrupt, the helpers must stop before the arrays can go.
            pass
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
