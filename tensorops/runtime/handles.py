"""Ownership of native handles."""

import os
import weakref
from collections.abc import Callable


def release_with(owner: object, destroy: Callable[[int], object], handle: int) -> int:
    """Destroy `handle` when its one owner is dropped, and return it.

    Reference counts decide when, so a thread that is still launching can never lose its handle.
    """
    finalizer = weakref.finalize(owner, _destroy, destroy, handle, os.getpid())
    finalizer.atexit = False  # The driver frees everything at exit, and may be gone before we are.
    return handle


def _destroy(destroy: Callable[[int], object], handle: int, process: int) -> None:
    if process == os.getpid():  # CUDA cannot be called after a fork.
        destroy(handle)
