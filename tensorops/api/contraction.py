"""The contraction of one operand or thousands."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from tensorops.api.addend import with_addend
from tensorops.api.block_tensor import block_calls, has_blocks
from tensorops.api.bound import BoundCall
from tensorops.api.copies import PLAIN_OPTIONS, copies_on
from tensorops.api.lifecycle import Arguments, Operation, checking_arguments, while_open
from tensorops.api.scalars import convert_scalar
from tensorops.api.signatures import Array, Description, Operand, Result, Scalar, SemiringLike, SharedOptions, Stream
from tensorops.api.spec_builder import building_spec
from tensorops.base import dtypes
from tensorops.base.errors import InvalidTypeError, InvalidValueError, concerning
from tensorops.base.forking import delaying_forks
from tensorops.base.layout import HOST, Layout
from tensorops.base.options import parse_flag
from tensorops.base.spec import RawTensor, TensorSpec
from tensorops.compiler import scaling
from tensorops.compiler.target import ResultForm
from tensorops.plans.plan_file import File
from tensorops.runtime.arrays import NUMPY, Call, allocate, gpu_library, still_writable, untracked
from tensorops.runtime.recording import never_traced
from tensorops.scalar.formula import Factor, Product
from tensorops.scalar.operators import UnaryOperator

if TYPE_CHECKING:
    from tensorops.api.in_parts import InParts


class Contraction(Operation):
    """`D = alpha * sum(product of the operands) + beta * C`, summed over the modes that the result lacks.

    It takes any number of operands, is planned once, and may then run many times from any thread. A copy of it is
    planned and closed on its own.

    Parameters
    ----------
    expr
        An einsum string. In the interleaved form this is the first operand, each operand is followed by a list of its
        labels, and a list of the result's labels may come last.
    *operands
        The operands, as arrays or `TensorSpec`s. Only their descriptions are kept, except for `constants`.
    conj
        The positions of the operands to conjugate.
    semiring
        A name from `Semiring`, or a tuple `(add, multiply, identity)`, to replace the sum and the product. `alpha` must
        then be 1, and `beta` 0 or 1.
    optimize
        The order in which three or more operands are contracted:

        - `"auto"` takes the path with the lowest predicted time that its search finds.
        - `"input-order"` takes the operands from left to right.
        - `"cotengra"` and `"cutensornet"` run that library's search. The latter needs cuQuantum, but no GPU.
        - Any other name is a finder of opt_einsum, such as `"greedy"`, `"dp"` or `"optimal"`, a name registered with
          it, or a preset of cotengra. An opt_einsum optimizer works too.
        - A linear path, such as `explain().path`, is followed as it is. A cotengra tree also gives its sliced modes.
    constants
        The positions of operands that never change. They are copied to the device now, and left out of every call.
        Steps that depend only on them run once, at planning, if their results fit in half of the memory limit.
    memory_limit
        A bound on all intermediates and workspace together, which is met by slicing. It does not count the operands,
        the result or the scratch arrays of timing. It is a number of bytes, a size such as `"8GiB"`, or a share of the
        device's total memory such as `"50%"`. The default is 80% of what is free at planning after room for the result,
        or 80% of the total under `deterministic=True`.
    out
        An array or `TensorSpec` that describes the result. By default the result is in C order.
    dtype
        The dtype of the result. The default is that of `out`, or else the operands' promoted dtype.
    **options
        The options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`,
        `blocking` and `device`, which `set_defaults` describes.

    Raises
    ------
    ValueError
        If the expression, a shape or an option is wrong.
    TypeError
        If a dtype, a scalar or the kind of an argument does not suit the operation.

    Examples
    --------
    >>> a = np.array([[1, 2], [3, 4]])
    >>> with to.Contraction("ij,jk->ik", a, a) as op:
    ...     op.execute(a, a).tolist()
    [[7, 10], [15, 22]]
    """

    _scalar_names = ("alpha", "beta")
    _may_be_product = _is_contraction = True
    _in_parts: InParts | None = None
    _semiring: Any = None
    _backward: Any = None
    """The backward pass, which `interop` plans when a gradient is first needed."""

    def __init__(
        self,
        expr: Description,
        /,
        *operands: Description,
        conj: int | Iterable[int] = (),
        semiring: SemiringLike | None = None,
        optimize: Any = "auto",
        constants: int | Iterable[int] | None = (),
        memory_limit: int | str | None = None,
        out: Description | None = None,
        dtype: Any = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        with building_spec(expr, operands) as builder:
            factors = [Factor(position) for position in range(len(builder.operands))]
            conjugated = positions_in("conj", conj, len(factors))
            builder.parameters["conj"] = builder.keywords["conj"] = conjugated
            for position in conjugated:
                factors[position] = Factor(position, UnaryOperator.CONJ)
            fixed = positions_in("constants", () if constants is None else constants, len(factors))
            # A function passes layouts, and reads every operand on every call.
            fixed = [position for position in fixed if not isinstance(builder.arguments[position], Layout)]
            builder.network(optimize, memory_limit, fixed)
            builder.semiring(semiring)
            self._semiring = semiring
            super().__init__(builder.spec(Product(tuple(factors)).node, out, dtype, options))
            if fixed:
                self._copy_constants({position: builder.arguments[position] for position in fixed})

    def __new__(cls, /, *arguments: Any, **_: Any) -> Self:
        return object.__new__(block_calls().BlockContraction if cls is Contraction and has_blocks(arguments) else cls)

    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]  # `help` then shows the constructor's signature.

    def __copy__(self) -> Self:
        other = super().__copy__()
        other._in_parts = other._backward = None
        return other

    def load_plan(self, path: File) -> None:
        super().load_plan(path)
        self._backward = None

    def _copy_constants(self, arrays: dict[int, Any]) -> None:
        spec, calls = self._spec, {}
        for position, array in arrays.items():
            if isinstance(array, TensorSpec):
                raise InvalidTypeError(f"operand {position} is a constant, so it must be an array and not a TensorSpec")
            spec.placed(spec.operands[position], f"operand {position}")
            calls[position] = call = Call([array], array if isinstance(array, RawTensor) else None)
            self._device.await_inputs(call, None)
        tensors = {n: RawTensor(spec.operands[n], call.pointers[0]) for n, call in calls.items()}
        self._plans.constants = copies_on(self._device, tensors)
        # If all are constants, no call will say what kind the result is.
        device = spec.device if call.layouts[0][3] == spec.device else HOST
        mutable = NUMPY if device == HOST else gpu_library()
        self._result_kind = mutable if call.library.is_immutable else call.library, device

    def execute(
        self,
        *operands: Operand[Array],
        alpha: Scalar = 1,
        beta: Scalar = 0,
        c: Operand[Array] | None = None,
        out: Result | None = None,
        stream: Stream = None,
        executor: Any = None,
        progress: bool = False,
        checkpoint: File | None = None,
    ) -> Result:
        """Compute `D = alpha * sum(product of the operands) + beta * C`.

        The arrays may have other strides or alignment than the constructor's, but not another shape or dtype. On a GPU,
        the call returns once the work is queued.

        Parameters
        ----------
        *operands
            The operands in the constructor's order, without the constants.
        alpha
            The factor of the first term. Zero makes that term zero, even if it holds a NaN.
        beta
            The factor of C. If it is zero, C is not read.
        c
            The addend C, of the result's shape. With `beta` and no `c`, C is `out`.
        out
            The array to write, which may overlap an input. By default a new one is made.
        stream
            The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
        executor
            A Dask client or a `concurrent.futures` executor, over which the slices that `memory_limit` forces are
            spread. The call then waits for the result.
        progress
            Whether to show the slices or tiles that are done, and the time left. The call then waits for the result.
        checkpoint
            A file to which the finished slices are saved about every 10 s. If it exists, the call goes on from it. The
            call then waits for the result.

        Returns
        -------
        array
            `out`, or else a new array of the operands' library.

        Raises
        ------
        ValueError
            If the arrays differ in number, shape or device from those that the operation was built for, or the
            checkpoint is damaged or is for another call.
        TypeError
            If a dtype differs, or a scalar does not fit the result.
        OSError
            If the checkpoint cannot be read or written.
        RuntimeError
            If the operation is closed.

        Examples
        --------
        >>> a = np.array([[1, 2], [3, 4]])
        >>> op = to.Contraction("ij,jk->ik", a, a)
        >>> op.execute(a, a).tolist()
        [[7, 10], [15, 22]]
        """
        if executor is not None or progress is not False or checkpoint is not None:
            arguments = self._arguments(*operands, alpha=alpha, beta=beta, c=c, out=out)
            form = ResultForm.PARTIAL_SUMS
            return self._execute_in_parts(arguments, out, stream, form, executor, progress, checkpoint)[0]
        if c is None and type(beta) is int and not beta and 0 < len(operands) == len(self._spec.variables):
            arguments = operands, (alpha,)  # What `_arguments` would return, without the cost of calling it.
        else:
            arguments = self._arguments(*operands, alpha=alpha, beta=beta, c=c, out=out)
            out = self._out_for(arguments[0], out)
        return self._execute(arguments, out, stream)

    @checking_arguments
    async def execute_async(
        self,
        *operands: Operand[Array],
        alpha: Scalar = 1,
        beta: Scalar = 0,
        c: Operand[Array] | None = None,
        out: Result | None = None,
        stream: Stream = None,
    ) -> Result:
        """Compute the same as `execute`, and return once the result is complete.

        The event loop runs meanwhile. Without `stream`, the work runs on a pooled stream, after the work already queued
        on the current one. If the await is cancelled, `out` is unspecified until `synchronize`.

        Parameters
        ----------
        *operands
            The operands in the constructor's order, without the constants.
        alpha
            The factor of the first term. Zero makes that term zero, even if it holds a NaN.
        beta
            The factor of C. If it is zero, C is not read.
        c
            The addend C, of the result's shape. With `beta` and no `c`, C is `out`.
        out
            The array to write, which may overlap an input. By default a new one is made.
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
        >>> op = to.Contraction("ij,jk->ik", a, a)
        >>> asyncio.run(op.execute_async(a, a)).tolist()
        [[7, 10], [15, 22]]
        """
        return await self._execute_async(*operands, alpha=alpha, beta=beta, c=c, out=out, stream=stream)

    @checking_arguments
    def bind(
        self,
        *operands: Operand[Array],
        alpha: Scalar = 1,
        beta: Scalar = 0,
        c: Operand[Array] | None = None,
        out: Result | None = None,
        stream: Stream = None,
    ) -> BoundCall[Result]:
        """Check and plan a call of `execute` once, so that repeating it only launches the work.

        Parameters
        ----------
        *operands
            The operands in the constructor's order, without the constants.
        alpha
            The factor of the first term. Zero makes that term zero, even if it holds a NaN.
        beta
            The factor of C. If it is zero, C is not read.
        c
            The addend C, of the result's shape. With `beta` and no `c`, C is `out`.
        out
            The array to write, which may overlap an input. By default a new one is made.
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
        >>> op = to.Contraction("ij,jk->ik", a, a)
        >>> step = op.bind(a, a)
        >>> step().tolist()
        [[7, 10], [15, 22]]
        """
        return self._bind(*operands, alpha=alpha, beta=beta, c=c, out=out, stream=stream)

    def execute_scaled(
        self,
        *operands: Operand[Array],
        alpha: Scalar = 1,
        out: Result | None = None,
        stream: Stream = None,
        executor: Any = None,
        progress: bool = False,
        checkpoint: File | None = None,
    ) -> tuple[Result, int]:
        """Compute the contraction as `mantissa * 10**exponent`, for values beyond the range of the dtype.

        Every operand and intermediate is scaled by a power of two, which loses no digits. One exponent serves a whole
        tensor, so its elements underflow if they are smaller than its largest by more than about 1e50 in single
        precision, or 1e450 in double. The call has its own plan, and waits for the result.

        Parameters
        ----------
        *operands
            The operands in the constructor's order, without the constants.
        alpha
            The factor of the first term. Zero makes that term zero, even if it holds a NaN.
        out
            The array to write the mantissa to. By default a new one is made.
        stream
            The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
        executor
            A Dask client or a `concurrent.futures` executor, over which the slices that `memory_limit` forces are
            spread. The call then waits for the result.
        progress
            Whether to show the slices or tiles that are done, and the time left. The call then waits for the result.
        checkpoint
            A file to which the finished slices are saved about every 10 s. If it exists, the call goes on from it. The
            call then waits for the result.

        Returns
        -------
        mantissa : array
            The scaled result. Its largest magnitude is from 1 to 10, unless it is all zero.
        exponent : int
            The power of ten, which is 0 for a zero result.

        Raises
        ------
        ValueError
            If the operation has a semiring, the arrays differ from those that it was built for, or the checkpoint is
            damaged or is for another call.
        TypeError
            If the result is neither floating point nor complex.
        OSError
            If the checkpoint cannot be read or written.
        RuntimeError
            If the operation is closed.

        Examples
        --------
        >>> a = np.full((2, 2), 1e200)
        >>> mantissa, exponent = to.Contraction("ij,ij->", a, a).execute_scaled(a, a)
        >>> round(float(mantissa), 6), exponent
        (4.0, 400)
        """
        with concerning(self._expression):
            if self._semiring is not None:
                raise InvalidValueError("a scaled result is for ordinary arithmetic, and this has a semiring")
            if not dtypes.is_inexact(dtype := self._spec.typed.result_dtype):
                raise InvalidTypeError(
                    f"a scaled result needs floating point, but this one is {dtype}; pass dtype=float"
                )
        arguments, form = self._arguments(*operands, alpha=alpha, out=out), ResultForm.SCALED_PARTIAL_SUMS
        return self._execute_in_parts(arguments, out, stream, form, executor, progress, checkpoint)

    def _arguments(self, *operands: Any, alpha: Any, beta: Any = 0, c: Any = None, out: Any) -> Arguments:
        spec = self._spec
        if len(operands) != len(spec.variables):
            besides = f" besides its {len(spec.constants)} constant(s)" if spec.constants else ""
            with concerning(spec.expression):
                raise InvalidValueError(
                    f"the operation takes {len(spec.variables)} operand(s){besides}, not {len(operands)}"
                )
        return with_addend(spec.expression, operands, alpha, beta, c, out)

    def _out_for(self, inputs: Sequence[Any], out: Any) -> Any:
        if inputs or out is not None:
            return out
        library, device = self._result_kind
        with concerning(self._expression), self._device.active():
            return allocate(library, self._spec.result._replace(device=device), "result")[0]

    @never_traced
    @while_open
    def _execute_in_parts(
        self, arguments: Arguments, out: Any, stream: Any, form: ResultForm, executor: Any, progress: Any, file: Any
    ) -> tuple[Any, int]:
        with delaying_forks():
            from tensorops.api.checkpoint import Checkpoint
            from tensorops.api.in_parts import InParts
            from tensorops.api.progress import watched
            from tensorops.distributed.executors import check_executor

        spec = self._spec
        progress = parse_flag(progress, "progress")
        if executor is not None:
            check_executor(executor)
        call = self._accept(Call(arguments[0], self._out_for(arguments[0], out)), arguments[1])
        checkpoint = None if file is None else Checkpoint(file, spec, self._plans, form)
        indivisible = 0 in spec.equation.extents or spec.optimize is None
        if indivisible or (form is ResultForm.PARTIAL_SUMS and executor is None and checkpoint is None):
            run = partial(self._run, call, stream, blocking=progress)
            return watched(run, self._device) if progress else run(), 0
        self._needs_transfers(call)
        self._allocate_result(call)
        self._device.await_inputs(call, stream)
        self._in_parts = self._in_parts or InParts(spec, self._plans, self._device)
        total = self._in_parts.sum(call, form, executor, progress, checkpoint)
        slices = self._in_parts.slices
        self._notes["parts"] = f"the last call on an executor, with a checkpoint, or scaled, had {slices:,} slices"
        values, exponent = total.values, 0
        scalars = dict(zip(self._scalar_names, call.scalars, strict=False))
        if form is ResultForm.SCALED_PARTIAL_SUMS:
            del scalars["alpha"]  # It goes into the exponent instead, where even a tiny one is not flushed to zero.
            values, exponent = scaling.in_base_ten(
                *total, convert_scalar(spec.typed, untracked(arguments[1][0]), "alpha")
            )
        if "beta" in scalars:
            scalars["c"] = call.arrays[-2]
        return self._finish(np.asarray(values), call.arrays[-1], stream, scalars), exponent

    def _finish(self, total: np.ndarray, out: Any, stream: Any, scalars: dict[str, Any]) -> Any:
        modes, target = range(total.ndim), still_writable(out)
        with Contraction(
            total, modes, modes, semiring=self._semiring, out=target, device=self._device.name, **PLAIN_OPTIONS
        ) as finishing:
            finishing.execute(total, out=target, stream=stream, **scalars)
        return out

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._in_parts = self._backward = self._plans.constants = None


def positions_in(name: str, given: Any, count: int) -> list[int]:
    try:
        listed = list(given) if isinstance(given, Iterable) else [given]
        if any(isinstance(position, bool) for position in listed):
            raise TypeError
        positions = list(map(operator.index, listed))
    except TypeError:
        raise InvalidTypeError(f"{name}={given!r} must list the positions of operands, as in {name}=(0,)") from None
    for position in positions:
        if not -count <= position < count:
            raise InvalidValueError(f"{name} names operand {position}, but there are {count} operand(s)")
    return sorted({position % count for position in positions})
