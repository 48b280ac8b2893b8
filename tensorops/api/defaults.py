"""Options for code that cannot pass them."""

import itertools
import threading
import weakref
from contextvars import ContextVar, Token
from typing import Any

from tensorops.base.forking import new_lock
from tensorops.base.options import parse_options

Settings = tuple[tuple[str, Any], ...]

_lock = new_lock()
_for_process: Settings = ()
_for_block: ContextVar[Settings] = ContextVar("tensorops_defaults", default=())
_undecided: dict[object, tuple[int, dict[str, Any]]] = {}
"""Calls that may yet open a block, with their threads. Until that is known, no other thread may see them."""


def current_defaults() -> Settings:
    """Pairs of option and value, of which later ones win."""
    if not _undecided:
        return _for_process + _for_block.get()
    own = [options for thread, options in list(_undecided.values()) if thread == threading.get_ident()]
    return _for_process + tuple(pair for options in own for pair in options.copy().items()) + _for_block.get()


def _publish(key: object) -> None:
    global _for_process  # noqa: PLW0603
    with _lock:
        if key in _undecided:
            options = _undecided[key][1]
            _for_process = tuple((dict(_for_process) | options).items())
            for earlier in itertools.takewhile(lambda other: other is not key, list(_undecided)):
                for name in options:  # An earlier call that somebody still holds must not outrank this one.
                    _undecided[earlier][1].pop(name, None)
            del _undecided[key]


def set_defaults(**options: Any) -> None:
    """Set options for the operations that any thread builds from now on. Arguments and `defaults` blocks still win."""
    pending = defaults(**options)
    _publish(pending._key)


class defaults:  # noqa: N801 - it is called like a function.
    """Set options for a block, on this thread or task only: `with defaults(precision="tf32"):`. Arguments still win.

    Without `with`, prefer `set_defaults`: this reaches other threads only once the returned object is dropped.
    """

    def __init__(self, **options: Any) -> None:
        self._options, self._key = parse_options(options), object()
        self._tokens: list[Token[Settings]] = []
        with _lock:
            _undecided[self._key] = (threading.get_ident(), dict(self._options))
        weakref.finalize(self, _publish, self._key)

    def __enter__(self) -> None:
        with _lock:
            _undecided.pop(self._key, None)
        self._tokens.append(_for_block.set(_for_block.get() + tuple(self._options.items())))

    def __exit__(self, *_: object) -> None:
        _for_block.reset(self._tokens.pop())
