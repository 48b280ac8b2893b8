"""Each operation as one call, taking its constructor's and `execute`'s arguments together.

Plans are kept in a bounded cache, and `autotune` defaults to "incremental".
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from tensorops.api.addend import with_addend
from tensorops.api.block_tensor import block_calls, has_blocks
from tensorops.api.contraction import Contraction
from tensorops.api.elementwise import ElementwiseBinary, ElementwiseTrinary
from tensorops.api.function_cache import exact_operation_for, operation_for
from tensorops.api.lifecycle import Operation
from tensorops.api.numbers import numbers_promoted
from tensorops.api.permutation import Permutation
from tensorops.api.reduction import Reduction
from tensorops.api.signatures import (
    Array,
    BinaryKeywords,
    ContractionKeywords,
    ContractKeywords,
    Operand,
    PermuteKeywords,
    ReduceKeywords,
    Result,
    Scalar,
    Stream,
    TrinaryKeywords,
)
from tensorops.base.errors import InvalidTypeError, TensorOpsError, concerning
from tensorops.ir.notation import spell, split_arguments
from tensorops.runtime.arrays import Call
from tensorops.runtime.recording import (
    FrameworkHooks,
    Invocation,
    NeedsFrameworkError,
    is_intercepted,
    never_traced,
    open_traces,
    traceable_among,
)


def contract(
    *operands: Operand[Array],
    alpha: Scalar = 1,
    beta: Scalar = 0,
    c: Operand[Array] | None = None,
    out: Result | None = None,
    stream: Stream = None,
    **keywords: Unpack[ContractKeywords],
) -> Result:
    """Compute `D = alpha * sum(product of the operands) + beta * C`, as `contract(expr, *operands)`.

    The sum runs over the modes that the result lacks. This is `Contraction` built and executed in one call. The plan is
    kept for the next call like it.

    Parameters
    ----------
    *operands
        An einsum string, and then the operands. In the interleaved form, each operand is followed by a list of its
        labels, and a list of the result's labels may come last.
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
    **keywords
        The other parameters below, and the options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`,
        `jit`, `precision`, `deterministic`, `blocking` and `device`, which `set_defaults` describes.

    Other Parameters
    ----------------
    dtype : dtype, optional
        The dtype of the result. The default is that of `out`, or else the operands' promoted dtype.
    optimize : str, path, optimizer or tree, optional
        The order of the steps: the name of a path finder (`"auto"` by default), a linear path, an opt_einsum optimizer
        or a cotengra tree. See `Contraction`.
    memory_limit : int or str, optional
        A bound on intermediates and workspace together, such as `2**30`, `"8GiB"` or `"50%"`. See `Contraction`.
    conj : int or iterable of int, optional
        The positions of the operands to conjugate.
    semiring : str or tuple, optional
        A name from `Semiring`, or a tuple `(add, multiply, identity)`, to replace the sum and the product. `alpha` must
        then be 1, and `beta` 0 or 1.
    constants : int or iterable of int, optional
        Accepted as in `Contraction`, but a function reads every operand on every call.
    executor : executor, optional
        A Dask client or a `concurrent.futures` executor, over which the slices that `memory_limit` forces are spread.
        The call then waits for the result.
    progress : bool, optional
        Whether to show the slices or tiles that are done, and the time left. The call then waits for the result.
    checkpoint : str or path, optional
        A file to which the finished slices are saved about every 10 s. If it exists, the call goes on from it. The call
        then waits for the result.

    Returns
    -------
    array
        `out`, or else a new array of the operands' library.

    Raises
    ------
    ValueError
        If the expression, a shape or an option is wrong, or the checkpoint is damaged or is for another call.
    TypeError
        If a dtype, a scalar or the kind of an argument does not suit the operation.
    MemoryError
        If the result or the workspace does not fit.
    OSError
        If the checkpoint cannot be read or written.

    Examples
    --------
    >>> a = np.array([[1, 2], [3, 4]])
    >>> to.contract("ij,jk->ik", a, a, alpha=2, beta=1, c=a).tolist()
    [[15, 22], [33, 48]]
    """
    if keywords and ("executor" in keywords or "progress" in keywords or "checkpoint" in keywords):
        executor, checkpoint = keywords.pop("executor", None), keywords.pop("checkpoint", None)
        progress = keywords.pop("progress", False)
        if executor is not None or progress is not False or checkpoint is not None:
            in_parts = {"executor": executor, "progress": progress, "checkpoint": checkpoint, "stream": stream}
            return _contract_in_parts(operands, alpha, beta, c, out, keywords, in_parts)
    return _run(Contraction, operands, (alpha, beta), out, stream, keywords, c)


@never_traced
def _contract_in_parts(
    arguments: tuple[Any, ...], alpha: Any, beta: Any, c: Any, out: Any, keywords: Any, in_parts: Mapping[str, Any]
) -> Any:
    expression, operands = split_arguments(arguments)
    with concerning(spell(expression)):
        if has_blocks(operands) or traceable_among(*operands, alpha, beta, c, out) is not None:
            raise InvalidTypeError(
                "executor, progress and checkpoint serve neither BlockTensors nor calls in a compiled function"
            )
        call = Call(with_addend(expression, operands, alpha, beta, c, out)[0], out)
        operation = exact_operation_for(Contraction, expression, call, len(operands), keywords)
    return operation.execute(*operands, alpha=alpha, beta=beta, c=c, out=out, **in_parts)


async def contract_async(
    *operands: Operand[Array],
    alpha: Scalar = 1,
    beta: Scalar = 0,
    c: Operand[Array] | None = None,
    out: Result | None = None,
    stream: Stream = None,
    **keywords: Unpack[ContractionKeywords],
) -> Result:
    """Compute `D = alpha * sum(product of the operands) + beta * C` as `contract` does, but awaitably.

    It returns once the result is complete. The event loop runs meanwhile. Without `stream`, the work runs on a pooled
    stream, after the work already queued on the current one.

    Parameters
    ----------
    *operands
        An einsum string, and then the operands. In the interleaved form, each operand is followed by a list of its
        labels, and a list of the result's labels may come last.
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
    **keywords
        The other parameters below, and the options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`,
        `jit`, `precision`, `deterministic`, `blocking` and `device`, which `set_defaults` describes.

    Other Parameters
    ----------------
    dtype : dtype, optional
        The dtype of the result. The default is that of `out`, or else the operands' promoted dtype.
    optimize : str, path, optimizer or tree, optional
        The order of the steps: the name of a path finder (`"auto"` by default), a linear path, an opt_einsum optimizer
        or a cotengra tree. See `Contraction`.
    memory_limit : int or str, optional
        A bound on intermediates and workspace together, such as `2**30`, `"8GiB"` or `"50%"`. See `Contraction`.
    conj : int or iterable of int, optional
        The positions of the operands to conjugate.
    semiring : str or tuple, optional
        A name from `Semiring`, or a tuple `(add, multiply, identity)`, to replace the sum and the product. `alpha` must
        then be 1, and `beta` 0 or 1.
    constants : int or iterable of int, optional
        Accepted as in `Contraction`, but a function reads every operand on every call.

    Returns
    -------
    array
        `out`, or else a new array of the operands' library.

    Raises
    ------
    ValueError
        If the expression, a shape or an option is wrong.
    TypeError
        If a dtype, a scalar or the kind of an argument does not suit the operation.
    MemoryError
        If the result or the workspace does not fit.

    Examples
    --------
    >>> import asyncio
    >>> a = np.array([[1, 2], [3, 4]])
    >>> asyncio.run(to.contract_async("ij,jk->ik", a, a)).tolist()
    [[7, 10], [15, 22]]
    """
    expression, operands = split_arguments(operands)
    with concerning(spell(expression)):
        if has_blocks(operands):
            fields = {"operands": operands, "alpha": alpha, "beta": beta, "c": c, "out": out}
            return await block_calls().run_async(Contraction, expression, keywords, stream, **fields)
        inputs, scalars = with_addend(expression, operands, alpha, beta, c, out)
        call = Call(inputs, out)
        operation = operation_for(Contraction, expression, call, len(operands), keywords)
        return await operation._run_async(operation._accept(call, scalars), stream)


def permute(
    *operands: Operand[Array],
    alpha: Scalar = 1,
    out: Result | None = None,
    stream: Stream = None,
    **keywords: Unpack[PermuteKeywords],
) -> Result:
    """Compute `D = alpha * op_a(A)`, as `permute(expr, a)`.

    The modes come in the result's order. `dtype` or `out` converts to any type, as `astype` does, and with
    `device="cuda:N"` either array may be on the host. This is `Permutation` built and executed in one call. The plan is
    kept for the next call like it.

    Parameters
    ----------
    *operands
        An einsum string, and then the operand A. In the interleaved form, each operand is followed by a list of its
        labels, and a list of the result's labels may come last.
    alpha
        The factor of the first term. Zero makes that term zero, even if it holds a NaN.
    out
        The array to write, which may overlap an input. By default a new one is made.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
    **keywords
        The other parameters below, and the options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`,
        `jit`, `precision`, `deterministic`, `blocking` and `device`, which `set_defaults` describes.

    Other Parameters
    ----------------
    dtype : dtype, optional
        The dtype of the result. The default is that of `out`, or else the operands' promoted dtype.
    op_a : str or callable, optional
        The operator on A: a name from `UnaryOperator` or a function to trace. The default is `"identity"`.

    Returns
    -------
    array
        `out`, or else a new array of the operands' library.

    Raises
    ------
    ValueError
        If the expression, a shape or an option is wrong.
    TypeError
        If a dtype, a scalar or the kind of an argument does not suit the operation.
    MemoryError
        If the result or the workspace does not fit.

    Examples
    --------
    >>> a = np.array([[1, 2], [3, 4]])
    >>> to.permute("ij->ji", a, op_a="neg").tolist()
    [[-1, -3], [-2, -4]]
    """
    return _run(Permutation, operands, (alpha,), out, stream, keywords)


def reduce(
    *operands: Operand[Array],
    alpha: Scalar = 1,
    beta: Scalar = 0,
    c: Operand[Array] | None = None,
    out: Result | None = None,
    stream: Stream = None,
    **keywords: Unpack[ReduceKeywords],
) -> Result:
    """Compute `D = alpha * op(op_a(A) over the dropped modes) + beta * op_c(C)`, as `reduce(expr, a)`.

    This is `Reduction` built and executed in one call. The plan is kept for the next call like it.

    Parameters
    ----------
    *operands
        An einsum string, and then the operand A. In the interleaved form, each operand is followed by a list of its
        labels, and a list of the result's labels may come last.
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
    **keywords
        The other parameters below, and the options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`,
        `jit`, `precision`, `deterministic`, `blocking` and `device`, which `set_defaults` describes.

    Other Parameters
    ----------------
    dtype : dtype, optional
        The dtype of the result. The default is that of `out`, or else the operands' promoted dtype.
    op_a : str or callable, optional
        The operator on A: a name from `UnaryOperator` or a function to trace. The default is `"identity"`.
    op : str or callable, optional
        The reduction: `"add"` (the default), `"mul"`, `"max"`, `"min"`, `"logaddexp"`, `"and"`, `"or"`, `"xor"`, a name
        from `Reducer`, or an associative and commutative function of two arguments.
    op_c : str or callable, optional
        The operator on C, given like `op_a`.

    Returns
    -------
    array
        `out`, or else a new array of the operands' library.

    Raises
    ------
    ValueError
        If the expression, a shape or an option is wrong.
    TypeError
        If a dtype, a scalar or the kind of an argument does not suit the operation.
    MemoryError
        If the result or the workspace does not fit.

    Examples
    --------
    >>> a = np.array([[1, 2], [3, 4]])
    >>> to.reduce("ij->i", a, op="max", alpha=2).tolist()
    [4, 8]
    """
    return _run(Reduction, operands, (alpha, beta), out, stream, keywords, c)


def elementwise_binary(
    *operands: Operand[Array],
    alpha: Scalar = 1,
    gamma: Scalar = 1,
    out: Result | None = None,
    stream: Stream = None,
    **keywords: Unpack[BinaryKeywords],
) -> Result:
    """Compute `D = op_ac(alpha * op_a(A), gamma * op_c(C))`, as `elementwise_binary(expr, a, c)`.

    Nothing is summed. An operand may omit modes of the result, and the implicit result has every label, sorted. This is
    `ElementwiseBinary` built and executed in one call. The plan is kept for the next call like it.

    Parameters
    ----------
    *operands
        An einsum string, and then the operands A and C. In the interleaved form, each operand is followed by a list of
        its labels, and a list of the result's labels may come last.
    alpha
        The factor of the first term. Zero makes that term zero, even if it holds a NaN.
    gamma
        The factor of C's term.
    out
        The array to write, which may overlap an input. By default a new one is made.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
    **keywords
        The other parameters below, and the options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`,
        `jit`, `precision`, `deterministic`, `blocking` and `device`, which `set_defaults` describes.

    Other Parameters
    ----------------
    dtype : dtype, optional
        The dtype of the result. The default is that of `out`, or else the operands' promoted dtype.
    op_a : str or callable, optional
        The operator on A: a name from `UnaryOperator` or a function to trace. The default is `"identity"`.
    op_ac : str or callable, optional
        The operator that joins the two terms: a name from `BinaryOperator` or a function to trace. The default is
        `"add"`.
    op_c : str or callable, optional
        The operator on C, given like `op_a`.
    on_zero : number, optional
        What `"safe_div"` gives where the divisor is zero, in place of 0.

    Returns
    -------
    array
        `out`, or else a new array of the operands' library.

    Raises
    ------
    ValueError
        If the expression, a shape or an option is wrong.
    TypeError
        If a dtype, a scalar or the kind of an argument does not suit the operation.
    MemoryError
        If the result or the workspace does not fit.

    Examples
    --------
    >>> to.elementwise_binary("i,j->ij", [1, 2], [10, 20], op_ac="mul").tolist()
    [[10, 20], [20, 40]]
    """
    return _run(ElementwiseBinary, operands, (alpha, gamma), out, stream, keywords)


def elementwise_trinary(
    *operands: Operand[Array],
    alpha: Scalar = 1,
    beta: Scalar = 1,
    gamma: Scalar = 1,
    out: Result | None = None,
    stream: Stream = None,
    **keywords: Unpack[TrinaryKeywords],
) -> Result:
    """Compute `D = op_abc(op_ab(alpha * op_a(A), beta * op_b(B)), gamma * op_c(C))`.

    Call it as `elementwise_trinary(expr, a, b, c)`. With `nest="right"`, `op_ab` joins the last two terms instead.
    Nothing is summed. An operand may omit modes of the result, and the implicit result has every label, sorted. This is
    `ElementwiseTrinary` built and executed in one call. The plan is kept for the next call like it.

    Parameters
    ----------
    *operands
        An einsum string, and then the operands A, B and C. In the interleaved form, each operand is followed by a list
        of its labels, and a list of the result's labels may come last.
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
    **keywords
        The other parameters below, and the options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`,
        `jit`, `precision`, `deterministic`, `blocking` and `device`, which `set_defaults` describes.

    Other Parameters
    ----------------
    dtype : dtype, optional
        The dtype of the result. The default is that of `out`, or else the operands' promoted dtype.
    op_a : str or callable, optional
        The operator on A: a name from `UnaryOperator` or a function to trace. The default is `"identity"`.
    op_ab : str or callable, optional
        The inner operator: a name from `BinaryOperator` or a function to trace. The default is `"add"`.
    op_abc : str or callable, optional
        The outer operator, given like `op_ab`.
    op_b : str or callable, optional
        The operator on B, given like `op_a`.
    op_c : str or callable, optional
        The operator on C, given like `op_a`.
    nest : str, optional
        Which two terms `op_ab` joins: `"left"` (the default) for those of A and B, or `"right"` for those of B and C.
    on_zero : number, optional
        What `"safe_div"` gives where the divisor is zero, in place of 0.

    Returns
    -------
    array
        `out`, or else a new array of the operands' library.

    Raises
    ------
    ValueError
        If the expression, a shape or an option is wrong.
    TypeError
        If a dtype, a scalar or the kind of an argument does not suit the operation.
    MemoryError
        If the result or the workspace does not fit.

    Examples
    --------
    >>> to.elementwise_trinary("i,i,i->i", [1, 2], [3, 4], [5, 6], op_ab="mul").tolist()
    [8, 14]
    """
    return _run(ElementwiseTrinary, operands, (alpha, beta, gamma), out, stream, keywords)


def _run(
    kind: type[Operation],
    arguments: tuple[Any, ...],
    scalars: tuple[Any, ...],
    out: Any,
    stream: Any,
    keywords: Mapping[str, Any],
    c: Any = None,
) -> Any:
    expression, operands = split_arguments(arguments)
    inputs: Sequence[Any] = operands
    if has_blocks(operands) and kind in (Contraction, Permutation):
        named = dict(zip(kind._scalar_names, scalars, strict=True))
        return block_calls().run(kind, expression, keywords, stream, operands=operands, c=c, out=out, **named)
    if open_traces and (tracer := traceable_among(*operands, *scalars, c, out)) is not None:
        with concerning(spell(expression)):
            return tracer._record(Invocation(kind, expression, keywords, (*operands, c), scalars, out, stream))
    if kind in (Contraction, Reduction):
        inputs, scalars = with_addend(expression, operands, scalars[0], scalars[1], c, out)
    try:
        if not is_intercepted(inputs):
            try:
                is_elementwise = kind is ElementwiseBinary or kind is ElementwiseTrinary
                call = Call(numbers_promoted(operands, {**keywords, "out": out}) if is_elementwise else inputs, out)
                operation = operation_for(kind, expression, call, len(operands), keywords)
                return operation._run(operation._accept(call, scalars), stream)
            except NeedsFrameworkError:
                pass
        return FrameworkHooks.run(Invocation(kind, expression, keywords, inputs, scalars, out, stream))
    except TensorOpsError as error:
        error.concerning(spell(expression))
        raise
