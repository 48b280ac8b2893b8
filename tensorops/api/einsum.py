"""`numpy.einsum`'s signature and meaning, on top of `Contraction`."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from tensorops.api.block_tensor import BlockTensor, block_calls, has_blocks
from tensorops.api.contraction import Contraction
from tensorops.api.function_cache import operation_for, repeated_on_numpy
from tensorops.api.lifecycle import Operation
from tensorops.api.runnable import UNSCALED, Runnable
from tensorops.api.signatures import Array, EinsumKeywords, Operand, Result, Stream, SynchronousEinsumKeywords
from tensorops.api.spec_builder import building_spec, read_dtype
from tensorops.base import dtypes
from tensorops.base.choices import NamedChoice
from tensorops.base.dtypes import DType
from tensorops.base.equation import Equation
from tensorops.base.errors import InvalidTypeError, InvalidValueError, TensorOpsError, concerning
from tensorops.base.layout import Layout, is_packed
from tensorops.ir.notation import Subscripts, resolve, spell, split_arguments
from tensorops.runtime.arrays import Call, check_items, symmray_for
from tensorops.runtime.recording import (
    FrameworkHooks,
    Invocation,
    NeedsFrameworkError,
    is_intercepted,
    open_traces,
    traceable_among,
)
from tensorops.scalar.formula import Factor, Product
from tensorops.scalar.inference import TypedFormula
from tensorops.scalar.operators import UnaryOperator


class _Order(NamedChoice):
    K = "k"
    C = "c"
    F = "f"
    A = "a"


class _Casting(NamedChoice):
    SAFE = "safe"
    NO = "no"
    EQUIV = "equiv"
    SAME_KIND = "same_kind"
    UNSAFE = "unsafe"


def einsum(
    *operands: Operand[Array],
    out: Result | None = None,
    stream: Stream = None,
    **keywords: Unpack[SynchronousEinsumKeywords],
) -> Result:
    """Compute `D = sum(product of the operands)`, as `einsum(subscripts, *operands)`.

    The sum runs over the modes that the result lacks. The arguments, values and dtypes follow `numpy.einsum`, but the
    order of the steps is always optimised and the result is never a view of an input. The plan is kept for the next
    call like it.

    PyTorch tensors may come as one list. For PyTorch and JAX, `...` is summed if the result lacks it.

    Parameters
    ----------
    *operands
        An einsum string, and then the operands: NumPy, CuPy, PyTorch or JAX arrays, lists or numbers. In the
        interleaved form, each operand is followed by a list of its labels, and a list of the result's labels may come
        last. Any hashable is a label there.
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
        The dtype of the arithmetic, and of the result unless `out` is given. The default is the promoted dtype of the
        operands and `out`. Object operands need a numeric one.
    optimize : str, path, optimizer or tree, optional
        The order of the steps, as in `Contraction`. `False` (the default) and `True` both mean `"auto"`, and the limit
        in `("greedy", limit)` is ignored. If this is given and `casting` is not, a 0-d `out` takes the result whatever
        its dtype.
    memory_limit : int or str, optional
        A bound on intermediates and workspace together, such as `2**30`, `"8GiB"` or `"50%"`. See `Contraction`.
    order : str, optional
        The layout of a new result: `"C"`, `"F"`, `"A"` or `"K"` (the default). `"A"` gives F order if all operands have
        it, and `"K"` does so unless they all have C order too. Otherwise both give C order.
    casting : str, optional
        Which conversions are allowed, from the operands to `dtype` and from there to `out`: `"no"`, `"equiv"`, `"safe"`
        (the default), `"same_kind"` or `"unsafe"`.
    preferred_element_type : dtype, optional
        For JAX arrays, the dtype of the result, as in `jax.numpy.einsum`. They also take JAX's values of `precision`.

    Returns
    -------
    array
        `out`, or else a new array of the operands' library. A new 0-d NumPy result is returned as a scalar.

    Raises
    ------
    ValueError
        If the expression, a shape or an option is wrong.
    TypeError
        If `casting` forbids a conversion, or an operand is of a kind that is not supported.
    MemoryError
        If the result or the workspace does not fit.

    Examples
    --------
    >>> a = np.array([[1, 2], [3, 4]])
    >>> to.einsum("ij,jk->ik", a, a).tolist()
    [[7, 10], [15, 22]]
    """
    arguments = operands
    expression, operands = split_arguments(arguments)
    is_bare = out is None and stream is None and not keywords
    if is_bare and (result := repeated_on_numpy(NumPyEinsum, expression, operands)) is not None:
        return result if result.ndim else result[()]
    if is_bare and "symmray" in sys.modules and (symmray := symmray_for(operands)) is not None:
        return symmray.einsum(*arguments)
    if BlockTensor in map(type, operands):
        return block_calls().run(NumPyEinsum, expression, keywords, stream, operands=operands, out=out)
    if len(operands) == 1 and _is_list_of_tensors(operands[0]):
        operands = tuple(operands[0])  # type: ignore[arg-type]
    try:
        if open_traces and (tracer := traceable_among(*operands, out)) is not None:
            return tracer._record(Invocation(NumPyEinsum, expression, keywords, (*operands, None), (1, 0), out, stream))
        if not is_intercepted(operands):
            try:
                operation, call = _prepare(expression, operands, out, keywords)
                return _returned(operation._run(call, stream), out)
            except NeedsFrameworkError:
                pass
        return FrameworkHooks.run(Invocation(TorchEinsum, expression, keywords, operands, UNSCALED, out, stream))
    except TensorOpsError as error:
        error.concerning(spell(expression))
        raise


async def einsum_async(
    *operands: Operand[Array], out: Result | None = None, stream: Stream = None, **keywords: Unpack[EinsumKeywords]
) -> Result:
    """Compute `D = sum(product of the operands)` as `einsum` does, and return once the result is complete.

    The event loop runs meanwhile. Without `stream`, the work runs on a pooled stream, after the work already queued on
    the current one.

    Parameters
    ----------
    *operands
        An einsum string and then the operands, or the interleaved form.
    out
        The array to write, which may overlap an input. By default a new one is made.
    stream
        The CUDA stream to run on, or its raw handle.
    **keywords
        `dtype`, `order`, `casting`, `optimize` and `memory_limit` as in `einsum`, and the options `autotune`,
        `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`, `blocking` and
        `device`, which `set_defaults` describes.

    Returns
    -------
    array
        `out`, or else a new array of the operands' library. A new 0-d NumPy result is returned as a scalar.

    Raises
    ------
    ValueError
        If the expression, a shape or an option is wrong.
    TypeError
        If `casting` forbids a conversion, or an operand is of a kind that is not supported.
    MemoryError
        If the result or the workspace does not fit.

    Examples
    --------
    >>> import asyncio
    >>> a = np.array([[1, 2], [3, 4]])
    >>> asyncio.run(to.einsum_async("ij->j", a)).tolist()
    [4, 6]
    """
    expression, operands = split_arguments(operands)
    with concerning(spell(expression)):
        if has_blocks(operands):
            return await block_calls().run_async(NumPyEinsum, expression, keywords, stream, operands=operands, out=out)
        operation, call = _prepare(expression, operands, out, keywords)
        return _returned(await operation._run_async(call, stream), out)


def _is_list_of_tensors(operand: Any) -> bool:
    """torch.einsum also takes its operands as one list."""
    return isinstance(operand, (list, tuple)) and len(operand) > 0 and hasattr(operand[0], "requires_grad")


def _prepare(
    expression: str | Subscripts, operands: Sequence[Any], out: Any, keywords: Mapping[str, Any]
) -> tuple[Runnable, Call]:
    call = Call(operands, out)
    if keywords and keywords.get("dtype") is not None and any(fields[2].kind == "O" for fields in call.layouts):
        dtype, casting = read_dtype(keywords["dtype"]), _Casting.parse(keywords.get("casting", "safe"), "casting")
        call = Call(
            [_from_objects(array, dtype, casting, n) for n, array in enumerate(call.arrays[: len(operands)])], out
        )
    kind = TorchEinsum if call.library.sums_ellipsis else NumPyEinsum
    operation = operation_for(kind, expression, call, len(operands), keywords)
    return operation, operation._accept(call, UNSCALED)


def _returned(result: Any, out: Any) -> Any:
    return result[()] if out is None and type(result) is np.ndarray and not result.ndim else result


def _from_objects(array: Any, dtype: DType, casting: _Casting, position: int) -> Any:
    if not isinstance(array, np.ndarray) or array.dtype.kind != "O":
        return array
    _check_cast(f"operand {position}", array.dtype, dtype, casting)
    check_items(list(array.flat))
    try:
        return array.astype(dtype)
    except (TypeError, ValueError, OverflowError) as error:
        kind = InvalidTypeError if isinstance(error, TypeError) else InvalidValueError
        raise kind(f"operand {position} cannot be converted to {dtype}: {error}") from error


class NumPyEinsum(Contraction):
    """Here `dtype` is the type of the arithmetic, and `casting` rules every conversion."""

    def __init__(
        self,
        expr: Any,
        /,
        *operands: Layout,
        out: Layout | None = None,
        dtype: Any = None,
        order: Any = "K",
        casting: Any = None,
        optimize: Any = False,
        memory_limit: Any = None,
        **options: Any,
    ) -> None:
        with building_spec(expr, operands) as builder:
            order = _Order.parse("K" if order is None else order, "order")
            rule = _Casting.parse("safe" if casting is None else casting, "casting")
            builder.network(optimize, memory_limit)
            equation = resolve(builder.expression, builder.shapes, sums_ellipsis=self._sums_ellipsis)
            results = [] if out is None else [read_dtype(out.dtype, "the dtype of out")]
            working = dtypes.promote([*builder.dtypes, *results]) if dtype is None else read_dtype(dtype)
            for position, operand in enumerate(operands):
                _check_cast(f"operand {position}", operand.dtype, working, rule)
            if out is not None:
                equation = _broadcast_to(equation, out.shape)
                # When it optimises, NumPy assigns to a 0-d `out` whatever its type, and its tests rely on that.
                if out.shape or casting is not None or optimize is False:
                    _check_cast("the result", working, out.dtype, rule)
            formula = Product(tuple(map(Factor, range(len(operands))))).node
            typed = TypedFormula(formula, UnaryOperator.IDENTITY, working, [*results, working][0])
            self._is_column_major = partial(_is_column_major, order)
            Operation.__init__(self, builder.typed_spec(equation, typed, out, options, self._is_column_major(operands)))


class TorchEinsum(NumPyEinsum):
    """As PyTorch's and JAX's, it sums over `...` where the result lacks it. To NumPy that is an error."""

    _sums_ellipsis = True


def _check_cast(subject: str, source: DType, target: DType, casting: _Casting) -> None:
    if not dtypes.can_cast(source, target, casting.value):
        raise InvalidTypeError(f"{subject} cannot be cast from {source} to {target} under casting={casting.value!r}")


def _broadcast_to(equation: Equation, shape: tuple[int, ...]) -> Equation:
    """NumPy lets `out` stretch the modes of extent 1."""
    stretched = dict(zip(equation.output, shape, strict=False))
    extents = [stretched.get(mode, 1) if extent == 1 else extent for mode, extent in enumerate(equation.extents)]
    return replace(equation, extents=tuple(extents))


def _is_column_major(order: _Order, operands: Sequence[Any]) -> bool:
    if order is _Order.C or order is _Order.F:
        return order is _Order.F
    for shape, strides, dtype, _, _, _ in operands:
        if not is_packed(shape, strides, dtype.itemsize):
            return False
    return order is _Order.A or not all(is_packed(x[0][::-1], x[1][::-1], x[2].itemsize) for x in operands)
