"""`compile`: a function that traces a `Program` for each kind of call that it meets."""

from __future__ import annotations

import copy
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, TypeVar, Unpack, overload

from tensorops.api.defaults import current_defaults
from tensorops.api.function_cache import compiled_functions
from tensorops.api.lifecycle import BY_TOKEN
from tensorops.api.program import Program, check_callable
from tensorops.api.signatures import SharedOptions
from tensorops.api.spec_builder import settled_options
from tensorops.api.tracing.calls import check_options
from tensorops.api.tracing.function import name_of, trace_function
from tensorops.api.tracing.structure import Structure, flatten, is_scalar, is_traced_number
from tensorops.api.tracing.tracer import TracedArray
from tensorops.base.bounded_cache import BoundedCache
from tensorops.base.dtypes import FLOAT64
from tensorops.base.errors import concerning
from tensorops.base.options import Autotune, parse_memory_limit, parse_options
from tensorops.runtime.arrays import library_of
from tensorops.runtime.recording import FrameworkHooks, is_dynamo_tracing, open_traces, traceable_among

Compiled = TypeVar("Compiled", bound=Callable[..., Any])

PROGRAMS_KEPT = 64


@overload
def compile(
    fn: Compiled, /, *, memory_limit: int | str | None = None, **options: Unpack[SharedOptions]
) -> Compiled: ...


@overload
def compile(
    fn: None = None, /, *, memory_limit: int | str | None = None, **options: Unpack[SharedOptions]
) -> Callable[[Compiled], Compiled]: ...


def compile(
    fn: Callable[..., Any] | None = None, /, *, memory_limit: int | str | None = None, **options: Unpack[SharedOptions]
) -> Any:
    """Make a function of arrays run as one program, with its equal parts shared, its sums factored and its work fused.

    It is also a decorator, with or without options. The function is traced once for each set of shapes, dtypes and
    fixed arguments, and the last 64 programs are kept. `Program` says what it may take, do and return. An array that it
    reaches without being given it is an error here, as that could change between calls.

    Parameters
    ----------
    fn
        The function. Without it, a decorator is returned.
    memory_limit
        A bound on intermediates and workspace together, such as `2**30`, `"8GiB"` or `"50%"`. See `Program`.
    **options
        `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`, `blocking`
        and `device`, which `set_defaults` describes.

    Returns
    -------
    callable
        It has the function's name and docstring, and takes its arguments and keywords.

    Raises
    ------
    TypeError
        If `fn` is no function. A call raises it if the function cannot be traced, and names the line and the remedy.
    ValueError
        If an option is wrong.

    Examples
    --------
    >>> @to.compile
    ... def commutator(a, b):
    ...     return a @ b - b @ a
    >>> commutator(np.array([[0, 1], [0, 0]]), np.array([[0, 0], [1, 0]])).tolist()
    [[1, 0], [0, -1]]
    """
    parse_options(options), parse_memory_limit(memory_limit)
    if fn is None:
        return functools.partial(compile, memory_limit=memory_limit, **options)
    return CompiledFunction(fn, memory_limit, options)


class CompiledFunction:
    """It stands in for its function, as a method and in a pickle too."""

    def __init__(self, fn: Callable[..., Any], memory_limit: Any, options: Mapping[str, Any]) -> None:
        check_callable(fn)
        functools.update_wrapper(self, fn)
        self._function, self._expression, self._as_given = fn, name_of(fn), (memory_limit, options)
        self._options, self._limit = parse_options(options), parse_memory_limit(memory_limit)
        self._programs, self._token = BoundedCache[Program](PROGRAMS_KEPT), os.urandom(16).hex()
        compiled_functions.add(self._programs)
        BY_TOKEN[self._token] = self

    def __repr__(self) -> str:
        return f"<compiled function {self._expression}>"

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce_ex__(self, protocol: Any) -> str | tuple[Any, ...]:
        """After a decorator, the function's name finds this object. Dask sends a script's functions by value."""
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self and (self.__module__ != "__main__" or protocol < 4):  # Older protocols have no dotted names.
            return name
        if found is self:
            self._function.__qualname__ = f"{name}.__wrapped__"
        return CompiledFunction, (self._function, *self._as_given)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_tracing():
            return FrameworkHooks.compiled_call(self, arguments, keywords)
        leaves: list[Any] = []
        with concerning(self._expression):
            structure = flatten((arguments, keywords), leaves)
            if open_traces and isinstance(traced := traceable_among(*leaves), TracedArray):
                check_options(traced._trace.options, self._options)
                return _copied(self._function(*arguments, **keywords))
            return self._program_for(arguments, keywords, structure, leaves)._execute_leaves(leaves, None, None)

    def _program_for(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any], structure: Structure, leaves: Sequence[Any]
    ) -> Program:
        key = structure, tuple(map(_kind_of, leaves)), current_defaults()
        try:
            program = self._programs.get(key)
        except TypeError:  # Tracing names the argument that cannot be hashed.
            program = None
        if program is None:
            settled = settled_options({"autotune": Autotune.INCREMENTAL, **dict(current_defaults()), **self._options})
            program = Program.__new__(Program)
            program._adopt(trace_function(self._function, arguments, keywords, None, settled, self._limit))
            program = self._programs.add(key, program)
        return program


def _copied(result: Any) -> Any:
    """Within another traced function too, a result shares no memory with the arguments."""
    arrays: list[Any] = []
    return flatten(result, arrays, scalars=False).build(map(copy.copy, arrays))


def _kind_of(leaf: Any) -> tuple[Any, ...]:
    """A program serves any strides, so those are left out."""
    if is_scalar(leaf):
        return ()
    shape = leaf.shape if type(leaf.shape) is tuple else tuple(map(int, leaf.shape))  # PyTorch's may hold symbols.
    kind = type(leaf), shape, leaf.dtype, str(getattr(leaf, "device", ""))
    if hasattr(leaf, "aval") and (library := library_of(leaf)):
        return *kind, is_traced_number(leaf), library.result_dtype(FLOAT64)
    return kind
