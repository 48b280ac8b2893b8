"""Calling a function on tracers, and turning what it returns into a `ProgramSpec`."""

import inspect
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from tensorops.api.tracing.arrays import Symbolic
from tensorops.api.tracing.structure import Leaf, Structure, check_hashable, flatten, is_traced_number
from tensorops.api.tracing.trace import ProgramTrace, UntraceableError
from tensorops.api.tracing.tracer import TracedArray
from tensorops.base import dtypes
from tensorops.base.block_structure import BlockStructure
from tensorops.base.errors import InvalidValueError, TensorOpsError
from tensorops.base.layout import ANYWHERE, HOST, packed_layout
from tensorops.base.options import Options
from tensorops.base.sizes import Share
from tensorops.plans.program_spec import NamedValue, Naming, ProgramSpec, empty_first
from tensorops.runtime.arrays import Library, layout_of, library_of
from tensorops.runtime.recording import open_traces

_LIBRARIES = ("tensorops", "numpy", "cupy", "torch", "jax", "opt_einsum")
"""A line of these packages is not the user's."""
_ABOUT_A_TRACER = re.compile("TracedArray|<traced |unexpected keyword argument '(out|where|initial)'")


class TracedFunction(NamedTuple):
    spec: ProgramSpec
    constants: Mapping[int, Any]
    """The arrays to copy, by their values' numbers."""
    arguments: Sequence[tuple[str, Structure]]
    """Those that each call brings, with their names."""
    result: Structure
    numbers: Sequence[int]
    """The arrays of the result that stand for Python numbers."""


def name_of(function: Callable[..., Any]) -> str:
    inner = getattr(function, "func", function)
    return str(getattr(inner, "__name__", type(inner).__name__))


def trace_function(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    constants: Collection[int] | None,
    options: Options,
    memory_limit: Share | int | None,
) -> TracedFunction:
    """`constants` lists positions among the `arguments`. If it is None, the function may capture no arrays either."""
    names, values = [*_parameter_names(function, len(arguments)), *keywords], [*arguments, *keywords.values()]
    leaves: list[list[Any]] = [[] for _ in values]
    structures = [flatten(value, leaves[n], scalars=n not in (constants or ())) for n, value in enumerate(values)]
    libraries = [library_of(leaf) for own in leaves for leaf in own]
    trace = ProgramTrace(
        options, constants is not None, any(library and library.sums_ellipsis for library in libraries)
    )
    inputs, given = _Inputs(trace, next((one for one in libraries if one and one.takes_numpy), None)), list[Any]()
    for position, (name, structure) in enumerate(zip(names, structures, strict=True)):
        check_hashable(structure, name)
        named = zip(structure.paths(name), leaves[position], strict=True)
        own = [inputs.add(path, kind, leaf, position in (constants or ())) for (path, kind), leaf in named]
        given.append(structure.build(iter(own)))
    before = _contents(given)
    open_traces.append(trace)
    try:
        returned = function(*given[: len(arguments)], **dict(zip(keywords, given[len(arguments) :], strict=True)))
        if _contents(given) != before:  # It has copies of the containers, so the caller would never see the change.
            raise UntraceableError(
                "it changes a list, a dict or an object that it was given", "return a new one instead"
            )
        results: list[Any] = []
        result = flatten(returned, results, scalars=False)
        arrays = list(map(TracedArray(trace, Symbolic((0,), dtypes.BOOL))._read, results))
        for library in set(filter(None, libraries)):
            arrays = [_as_result_of(library, trace, array) for array in arrays]
    except Exception as error:
        raise _at_the_users_line(error) from error.__cause__
    finally:
        trace.is_open = False
        open_traces.remove(trace)
    _check_returned(result, bool(arrays))
    outputs = [
        NamedValue(trace.new_output(array), path, packed_layout(array.shape, array.dtype, HOST))
        for array, (path, _) in zip(arrays, result.paths("result"), strict=True)
    ]
    spec = inputs.spec(name_of(function), outputs, options, memory_limit)
    variable = [pair for n, pair in enumerate(zip(names, structures, strict=True)) if n not in (constants or ())]
    copied = {one.value.number: array for one, array in inputs.constants.items()}
    return TracedFunction(spec, copied, variable, result, [n for n, x in enumerate(arrays) if x.is_weak])


def _as_result_of(library: Library, trace: ProgramTrace, array: Symbolic) -> Symbolic:
    dtype = library.result_dtype(array.dtype)
    return array if dtype == array.dtype else trace.astype(array, dtype)._replace(is_weak=array.is_weak)


class _Inputs:
    """Collects a program's scalars, arrays and constants."""

    def __init__(self, trace: ProgramTrace, converter: Library | None) -> None:
        """The `converter` is a library to whose arrays NumPy's will be converted."""
        self._converter = converter
        self._trace, self._scalars, self._arrays = trace, list[NamedValue](), list[NamedValue]()
        self.constants: dict[NamedValue, Any] = {}

    def add(self, name: str, structure: Structure, leaf: Any, is_constant: bool) -> TracedArray:
        if structure.kind is Leaf.SCALAR:
            array, value = self._trace.new_input((), dtypes.of_scalar(leaf))
            self._scalars.append(NamedValue(value, name, packed_layout((), value.dtype, ANYWHERE)))
            return TracedArray(self._trace, array._replace(is_weak=dtypes.is_weak(leaf)), is_scalar=True)
        layout = layout_of(leaf, 0)
        if self._converter and isinstance(leaf, np.ndarray) and not is_constant:
            layout = packed_layout(layout.shape, self._converter.result_dtype(dtypes.native(layout.dtype)), ANYWHERE)
        array, value = self._trace.new_input(
            layout.shape, dtypes.native(dtypes.parse_dtype(layout.dtype, f"the dtype of {name}"))
        )
        if is_constant:
            self.constants[NamedValue(value, name, layout)] = leaf
        else:
            self._arrays.append(NamedValue(value, name, layout))
        return TracedArray(self._trace, array._replace(is_weak=is_traced_number(leaf)), is_given=True)

    def spec(
        self, name: str, returned: Sequence[NamedValue], options: Options, memory_limit: Share | int | None
    ) -> ProgramSpec:
        trace, places = self._trace, [one.layout.device for one in (*self._arrays, *self.constants)]
        for count, (value, array) in enumerate(trace.captured.items(), start=1):
            self.constants[NamedValue(value, f"constant{count}", layout_of(array, 0))] = array
            places.append(layout_of(array, 0).device)
        device = options.device or next((place for place in places if place != ANYWHERE), HOST)
        outputs, positions = empty_first(returned)
        named = (*self._scalars, *self._arrays, *self.constants)
        constants = [one.value.number for one in self.constants]
        computation = trace.builder.computation([x.value for x in named], [x.value for x in outputs], constants)
        written = [(node, trace.builder.requests[node.result]) for node in trace.builder.nodes]
        naming = Naming({x.value: x.name for x in (*named, *outputs)}, {n: Counter(x) for n, x in trace.labels.items()})
        return ProgramSpec(
            name,
            computation,
            trace.table,
            tuple(self._scalars),
            tuple(self._arrays),
            outputs,
            positions,
            device,
            options,
            memory_limit,
            naming,
            written,
        )


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    rest = next((one.name for one in parameters if one.kind is one.VAR_POSITIONAL), "arguments")
    return [*names, *(f"{rest}[{position}]" for position in range(count - len(names)))][:count]


def _contents(given: list[Any]) -> tuple[Structure, list[int]]:
    arrays: list[Any] = []
    return flatten(given, arrays, scalars=False), list(map(id, arrays))


def _check_returned(result: Structure, has_arrays: bool) -> None:
    pending = [result]
    while pending:
        pending += (structure := pending.pop()).children
        if structure.kind is Leaf.FIXED and not isinstance(structure.keys[1], _FIXED_RESULTS):
            raise UntraceableError(
                f"it returns a {structure.keys[0].__name__}",
                "return arrays, numbers and strings, in tuples, lists, dicts, named tuples and dataclasses",
            )
    if not has_arrays:
        raise InvalidValueError("the function returns no array, so there is nothing to compute")


_FIXED_RESULTS = (int, float, complex, str, bytes, type(None), np.generic, np.dtype, range, slice, Enum, BlockStructure)


def _at_the_users_line(error: Exception) -> Exception:
    """Name the line in our own errors. Another library's error about a tracer becomes one of ours."""
    cause = error.__cause__ if isinstance(error.__cause__, UntraceableError) else error
    if not isinstance(cause, TensorOpsError):
        if not (isinstance(error, TypeError | ValueError | AttributeError) and _ABOUT_A_TRACER.search(str(error))):
            return error
        cause = UntraceableError(
            f"an array cannot be used like this ({error})", "use NumPy's functions and tensorops's"
        )
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _LIBRARIES and package not in sys.stdlib_module_names:
            summary = traceback.FrameSummary(frame.f_code.co_filename, line, frame.f_code.co_name)
            text = f", `{summary.line}`" if summary.line else ""
            cause.args = (f"{summary.filename}:{line}{text}: {cause.args[0]}",)
            break
    return cause.with_traceback(error.__traceback__)
