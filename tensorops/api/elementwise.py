"""The operations that combine two or three operands element by element."""

from __future__ import annotations

from typing import Any, Unpack

from tensorops.api.bound import BoundCall
from tensorops.api.lifecycle import Arguments, Operation, checking_arguments
from tensorops.api.numbers import numbers_as_stated
from tensorops.api.signatures import Array, Description, Operand, OperatorLike, Result, Scalar, SharedOptions, Stream
from tensorops.api.spec_builder import building_spec
from tensorops.base.choices import NamedChoice
from tensorops.scalar.formula import Apply


class Nest(NamedChoice):
    """Which two terms of `ElementwiseTrinary` are joined first: a and b for `LEFT`, or b and c for `RIGHT`.

    Examples
    --------
    >>> to.elementwise_trinary(",,->", 5, 3, 1, op_abc="sub", nest=to.Nest.RIGHT).item()
    1
    """

    LEFT = "left"
    RIGHT = "right"


class ElementwiseBinary(Operation):
    """`D = op_ac(alpha * op_a(A), gamma * op_c(C))`.

    Nothing is summed. An operand may omit modes of the result, and the implicit result has every label, sorted.

    Parameters
    ----------
    expr
        An einsum string. In the interleaved form this is the first operand, each operand is followed by a list of its
        labels, and a list of the result's labels may come last.
    *operands
        The operands A and C, as arrays or `TensorSpec`s. Only their descriptions are kept.
    op_ac
        The operator that joins the two terms: a name from `BinaryOperator` or a function to trace. The default is
        `"add"`.
    op_a
        The operator on A: a name from `UnaryOperator` or a function to trace. The default is `"identity"`.
    op_c
        The operator on C, given like `op_a`.
    on_zero
        What `"safe_div"` gives where the divisor is zero, in place of 0.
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
    >>> with to.ElementwiseBinary("ij,ji->ij", a, a, op_ac="sub") as op:
    ...     op.execute(a, a).tolist()
    [[0, -1], [1, 0]]
    """

    _scalar_names = ("alpha", "gamma")

    def __init__(
        self,
        expr: Description,
        /,
        *operands: Description,
        op_ac: OperatorLike = "add",
        op_a: OperatorLike = "identity",
        op_c: OperatorLike = "identity",
        on_zero: Scalar | None = None,
        out: Description | None = None,
        dtype: Any = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        keywords = {"op_a": op_a, "op_c": op_c, "out": out, "dtype": dtype}
        with building_spec(expr, operands, count=2, elementwise=keywords) as builder:
            terms = builder.term(0, "op_a", op_a), builder.term(1, "op_c", op_c)
            (joining,) = builder.binary_operators(on_zero, op_ac=op_ac)
            super().__init__(builder.spec(Apply(joining, terms), out, dtype, options))

    def execute(
        self,
        a: Operand[Array],
        c: Operand[Array],
        alpha: Scalar = 1,
        gamma: Scalar = 1,
        *,
        out: Result | None = None,
        stream: Stream = None,
    ) -> Result:
        """Compute `D = op_ac(alpha * op_a(A), gamma * op_c(C))`.

        The arrays may have other strides or alignment than the constructor's, but not another shape or dtype. On a GPU,
        the call returns once the work is queued.

        Parameters
        ----------
        a
            The operand A.
        c
            The operand C.
        alpha
            The factor of the first term. Zero makes that term zero, even if it holds a NaN.
        gamma
            The factor of C's term.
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
        >>> op = to.ElementwiseBinary("ij,ji->ij", a, a, op_ac="sub")
        >>> op.execute(a, a).tolist()
        [[0, -1], [1, 0]]
        """
        return self._execute(self._arguments(a, c, alpha, gamma, out=out), out, stream)

    @checking_arguments
    async def execute_async(
        self,
        a: Operand[Array],
        c: Operand[Array],
        alpha: Scalar = 1,
        gamma: Scalar = 1,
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
        c
            The operand C.
        alpha
            The factor of the first term. Zero makes that term zero, even if it holds a NaN.
        gamma
            The factor of C's term.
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
        >>> op = to.ElementwiseBinary("ij,ji->ij", a, a, op_ac="sub")
        >>> asyncio.run(op.execute_async(a, a)).tolist()
        [[0, -1], [1, 0]]
        """
        return await self._execute_async(a, c, alpha, gamma, out=out, stream=stream)

    @checking_arguments
    def bind(
        self,
        a: Operand[Array],
        c: Operand[Array],
        alpha: Scalar = 1,
        gamma: Scalar = 1,
        *,
        out: Result | None = None,
        stream: Stream = None,
    ) -> BoundCall[Result]:
        """Check and plan a call of `execute` once, so that repeating it only launches the work.

        Parameters
        ----------
        a
            The operand A.
        c
            The operand C.
        alpha
            The factor of the first term. Zero makes that term zero, even if it holds a NaN.
        gamma
            The factor of C's term.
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
        >>> op = to.ElementwiseBinary("ij,ji->ij", a, a, op_ac="sub")
        >>> step = op.bind(a, a)
        >>> step().tolist()
        [[0, -1], [1, 0]]
        """
        return self._bind(a, c, alpha, gamma, out=out, stream=stream)

    def _arguments(self, a: Any, c: Any, alpha: Any, gamma: Any, *, out: Any) -> Arguments:
        return numbers_as_stated((a, c), self._spec), (alpha, gamma)


class ElementwiseTrinary(Operation):
    """`D = op_abc(op_ab(alpha * op_a(A), beta * op_b(B)), gamma * op_c(C))`.

    With `nest="right"`, `op_ab` joins the last two terms instead. Nothing is summed. An operand may omit modes of the
    result, and the implicit result has every label, sorted.

    Parameters
    ----------
    expr
        An einsum string. In the interleaved form this is the first operand, each operand is followed by a list of its
        labels, and a list of the result's labels may come last.
    *operands
        The operands A, B and C, as arrays or `TensorSpec`s. Only their descriptions are kept.
    op_ab
        The inner operator: a name from `BinaryOperator` or a function to trace. The default is `"add"`.
    op_abc
        The outer operator, given like `op_ab`.
    op_a
        The operator on A: a name from `UnaryOperator` or a function to trace. The default is `"identity"`.
    op_b
        The operator on B, given like `op_a`.
    op_c
        The operator on C, given like `op_a`.
    nest
        Which two terms `op_ab` joins: `"left"` (the default) for those of A and B, or `"right"` for those of B and C.
    on_zero
        What `"safe_div"` gives where the divisor is zero, in place of 0.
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
    >>> with to.ElementwiseTrinary("ij,ij,ji->ij", a, a, a, op_ab="mul") as op:
    ...     op.execute(a, a, a).tolist()
    [[2, 7], [11, 20]]
    """

    _scalar_names = ("alpha", "beta", "gamma")

    def __init__(
        self,
        expr: Description,
        /,
        *operands: Description,
        op_ab: OperatorLike = "add",
        op_abc: OperatorLike = "add",
        op_a: OperatorLike = "identity",
        op_b: OperatorLike = "identity",
        op_c: OperatorLike = "identity",
        nest: str = "left",
        on_zero: Scalar | None = None,
        out: Description | None = None,
        dtype: Any = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        keywords = {"op_a": op_a, "op_b": op_b, "op_c": op_c, "out": out, "dtype": dtype}
        with building_spec(expr, operands, count=3, elementwise=keywords) as builder:
            a, b, c = builder.term(0, "op_a", op_a), builder.term(1, "op_b", op_b), builder.term(2, "op_c", op_c)
            inner, outer = builder.binary_operators(on_zero, op_ab=op_ab, op_abc=op_abc)
            builder.parameters["nest"] = builder.keywords["nest"] = nest = Nest.parse(nest, "nest")
            formula = Apply(outer, (Apply(inner, (a, b)), c) if nest is Nest.LEFT else (a, Apply(inner, (b, c))))
            super().__init__(builder.spec(formula, out, dtype, options))

    def execute(
        self,
        a: Operand[Array],
        b: Operand[Array],
        c: Operand[Array],
        alpha: Scalar = 1,
        beta: Scalar = 1,
        gamma: Scalar = 1,
        *,
        out: Result | None = None,
        stream: Stream = None,
    ) -> Result:
        """Compute D from `alpha * op_a(A)`, `beta * op_b(B)` and `gamma * op_c(C)`, joined by `op_ab` and `op_abc`.

        The arrays may have other strides or alignment than the constructor's, but not another shape or dtype. On a GPU,
        the call returns once the work is queued.

        Parameters
        ----------
        a
            The operand A.
        b
            The operand B.
        c
            The operand C.
        alpha
            The factor of the first term. Zero makes that term zero, even if it holds a NaN.
        beta
            The factor of B's term.
        gamma
            The factor of C's term.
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
        >>> op = to.ElementwiseTrinary("ij,ij,ji->ij", a, a, a, op_ab="mul")
        >>> op.execute(a, a, a).tolist()
        [[2, 7], [11, 20]]
        """
        return self._execute(self._arguments(a, b, c, alpha, beta, gamma, out=out), out, stream)

    @checking_arguments
    async def execute_async(
        self,
        a: Operand[Array],
        b: Operand[Array],
        c: Operand[Array],
        alpha: Scalar = 1,
        beta: Scalar = 1,
        gamma: Scalar = 1,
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
        b
            The operand B.
        c
            The operand C.
        alpha
            The factor of the first term. Zero makes that term zero, even if it holds a NaN.
        beta
            The factor of B's term.
        gamma
            The factor of C's term.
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
        >>> op = to.ElementwiseTrinary("ij,ij,ji->ij", a, a, a, op_ab="mul")
        >>> asyncio.run(op.execute_async(a, a, a)).tolist()
        [[2, 7], [11, 20]]
        """
        return await self._execute_async(a, b, c, alpha, beta, gamma, out=out, stream=stream)

    @checking_arguments
    def bind(
        self,
        a: Operand[Array],
        b: Operand[Array],
        c: Operand[Array],
        alpha: Scalar = 1,
        beta: Scalar = 1,
        gamma: Scalar = 1,
        *,
        out: Result | None = None,
        stream: Stream = None,
    ) -> BoundCall[Result]:
        """Check and plan a call of `execute` once, so that repeating it only launches the work.

        Parameters
        ----------
        a
            The operand A.
        b
            The operand B.
        c
            The operand C.
        alpha
            The factor of the first term. Zero makes that term zero, even if it holds a NaN.
        beta
            The factor of B's term.
        gamma
            The factor of C's term.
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
        >>> op = to.ElementwiseTrinary("ij,ij,ji->ij", a, a, a, op_ab="mul")
        >>> step = op.bind(a, a, a)
        >>> step().tolist()
        [[2, 7], [11, 20]]
        """
        return self._bind(a, b, c, alpha, beta, gamma, out=out, stream=stream)

    def _arguments(self, a: Any, b: Any, c: Any, alpha: Any, beta: Any, gamma: Any, *, out: Any) -> Arguments:
        return numbers_as_stated((a, b, c), self._spec), (alpha, beta, gamma)
