"""`Reduction`: one operand folded over the modes that the result lacks."""

from __future__ import annotations

from typing import Any, Unpack

from tensorops.api.addend import with_addend
from tensorops.api.bound import BoundCall
from tensorops.api.lifecycle import Arguments, Operation, checking_arguments
from tensorops.api.signatures import Array, Description, Operand, OperatorLike, Result, Scalar, SharedOptions, Stream
from tensorops.api.spec_builder import building_spec
from tensorops.scalar.formula import Factor, Product


class Reduction(Operation):
    """`D = alpha * op(op_a(A) over the dropped modes) + beta * op_c(C)`.

    Parameters
    ----------
    expr
        An einsum string. In the interleaved form this is the first operand, each operand is followed by a list of its
        labels, and a list of the result's labels may come last.
    *operands
        The operand A, as an array or a `TensorSpec`. Only its description is kept.
    op
        The reduction: `"add"` (the default), `"mul"`, `"max"`, `"min"`, `"logaddexp"`, `"and"`, `"or"`, `"xor"`, a name
        from `Reducer`, or an associative and commutative function of two arguments.
    op_a
        The operator on A: a name from `UnaryOperator` or a function to trace. The default is `"identity"`.
    op_c
        The operator on C, given like `op_a`.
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
    >>> with to.Reduction("ij->i", a, op="max") as op:
    ...     op.execute(a).tolist()
    [2, 4]
    """

    _scalar_names = ("alpha", "beta")
    _may_be_product = True

    def __init__(
        self,
        expr: Description,
        /,
        *operands: Description,
        op: OperatorLike = "add",
        op_a: OperatorLike = "identity",
        op_c: OperatorLike = "identity",
        out: Description | None = None,
        dtype: Any = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        with building_spec(expr, operands, count=1) as builder:
            product = Product((Factor(0, builder.operator("op_a", op_a)),), builder.reduction("op", op))
            super().__init__(builder.spec(product.node, out, dtype, options, builder.operator("op_c", op_c)))

    def execute(
        self,
        a: Operand[Array],
        alpha: Scalar = 1,
        beta: Scalar = 0,
        c: Operand[Array] | None = None,
        *,
        out: Result | None = None,
        stream: Stream = None,
    ) -> Result:
        """Compute `D = alpha * op(op_a(A) over the dropped modes) + beta * op_c(C)`.

        The arrays may have other strides or alignment than the constructor's, but not another shape or dtype. On a GPU,
        the call returns once the work is queued.

        Parameters
        ----------
        a
            The operand A.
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
        >>> op = to.Reduction("ij->i", a, op="max")
        >>> op.execute(a).tolist()
        [2, 4]
        """
        return self._execute(self._arguments(a, alpha, beta, c, out=out), out, stream)

    @checking_arguments
    async def execute_async(
        self,
        a: Operand[Array],
        alpha: Scalar = 1,
        beta: Scalar = 0,
        c: Operand[Array] | None = None,
        *,
        out: Result | None = None,
        stream: Stream = None,
    ) -> Result:
        """Compute the same as `execute`, and return once the result is complete.

        The event loop runs meanwhile. Without `stream`, the work runs on a pooled stream, after the work already queued
        on the current one. If the await is cancelled, `out` is unspecified until `synchronize`.

        Parameters
        ----------
        a
            The operand A.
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
        >>> op = to.Reduction("ij->i", a, op="max")
        >>> asyncio.run(op.execute_async(a)).tolist()
        [2, 4]
        """
        return await self._execute_async(a, alpha, beta, c, out=out, stream=stream)

    @checking_arguments
    def bind(
        self,
        a: Operand[Array],
        alpha: Scalar = 1,
        beta: Scalar = 0,
        c: Operand[Array] | None = None,
        *,
        out: Result | None = None,
        stream: Stream = None,
    ) -> BoundCall[Result]:
        """Check and plan a call of `execute` once, so that repeating it only launches the work.

        Parameters
        ----------
        a
            The operand A.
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
        >>> op = to.Reduction("ij->i", a, op="max")
        >>> step = op.bind(a)
        >>> step().tolist()
        [2, 4]
        """
        return self._bind(a, alpha, beta, c, out=out, stream=stream)

    def _arguments(self, a: Any, alpha: Any, beta: Any, c: Any, *, out: Any) -> Arguments:
        return with_addend(self._spec.expression, (a,), alpha, beta, c, out)
