"""`compile`: a function that traces a `Program` for each kind of call that it meets."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, Unpack, overload

from tensorops.api.defaults import current_defaults
from tensorops.api.function_cache import compiled_functions
from tensorops.api.program import Program, check_callable
from tensorops.api.signatures import SharedOptions
from tensorops.api.spec_builder import settled_options
from tensorops.api.tracing.calls import check_options
from tensorops.api.tracing.function import name_of, trace_function
from tensorops.api.tracing.structure import flatten, is_scalar
from tensorops.api.tracing.tracer import TracedArray
from tensorops.base.bounded_cache import BoundedCache
from tensorops.base.errors import concerning
from tensorops.base.options import Autotune, parse_memory_limit, parse_options
from tensorops.runtime.recording import open_traces, traceable_among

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
        It has the function's name and docstring, and takes its arguments and keywords. PyTorch tensors get gradients.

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
    given, limit = parse_options(options), parse_memory_limit(memory_limit)
    if fn is None:
        return functools.partial(compile, memory_limit=memory_limit, **options)
    check_callable(fn)
    programs, name = BoundedCache[Program](PROGRAMS_KEPT), name_of(fn)
    compiled_functions.add(programs)

    def new_program(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Program:
        settled = settled_options({"autotune": Autotune.INCREMENTAL, **dict(current_defaults()), **given})
        program = Program.__new__(Program)
        program._adopt(trace_function(fn, arguments, keywords, None, settled, limit))
        return program

    @functools.wraps(fn)
    def compiled(*arguments: Any, **keywords: Any) -> Any:
        leaves: list[Any] = []
        with concerning(name):
            structure = flatten((arguments, keywords), leaves)
            if open_traces and isinstance(traced := traceable_among(*leaves), TracedArray):
                check_options(traced._trace.options, given)
                return _copied(fn(*arguments, **keywords))
            key = structure, tuple(map(_kind_of, leaves)), current_defaults()
            try:
                program = programs.get(key)
            except TypeError:  # Tracing names the argument that cannot be hashed.
                program = None
            program = program or programs.add(key, new_program(arguments, keywords))
            return program._execute_leaves(leaves, None, None)

    return compiled


def _copied(result: Any) -> Any:
    """Within another traced function too, a result shares no memory with the arguments."""
    arrays: list[Any] = []
    return flatten(result, arrays, scalars=False).build(map(copy.copy, arrays))


def _kind_of(leaf: Any) -> tuple[Any, ...]:
    """A program serves any strides, so those are left out."""
    return () if is_scalar(leaf) else (type(leaf), leaf.shape, leaf.dtype, str(getattr(leaf, "device", "")))
