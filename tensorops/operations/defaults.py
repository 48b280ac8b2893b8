"""Options for code that cannot pass them."""

import threading
from contextvars import ContextVar, Token
from typing import Any

from tensorops.problem.options import parse_options

Settings = tuple[tuple[str, Any], ...]

_MOST_LAYERS = 64
_lock = threading.Lock()
_layers: list[dict[str, Any]] = []
_for_process: Settings = ()
_for_block: ContextVar[Settings] = ContextVar("tensorops_defaults", default=())


def current_defaults() -> Settings:
    """Pairs of option and value, of which later ones win."""
    return _for_process + _for_block.get()


def _merged(layers: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: value for layer in layers for name, value in layer.items()}


def _replace_layers(layers: list[dict[str, Any]]) -> None:
    global _for_process  # noqa: PLW0603
    _layers[:] = [_merged(layers[:-_MOST_LAYERS]), *layers[-_MOST_LAYERS:]]
    _for_process = tuple(_merged(_layers).items())


class defaults:  # noqa: N801 - it is called like a function.
    """Set options for the operations built from now on. Arguments given to an operation still win.

    On its own, `defaults(precision="tf32")` holds for the process. As `with defaults(...):` it holds
    inside the block, for this thread or task only.
    """

    def __init__(self, **options: Any) -> None:
        self._options = parse_options(options)
        self._tokens: list[Token[Settings]] = []
        with _lock:
            _replace_layers([*_layers, self._options])

    def __enter__(self) -> None:
        # Only now is it known that the call was meant for a block. Other threads' layers must stay.
        with _lock:
            _replace_layers([layer for layer in _layers if layer is not self._options])
        self._tokens.append(_for_block.set(_for_block.get() + tuple(self._options.items())))

    def __exit__(self, *_: object) -> None:
        _for_block.reset(self._tokens.pop())
