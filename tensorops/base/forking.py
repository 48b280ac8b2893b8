"""Locks, imports and thread pools that still work in a forked child, where the parent's other threads are gone."""

import functools
import importlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor  # This import fails once the main thread has ended, so it is early.
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

Value = TypeVar("Value")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_fork_delays: dict[int, threading.RLock] = {}
"""One lock per thread id. A fork first acquires them all, and so waits for every `delaying_forks` block."""
_forking = threading.RLock()


def at_fork(**handlers: Callable[[], object]) -> None:
    """`os.register_at_fork`, on the systems that fork."""
    if sys.platform != "win32":
        os.register_at_fork(**handlers)


def new_lock() -> threading.RLock:
    """A reentrant lock. A forked child finds it free, unless the thread that forked was holding it."""
    _locks.add(lock := threading.RLock())
    return lock


def delaying_forks() -> threading.RLock:
    """Return a context that makes forks wait, for work such as an import. Many threads may be inside at once."""
    thread = threading.get_ident()
    if thread not in _fork_delays:
        with _forking:
            _fork_delays[thread] = threading.RLock()
    return _fork_delays[thread]


def import_module(name: str) -> ModuleType:
    """Import a module that few calls need. A child forked in the middle of an import would wait for it forever.

    An import statement inside `delaying_forks` does the same, and keeps the module's types.
    """
    with delaying_forks():
        return importlib.import_module(name)


class cached_property(functools.cached_property[Value]):  # noqa: N801 - it stands in for the standard one.
    """A `cached_property` without the lock that, before Python 3.12, all instances share while one computes."""

    if not TYPE_CHECKING:  # The base class's overloads describe it.

        def __get__(self, instance, owner=None):
            return self if instance is None else instance.__dict__.setdefault(self.attrname, self.func(instance))


@functools.cache
def thread_pool(purpose: str, threads: int) -> ThreadPoolExecutor:
    """The process's pool for one purpose."""
    return ThreadPoolExecutor(threads, thread_name_prefix=f"tensorops-{purpose}")


def _before_fork() -> None:
    _forking.acquire()
    for lock in _fork_delays.values():
        lock.acquire()


def _after_fork() -> None:
    for lock in (*_fork_delays.values(), _forking):
        with suppress(RuntimeError):  # An interrupt may have ended `_before_fork` early.
            lock.release()


def _reset_in_child() -> None:
    _after_fork()
    thread_pool.cache_clear()
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_reset_in_child)
