"""Ownership of native handles, which a finalizer may release on any thread and at any moment."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cuda.bindings import driver

_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def current_context() -> int:
    """The calling thread's CUDA context, or 0 if it has none."""
    return int(driver.cuCtxGetCurrent()[1] or 0)


@contextmanager
def using_context(context: int) -> Iterator[None]:
    """Make a CUDA context current. On a thread without one, any runtime call would create one on GPU 0."""
    previous = current_context()
    try:
        driver.cuCtxSetCurrent(context)
        yield
    finally:
        driver.cuCtxSetCurrent(previous)


def allow_calls_during_capture() -> object:
    """Let this thread wait and free without spoiling any thread's graph capture. Return the former mode."""
    return driver.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]


@contextmanager
def despite_captures() -> Iterator[None]:
    mode = allow_calls_during_capture()
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(mode)


def when_dropped(owner: object, release: Callable[..., object], *arguments: object) -> None:
    """Call `release(*arguments)` when `owner` is dropped, in the present context and without spoiling a capture.

    Reference counts decide when, so a thread that is still launching can never lose what it uses.
    """
    finalizer = weakref.finalize(owner, _release, release, arguments, current_context(), os.getpid())
    finalizer.atexit = False  # The driver frees everything at exit, and may be gone before we are.


def release_with(owner: object, destroy: Callable[[int], object], handle: int) -> int:
    """Destroy `handle` when its one owner is dropped, and return it."""
    when_dropped(owner, destroy, handle)
    return handle


def _release(release: Callable[..., object], arguments: tuple[object, ...], context: int, process: int) -> None:
    if process == os.getpid():  # CUDA cannot be called after a fork.
        with using_context(context), despite_captures():
            release(*arguments)
