"""`Map`: a Python function of the operands' elements, traced and run as one step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from tensorops.api.bound import BoundCall
from tensorops.api.function_cache import operation_for
from tensorops.api.lifecycle import Arguments, Operation, checking_arguments
from tensorops.api.map_form import Coordinate, MapForm, Relayout, Role, ScalarOperand, role_of
from tensorops.api.operator_arguments import read_function, read_reduction
from tensorops.api.signatures import (
    Array,
    Description,
    MapKeywords,
    Operand,
    OperatorLike,
    Result,
    SharedOptions,
    Stream,
)
from tensorops.api.spec_builder import read_dtype, read_out
from tensorops.base import dtypes
from tensorops.base.errors import InvalidTypeError, InvalidValueError, TensorOpsError, concerning
from tensorops.base.layout import HOST, Layout
from tensorops.ir.notation import Subscripts, spell, split_arguments
from tensorops.runtime.arrays import NUMPY, Call, allocate, gpu_library
from tensorops.runtime.recording import (
    FrameworkHooks,
    Invocation,
    NeedsFrameworkError,
    is_intercepted,
    open_traces,
    traceable_among,
)
from tensorops.scalar.tracing import Trace


def _arrays(operands: Sequence[Any], roles: Sequence[Role]) -> list[Any]:
    return [operand for operand, role in zip(operands, roles, strict=True) if role is None]


def _split(arguments: tuple[Any, ...]) -> tuple[str | Subscripts, Any, tuple[Any, ...]]:
    """The expression, the function and the operands. In the interleaved form the function comes first."""
    if len(arguments) < 3:
        raise InvalidValueError("give an expression, a function and at least one operand")
    if callable(arguments[0]):
        expression, operands = split_arguments(arguments[1:])
        return expression, arguments[0], operands
    if not isinstance(arguments[0], (str, bytes, Subscripts)):
        raise InvalidTypeError(f"a map starts with an expression or a function, not {type(arguments[0]).__name__}")
    return split_arguments(arguments[:1])[0], arguments[1], arguments[2:]


class Map(Operation):
    """`D = fn(*operands)`, reduced over the dropped modes by `reduce`, as `Map(expr, fn, *operands)`.

    `fn` is called here, once, on symbols that stand for one element each, so it keeps the values that it captures now.
    It then runs as one fused kernel, or tile by tile on the CPU.

    Parameters
    ----------
    *arguments
        An einsum string, the function `fn`, and then the operands. The interleaved form has the function first, as in
        `(fn, a, [0, 1], b, [1], [0])`. `fn` takes one element of each operand, and may also be an operator's name. An
        operand is one of these:

        - An array, whose elements `fn` sees in the array's own dtype.
        - A Python or NumPy scalar, which has an empty term. The empty terms may be left out, all together.
        - A `Coordinate`, which gives `fn` the index along its modes.

        A `TensorSpec` may stand for an array.
    reduce
        The reduction over the modes that the result lacks, given like `op` of `Reduction`. Without one, no mode may be
        dropped and the implicit result has every label.
    out
        An array or `TensorSpec` that describes the result. By default the result is in C order.
    dtype
        The dtype of the result, to which it is converted as by `astype`. If that is wider, a reduction accumulates in
        it. By default each step has NumPy's type, and `"add"` and `"mul"` reduce bools and integers in 64 bits.
    **options
        The options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`,
        `blocking` and `device`, which `set_defaults` describes.

    Raises
    ------
    ValueError
        If the expression, a shape or an option is wrong.
    TypeError
        If `fn` does something that cannot be traced. The message says what to write instead.

    Examples
    --------
    >>> a = np.array([[1, 2], [3, 4]])
    >>> with to.Map("ij->i", lambda x: x * x, a, reduce="add") as op:
    ...     op.execute(a).tolist()
    [5, 25]
    """

    def __init__(
        self,
        *arguments: Description | Coordinate | Callable[..., Any],
        reduce: OperatorLike | None = None,
        out: Description | None = None,
        dtype: Any = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        expression, function, operands = _split(arguments)
        with concerning(spell(expression)):
            trace, target = read_function(function, "fn", len(operands)), read_out(out)
            how = None if reduce is None else read_reduction(reduce, "reduce")
            requested = None if target is None else read_dtype(target.dtype, "the dtype of out")
            requested = requested if dtype is None else read_dtype(dtype)
            self._roles = tuple(role_of(operand) for operand in operands)
            self._form = MapForm(expression, operands, self._roles, trace, how, requested)
            super().__init__(self._form.spec(target, options))

    def execute(
        self, *operands: Operand[Array] | Coordinate, out: Result | None = None, stream: Stream = None
    ) -> Result:
        """Compute `D = fn(*operands)`, reduced over the dropped modes.

        The arrays may have other strides or alignment than the constructor's, but not another shape or dtype. On a GPU,
        the call returns once the work is queued.

        Parameters
        ----------
        *operands
            All the operands, in the constructor's order. A scalar may have another value, which compiles nothing.
        out
            The array to write, which may be an operand. If a label repeats in the result, `out` is required and only
            that diagonal is written.
        stream
            The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.

        Returns
        -------
        array
            `out`, or else a new array of the operands' library.

        Raises
        ------
        ValueError
            If the arrays differ in number, shape or device from those that the operation was built for.
        TypeError
            If a dtype differs, or a scalar does not fit the result.
        RuntimeError
            If the operation is closed.

        Examples
        --------
        >>> a = np.array([[1, 2], [3, 4]])
        >>> op = to.Map("ij->i", lambda x: x * x, a, reduce="add")
        >>> op.execute(a).tolist()
        [5, 25]
        """
        return self._execute((operands, ()), out, stream)

    def _execute_directly(self, arguments: Arguments, out: Any, stream: Any) -> Any:
        return super()._execute_directly(self._arguments(*arguments[0], out=out), out, stream)

    @checking_arguments
    async def execute_async(
        self, *operands: Operand[Array] | Coordinate, out: Result | None = None, stream: Stream = None
    ) -> Result:
        """Compute the same as `execute`, and return once the result is complete.

        The event loop runs meanwhile. Without `stream`, the work runs on a pooled stream, after the work already queued
        on the current one. If the await is cancelled, `out` is unspecified until `synchronize`.

        Parameters
        ----------
        *operands
            All the operands, in the constructor's order. A scalar may have another value, which compiles nothing.
        out
            The array to write, which may be an operand. If a label repeats in the result, `out` is required and only
            that diagonal is written.
        stream
            The CUDA stream to run on, or its raw handle.

        Returns
        -------
        array
            `out`, or else a new array of the operands' library.

        Raises
        ------
        ValueError
            If the arrays differ in number, shape or device from those that the operation was built for.
        TypeError
            If a dtype differs, or a scalar does not fit the result.
        RuntimeError
            If the operation is closed.

        Examples
        --------
        >>> import asyncio
        >>> a = np.array([[1, 2], [3, 4]])
        >>> op = to.Map("ij->i", lambda x: x * x, a, reduce="add")
        >>> asyncio.run(op.execute_async(a)).tolist()
        [5, 25]
        """
        return await self._execute_async(*operands, out=out, stream=stream)

    @checking_arguments
    def bind(
        self, *operands: Operand[Array] | Coordinate, out: Result | None = None, stream: Stream = None
    ) -> BoundCall[Result]:
        """Check and plan a call of `execute` once, so that repeating it only launches the work.

        Parameters
        ----------
        *operands
            All the operands, in the constructor's order. A scalar may have another value, which compiles nothing.
        out
            The array to write, which may be an operand. If a label repeats in the result, `out` is required and only
            that diagonal is written.
        stream
            The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.

        Returns
        -------
        BoundCall
            A callable that reads these arrays and writes the same result array each time.

        Raises
        ------
        ValueError
            If the arrays differ in number, shape or device from those that the operation was built for.
        TypeError
            If a dtype differs, a scalar does not fit the result, or the result would be a JAX array.
        RuntimeError
            If the operation is closed.

        Examples
        --------
        >>> a = np.array([[1, 2], [3, 4]])
        >>> op = to.Map("ij->i", lambda x: x * x, a, reduce="add")
        >>> step = op.bind(a)
        >>> step().tolist()
        [5, 25]
        """
        return self._bind(*operands, out=out, stream=stream)

    def _arguments(self, *operands: Any, out: Any) -> Arguments:
        self._check_roles(operands)
        return _arrays(operands, self._roles), self._form.words(operands)

    def _check_roles(self, operands: Sequence[Any]) -> None:
        if len(operands) != len(self._roles):
            raise InvalidValueError(f"the operation takes {len(self._roles)} operand(s), not {len(operands)}")
        for position, (operand, role) in enumerate(zip(operands, self._roles, strict=True)):
            if not _can_play(operand, role):
                given, needed = _described(role_of(operand)), _described(role)
                raise InvalidTypeError(f"operand {position} is {given}, but the operation is for {needed}")

    def _accept(self, call: Call, scalars: tuple[Any, ...]) -> Call:
        form = self._form
        if form.writes_diagonal and not call.has_result:
            raise InvalidValueError("a label repeats in the result, so pass out=, whose diagonal is then written")
        if None not in self._roles:  # The result stands in as the one input.
            call = call if call.has_result else Call([], self._new_result())
            call.pointers, call.arrays, call.layouts = 2 * call.pointers, 2 * call.arrays, 2 * call.layouts
        if form.writes_diagonal:
            call.layouts = tuple(form.on_diagonals([Layout(*fields) for fields in call.layouts]))
        call.scalars, call.result_layout = scalars, self._spec.result
        return call

    def _new_result(self) -> Any:
        self._check_fits(self._spec.result)
        with self._device.active():
            return allocate(NUMPY if self._device.name == HOST else gpu_library(), self._spec.result, "result")[0]


def _can_play(operand: Any, role: Role) -> bool:
    own = role_of(operand)
    if isinstance(role, ScalarOperand) and isinstance(own, ScalarOperand):
        return dtypes.keeps_kind(own.dtype, role.dtype)
    return own == role or (role is None and isinstance(own, ScalarOperand))


def _described(role: Role) -> str:
    if isinstance(role, ScalarOperand):
        return f"a scalar of {role.dtype}"
    return "an array" if role is None else repr(role)


class _CachedMap(Map):
    """Built by the cache, which passes the arrays apart from the rest."""

    def __init__(self, expr: Any, /, *layouts: Layout, fn: Trace, roles: Sequence[Role], **keywords: Any) -> None:
        arrays = iter(layouts)
        arguments: list[Any] = [expr, fn, *(next(arrays) if role is None else role for role in roles)]
        super().__init__(*arguments, **keywords)


def map(
    *arguments: Operand[Array] | Coordinate | Callable[..., Any],
    out: Result | None = None,
    stream: Stream = None,
    **keywords: Unpack[MapKeywords],
) -> Result:
    """Compute `D = fn(*operands)`, reduced over the dropped modes by `reduce`, as `map(expr, fn, *operands)`.

    `fn` is traced on every call, and runs as one fused kernel, or tile by tile on the CPU. A number that it captures is
    part of the kernel, so pass a value that changes often as a scalar operand.

    Parameters
    ----------
    *arguments
        An einsum string, the function `fn`, and then the operands. The interleaved form has the function first, as in
        `(fn, a, [0, 1], b, [1], [0])`. `fn` takes one element of each operand, and may also be an operator's name. An
        operand is one of these:

        - An array, whose elements `fn` sees in the array's own dtype.
        - A Python or NumPy scalar, which has an empty term. The empty terms may be left out, all together.
        - A `Coordinate`, which gives `fn` the index along its modes.
    out
        The array to write, which may be an operand. If a label repeats in the result, `out` is required and only that
        diagonal is written.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
    **keywords
        The other parameters below, and the options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`,
        `jit`, `precision`, `deterministic`, `blocking` and `device`, which `set_defaults` describes.

    Other Parameters
    ----------------
    dtype : dtype, optional
        The dtype of the result, to which it is converted as by `astype`. If that is wider, a reduction accumulates in
        it. By default each step has NumPy's type, and `"add"` and `"mul"` reduce bools and integers in 64 bits.
    reduce : str or callable, optional
        The reduction over the modes that the result lacks, given like `op` of `Reduction`. Without one, no mode may be
        dropped and the implicit result has every label.

    Returns
    -------
    array
        `out`, or else a new array of the operands' library. With no arrays among the operands it is NumPy's, or CuPy's
        under `device="cuda:N"`.

    Raises
    ------
    ValueError
        If the expression, a shape or an option is wrong.
    TypeError
        If `fn` does something that cannot be traced. The message says what to write instead.
    MemoryError
        If the result or the workspace does not fit.

    Examples
    --------
    >>> a = np.array([[1, 2], [3, 4]])
    >>> to.map("ij,j->i", lambda x, y: np.where(x > 1, x, y), a, [9, 0], reduce="max").tolist()
    [9, 4]
    """
    expression, function, operands = _split(arguments)
    try:
        return run_map(expression, function, operands, out, stream, keywords)
    except TensorOpsError as error:
        error.concerning(spell(expression))
        raise


def run_map(
    expression: str | Subscripts,
    function: Any,
    operands: Sequence[Any],
    out: Any,
    stream: Any,
    keywords: Mapping[str, Any],
    relayout: Relayout | None = None,
) -> Any:
    if "fn" in keywords or "roles" in keywords:
        raise InvalidTypeError("the function and the operands are given by position")
    if open_traces and not relayout and (tracer := traceable_among(*operands, out)) is not None:
        return tracer._record(
            Invocation(Map, expression, {**keywords, "fn": function}, (*operands, None), (), out, stream)
        )
    if relayout:
        return run_map_directly(expression, function, operands, out, stream, keywords, relayout)
    if not is_intercepted(operands):
        try:
            return run_map_directly(expression, function, operands, out, stream, keywords)
        except NeedsFrameworkError:
            pass
    return FrameworkHooks.run(Invocation(Map, expression, {**keywords, "fn": function}, operands, (), out, stream))


def run_map_directly(
    expression: str | Subscripts,
    function: Any,
    operands: Sequence[Any],
    out: Any,
    stream: Any,
    keywords: Mapping[str, Any],
    relayout: Relayout | None = None,
) -> Any:
    roles = tuple(role_of(operand) for operand in operands)
    call, count = Call(_arrays(operands, roles), out), roles.count(None)
    if relayout:
        layouts = [Layout(*fields) for fields in call.layouts]
        call.layouts = tuple((relayout.inputs if n < count else relayout.out)(one) for n, one in enumerate(layouts))
    keywords = {**keywords, "fn": read_function(function, "fn", len(operands)), "roles": roles}
    operation: Any = operation_for(_CachedMap, expression, call, count, keywords)
    return operation._run(operation._accept(call, operation._form.words(operands)), stream)
