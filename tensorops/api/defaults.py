"""Options for code that cannot pass them."""

from __future__ import annotations

import itertools
import threading
import weakref
from contextvars import ContextVar, Token
from typing import Any, Unpack

from tensorops.api.signatures import SharedOptions
from tensorops.base.forking import new_lock
from tensorops.base.options import parse_options

Settings = tuple[tuple[str, Any], ...]

_lock = new_lock()
_for_process: Settings = ()
_for_block: ContextVar[Settings] = ContextVar("tensorops_defaults", default=())
_undecided: dict[object, tuple[int, dict[str, Any]]] = {}
"""The thread and options of each `defaults` call that may yet open a `with` block. Other threads must not see them."""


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
                for name in options:  # An earlier call that is still undecided must not override this one.
                    _undecided[earlier][1].pop(name, None)
            del _undecided[key]


def set_defaults(**options: Unpack[SharedOptions]) -> None:
    """Set options for the operations that any thread builds from now on.

    The constructors and functions take the same options as keywords. A keyword wins over a `defaults` block, and a
    block wins over this. A choice is a member of its enum, or a string in any letter case.

    Parameters
    ----------
    **options
        Any of the options below. The others keep their values.

    Other Parameters
    ----------------
    autotune : str or Autotune, optional
        How a plan is chosen. The default is `"none"` for the classes, and `"incremental"` for the functions.

        - `"none"`: a cost model picks. Nothing is timed, but a kernel may be compiled.
        - `"patient"`: the same, and cuTENSOR plans with its slower and better model.
        - `"measure"`: a short list is compiled and timed on scratch arrays. If those do not fit, the cost model picks.
        - `"incremental"`: the first call starts at once, and the functions let similar shapes share a plan. When the
          calls have cost about as much as timing would, a background thread tunes while they go on. Results may then
          change in their last bits.
    tune_seconds : float, optional
        About how long timing may take, 3 seconds by default. It also scales the search for a contraction path.
    workspace : str, int or Workspace, optional
        The scratch memory that engines may use. It counts the copies made for casts, odd views and an overlapping
        `out`, but not the intermediates of a network.

        - `"default"`: a moderate amount, or more if timing shows a gain, up to a quarter of the device.
        - `"min"`: the least that each engine can work with, up to a quarter of the device.
        - `"max"`: all that may help, up to half of the device.
        - A limit such as `2**30`, `"1GiB"` or `"50%"`. A percentage is of the device's total memory.
    engine : str, Engine or None, optional
        `"cutensor"`, `"gemm"`, `"kernels"` or `"cpu"` requires that engine, and planning raises with its reason if it
        declines. With `None`, the default, the planner chooses.
    algorithm : str or Algorithm, optional
        cuTENSOR's algorithm: `"default"`, `"gett"`, `"tgett"` or `"ttgt"`. Any but the first selects cuTENSOR.
    jit : bool, optional
        `True` selects cuTENSOR and lets it compile a kernel, which takes seconds. The default is `False`.
    precision : str or Precision, optional
        The arithmetic that a pairwise step may use.

        - `"full"` (the default): any method that propagates infinities and NaNs, and whose largest error relative to
          `sum(abs(a * b))` is at most twice that of BLAS without TF32, or 4 eps. So single precision may run on tensor
          cores as split products, or in double precision.
        - `"strict"`: plain multiply-adds only.
        - `"tf32"`, `"bf16"` or `"fp16"`: a GPU may round single-precision inputs to that format. Only cuTENSOR goes
          below TF32. `"fp16"` also keeps a float16 network's intermediates in float16, where they can overflow. Without
          it they are float32, and its large steps round them to TF32.
    deterministic : bool, optional
        `True` gives the same bits on every call on one device and version, and ignores timings and the plan store. The
        default is `False`.
    blocking : bool, optional
        `True` makes a call on a GPU wait for its result. By default it returns once the work is queued on the stream.
    device : str or None, optional
        Where to run. With `None`, the default, that is where the operands are. With `"cuda:N"`, host operands go to
        that GPU and the result comes back. `"cpu"` also keeps an executor's workers off their GPUs.

    Raises
    ------
    ValueError
        If an option has a wrong value.
    TypeError
        If an option is unknown.

    Examples
    --------
    >>> to.set_defaults(precision="strict", tune_seconds=10)
    """
    pending = defaults(**options)
    _publish(pending._key)


class defaults:  # noqa: N801 - it is called like a function.
    """Set options for a `with` block, on this thread or task only. Keywords of a call still win.

    Without `with` it acts as `set_defaults` does, but other threads see the options only once the returned object is
    dropped.

    Parameters
    ----------
    **options
        The options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`,
        `blocking` and `device`, which `set_defaults` describes.

    Raises
    ------
    ValueError
        If an option has a wrong value.
    TypeError
        If an option is unknown.

    Examples
    --------
    >>> with to.defaults(precision="strict", autotune="none"):
    ...     float(to.einsum("i,i", [1.0, 2.0], [3.0, 4.0]))
    11.0
    """

    def __init__(self, **options: Unpack[SharedOptions]) -> None:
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
