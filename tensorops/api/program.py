"""`Program`: a whole function of arrays, traced, factored and run as one operation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

import numpy as np

from tensorops.api.bound import BoundCall
from tensorops.api.contraction import positions_in
from tensorops.api.flat_program import FlatProgram, ProgramCall
from tensorops.api.lifecycle import Arguments, checking_arguments, while_open
from tensorops.api.signatures import SharedOptions, Stream
from tensorops.api.spec_builder import settled_options
from tensorops.api.tracing.function import TracedFunction, name_of, trace_function
from tensorops.api.tracing.structure import Leaf, Structure
from tensorops.base.errors import InvalidTypeError, InvalidValueError, concerning
from tensorops.base.options import parse_memory_limit
from tensorops.plans.program_spec import ProgramSpec
from tensorops.runtime.arrays import is_transformed
from tensorops.runtime.recording import FrameworkHooks, is_dynamo_tracing


class Program(FlatProgram):
    """A function of arrays, traced once and then run as a whole.

    Equal subexpressions are computed once, sums of products are factored, and elementwise work is fused. The result is
    what the function gives on NumPy arrays, up to rounding. `compile` does the same for whatever arguments come.

    Parameters
    ----------
    fn
        The function. It may use the functions of tensorops, arithmetic, NumPy's ufuncs, reductions, reshapes,
        transposes and basic indexing. An array that it reaches without being given it is copied as a constant.
    *arguments
        Arrays or `TensorSpec`s, in nested tuples, lists, dicts, named tuples and dataclasses. A Python float or
        complex, or a NumPy scalar, may differ in each call. Integers, strings, None and other hashables are fixed.
    constants
        The positions of the arguments that never change. Their arrays are copied, what follows from them alone is
        computed once, and `execute` does not take them.
    memory_limit
        A bound on intermediates and workspace together, such as `2**30`, `"8GiB"` or `"50%"`. Larger intermediates are
        computed in slices. The default is 80% of the free memory.
    **options
        `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`, `blocking`
        and `device`, which `set_defaults` describes. `precision="strict"` also forbids factoring.

    Raises
    ------
    TypeError
        If the function cannot be traced. The message names the line and the remedy.
    ValueError
        If a shape or an option is wrong.

    Examples
    --------
    >>> def step(x, h, dt):
    ...     return x - dt * to.einsum("ij,j->i", h, x), np.abs(x).max()
    >>> with to.Program(step, np.ones(2), np.eye(2), 0.1, constants=(1,)) as op:
    ...     x, largest = op.execute(np.array([1.0, -4.0]), 0.5)
    >>> x.tolist(), float(largest)
    ([0.5, -2.0], 4.0)
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        /,
        *arguments: Any,
        constants: int | Iterable[int] | None = (),
        memory_limit: int | str | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        check_callable(fn)
        with concerning(name_of(fn)):
            fixed = positions_in("constants", () if constants is None else constants, len(arguments))
            self._adopt(
                trace_function(fn, arguments, {}, fixed, settled_options(options), parse_memory_limit(memory_limit))
            )

    def _adopt(self, traced: TracedFunction) -> None:
        self._take(traced.spec, traced.arguments, traced.result, traced.numbers)
        self._copy_constants(traced.constants)

    def _take(
        self, spec: ProgramSpec, parameters: Sequence[tuple[str, Structure]], returns: Structure, numbers: Sequence[int]
    ) -> None:
        super().__init__(spec)
        self._parameters, self._returns, self._numbers = parameters, returns, numbers
        kinds = [kind.kind for name, structure in parameters for _, kind in structure.paths(name)]
        self._scalar_positions = [position for position, kind in enumerate(kinds) if kind is Leaf.SCALAR]

    def execute(self, *arguments: Any, out: Any = None, stream: Stream = None) -> Any:
        """Compute what the function returns for these arguments.

        On a GPU the work is queued, and the call returns at once.

        Parameters
        ----------
        *arguments
            Those of the constructor, less the constants. The arrays' shapes and dtypes must be the same, and so must
            all that was fixed.
        out
            The arrays to write, in the structure of the result. They may overlap the arguments.
        stream
            The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.

        Returns
        -------
        object
            The structure that the function returns, with `out`'s arrays or with new ones in C order. A new 0-d NumPy
            result is returned as a scalar.

        Raises
        ------
        ValueError
            If a shape, a device or a fixed value differs.
        TypeError
            If a dtype or the structure differs.
        MemoryError
            If the results or the workspace do not fit, or `memory_limit` cannot be met.
        RuntimeError
            If the operation is closed.

        Examples
        --------
        >>> x = np.array([1.0, 2.0])
        >>> op = to.Program(lambda x: 2 * x + 1, x)
        >>> op.execute(x, out=x).tolist()
        [3.0, 5.0]
        """
        if is_dynamo_tracing() and out is None and stream is None:
            return FrameworkHooks.compiled_call(self, arguments, {})
        with concerning(self._expression):
            return self._execute_leaves(self._leaves(arguments), self._outs(out), stream)

    @checking_arguments
    async def execute_async(self, *arguments: Any, out: Any = None, stream: Stream = None) -> Any:
        """Compute as `execute` does, and return once the results are complete.

        The event loop runs meanwhile. Without `stream`, the work runs on a pooled stream, after the work already queued
        on the current one.

        Parameters
        ----------
        *arguments
            Those of the constructor, less the constants.
        out
            The arrays to write, in the structure of the result. They may overlap the arguments.
        stream
            The CUDA stream to run on, or its raw handle.

        Returns
        -------
        object
            What `execute` returns.

        Raises
        ------
        ValueError
            If a shape, a device or a fixed value differs.
        TypeError
            If a dtype or the structure differs, or a tensor requires a gradient.
        RuntimeError
            If the operation is closed.

        Examples
        --------
        >>> import asyncio
        >>> op = to.Program(lambda x: x.T @ x, np.eye(2))
        >>> asyncio.run(op.execute_async(2 * np.eye(2))).tolist()
        [[4.0, 0.0], [0.0, 4.0]]
        """
        with concerning(self._expression):
            call = self._call_for(arguments, out)
            await self._run_async(call, stream)
            return self._returned(self._in_order(call), as_scalars=out is None)

    @checking_arguments
    @while_open
    def bind(self, *arguments: Any, out: Any = None, stream: Stream = None) -> BoundCall[Any]:
        """Fix all the arguments of `execute`, so that a call costs only its launch.

        Parameters
        ----------
        *arguments
            Those of the constructor, less the constants. Each call reads the arrays' present contents.
        out
            The arrays to write, in the structure of the result. By default they are allocated now.
        stream
            The CUDA stream to run on, or its raw handle. The default is the current one.

        Returns
        -------
        BoundCall
            Calling it runs the program, and returns the same arrays each time.

        Raises
        ------
        ValueError
            If a shape, a device or a fixed value differs.
        TypeError
            If a dtype or the structure differs, or the arrays are JAX's.
        RuntimeError
            If the operation is closed.

        Examples
        --------
        >>> x = np.ones(2)
        >>> double = to.Program(lambda x: x + x, x).bind(x, out=x)
        >>> _ = double(), double()
        >>> x.tolist()
        [4.0, 4.0]
        """
        call = self._call_for(arguments, out)
        mark = call.library.mark_written

        def result() -> tuple[Any, Any]:
            arrays = self._in_order(call)
            return self._returned(arrays, as_scalars=False), mark and (lambda _: list(map(mark, arrays)))

        return self._bound_call(call, stream, result)

    def _leaves(self, arguments: Sequence[Any]) -> list[Any]:
        if len(arguments) != len(self._parameters):
            names = ", ".join(name for name, _ in self._parameters)
            raise InvalidValueError(
                f"the program takes {len(self._parameters)} argument(s) ({names}), not {len(arguments)}"
            )
        leaves: list[Any] = []
        for (name, structure), argument in zip(self._parameters, arguments, strict=True):
            structure.collect(argument, name, leaves)
        return leaves

    def _outs(self, out: Any) -> list[Any] | None:
        if out is None:
            return None
        leaves: list[Any] = []
        self._returns.collect(out, "out", leaves)
        return leaves

    def _arrays_and_scalars(self, leaves: list[Any]) -> Arguments:
        scalars = [leaves.pop(position) for position in reversed(self._scalar_positions)]
        return leaves, tuple(scalars[::-1])

    def _call_for(self, arguments: Sequence[Any], out: Any) -> ProgramCall:
        return self._new_call(*self._arrays_and_scalars(self._leaves(arguments)), self._outs(out))

    def _execute_leaves(self, leaves: list[Any], outs: list[Any] | None, stream: Stream) -> Any:
        return self._returned(self._execute(self._arrays_and_scalars(leaves), outs, stream), as_scalars=outs is None)

    def _returned(self, results: Sequence[Any], as_scalars: bool) -> Any:
        arrays = list(results)
        if as_scalars and type(arrays[0]) is np.ndarray:
            arrays = [array if array.ndim else array[()] for array in arrays]
        for position in self._numbers if as_scalars else ():  # As an array, it would widen the dtypes that it meets.
            arrays[position] = arrays[position] if is_transformed(arrays[position]) else arrays[position].item()
        return self._returns.build(iter(arrays))


def check_callable(function: Any) -> None:
    if not callable(function):
        raise InvalidTypeError(f"a program is made from a function, not from {type(function).__name__}")
