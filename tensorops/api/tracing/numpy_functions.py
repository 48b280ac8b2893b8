"""The conventions of NumPy's reductions, products and indexing, in terms of the operations on symbolic arrays."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorops.api.tracing.arrays import Symbolic, SymbolicArrays
from tensorops.api.tracing.trace import UntraceableError
from tensorops.base import dtypes
from tensorops.base.dtypes import BOOL, FLOAT64, INT64, UINT64, DType
from tensorops.base.errors import InvalidIndexError, InvalidValueError
from tensorops.ir.builder import ORDINARY
from tensorops.ir.notation import parse, split_arguments
from tensorops.runtime.recording import Traceable
from tensorops.scalar.operators import BinaryOperator

# Reductions


def _reduced(
    how: BinaryOperator, trace: SymbolicArrays, array: Symbolic, axis: Any, dtype: DType, keepdims: bool
) -> Symbolic:
    every = range(len(array.shape))
    axes = every if axis is None else normalize_axis_tuple(axis, len(every))
    kept = [position for position in every if position not in axes]
    array = array if dtypes.can_cast(array.dtype, dtype) else trace.astype(array, dtype)
    result = trace.product([(array, every, False)], kept, dtype, ORDINARY._replace(reduction=how))
    return result.transposed([kept.index(n) if n in kept else None for n in every]) if keepdims else result


def _accumulated(
    how: BinaryOperator,
    trace: SymbolicArrays,
    array: Symbolic,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
) -> Symbolic:
    usual = array.dtype if dtypes.is_inexact(array.dtype) else UINT64 if array.dtype.kind == "u" else INT64
    return _reduced(how, trace, array, axis, usual if dtype is None else dtypes.parse_dtype(dtype), keepdims)


def _extreme(
    how: BinaryOperator, trace: SymbolicArrays, array: Symbolic, axis: Any = None, *, keepdims: bool = False
) -> Symbolic:
    return _reduced(how, trace, array, axis, array.dtype, keepdims)


def _truth(
    how: BinaryOperator, trace: SymbolicArrays, array: Symbolic, axis: Any = None, *, keepdims: bool = False
) -> Symbolic:
    return _reduced(how, trace, array, axis, BOOL, keepdims)


total, product = partial(_accumulated, BinaryOperator.ADD), partial(_accumulated, BinaryOperator.MUL)
largest, smallest = partial(_extreme, BinaryOperator.MAX), partial(_extreme, BinaryOperator.MIN)
any_of, all_of = partial(_truth, BinaryOperator.OR), partial(_truth, BinaryOperator.AND)


def mean(
    trace: SymbolicArrays, array: Symbolic, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Symbolic:
    usual = array.dtype if dtypes.is_inexact(array.dtype) else FLOAT64
    dtype = usual if dtype is None else dtypes.parse_dtype(dtype)
    axes = range(len(array.shape)) if axis is None else normalize_axis_tuple(axis, len(array.shape))
    summed = _reduced(BinaryOperator.ADD, trace, array, axis, dtypes.arithmetic(dtype), keepdims)
    return trace.astype(trace.elementwise(np.divide, summed, math.prod(array.shape[n] for n in axes)), dtype)


# Products


def _paired(trace: SymbolicArrays, a: Symbolic, b: Symbolic, labels: tuple[Sequence[Any], ...]) -> Symbolic:
    """`labels` are those of both operands and of the result. Only the result's modes may be broadcast."""
    extents = dict(zip(labels[0], a.shape, strict=True))
    for label, extent in zip(labels[1], b.shape, strict=True):
        if extents.get(label, extent) != extent and not (label in labels[2] and 1 in (extent, extents[label])):
            raise InvalidValueError(f"arrays of shapes {a.shape} and {b.shape} cannot be multiplied along these axes")
    return trace.product([(a, labels[0], False), (b, labels[1], False)], labels[2], dtypes.promote([a.dtype, b.dtype]))


def matmul(trace: SymbolicArrays, a: Symbolic, b: Symbolic) -> Symbolic:
    if not (a.shape and b.shape):
        raise InvalidValueError("a matrix product takes no scalars; use *")
    rows, columns = ["row"] * (len(a.shape) > 1), ["column"] * (len(b.shape) > 1)
    first, second = (range(2 - len(x.shape), 0) for x in (a, b))
    batch = max(first, second, key=len)
    return _paired(trace, a, b, ([*first, *rows, "inner"], [*second, "inner", *columns], [*batch, *rows, *columns]))


def tensordot(trace: SymbolicArrays, a: Symbolic, b: Symbolic, axes: Any = 2) -> Symbolic:
    of_a, of_b = (range(-axes, 0), range(axes)) if dtypes.is_integer(axes) else axes
    left, right = normalize_axis_tuple(of_a, len(a.shape)), normalize_axis_tuple(of_b, len(b.shape))
    if len(left) != len(right):
        raise InvalidValueError(f"axes={axes!r} pairs {len(left)} axes with {len(right)}")
    first = range(len(a.shape))
    second = [left[right.index(axis)] if axis in right else len(first) + axis for axis in range(len(b.shape))]
    return _paired(trace, a, b, (first, second, [label for label in (*first, *second) if label not in left]))


def dot(trace: SymbolicArrays, a: Symbolic, b: Symbolic) -> Symbolic:
    return tensordot(trace, a, b, (-1, -min(2, len(b.shape))) if a.shape and b.shape else 0)


def vdot(trace: SymbolicArrays, a: Symbolic, b: Symbolic) -> Symbolic:
    if a.shape != b.shape:
        a, b = (trace.reshaped(x, (math.prod(x.shape),)) for x in (a, b))
    return tensordot(trace, trace.elementwise(lambda x: x.conj(), a), b, len(a.shape))


def outer(trace: SymbolicArrays, a: Symbolic, b: Symbolic) -> Symbolic:
    return tensordot(trace, *(trace.reshaped(x, (math.prod(x.shape),)) for x in (a, b)), 0)  # type: ignore[call-arg]


PRODUCTS: dict[str, Callable[..., Symbolic]] = {"dot": dot, "vdot": vdot, "outer": outer, "tensordot": tensordot}


def sums_nothing(arguments: tuple[Any, ...]) -> bool:
    """Whether an einsum has one operand, and keeps all its modes."""
    inputs, output = parse(split_arguments(arguments)[0])
    return len(inputs) == 1 and (len(set(inputs[0])) == len(inputs[0]) if output is None else {*inputs[0]} <= {*output})


# Views


def transposed(array: Symbolic, axes: Any) -> Symbolic:
    rank = len(array.shape)
    order = range(rank)[::-1] if axes is None else normalize_axis_tuple(axes, rank)
    if len(order) != rank:
        raise InvalidValueError(f"axes={axes!r} names {len(order)} axes, but the array has {rank}")
    return array.transposed(order)


def moved(array: Symbolic, source: Any, destination: Any) -> Symbolic:
    rank = len(array.shape)
    return array.transposed(np.moveaxis(np.empty(range(rank), bool), source, destination).shape)


def indexed(trace: SymbolicArrays, array: Symbolic, index: Any) -> tuple[Symbolic, bool]:
    """Basic indexing. Also return whether NumPy would give a scalar, and not a view."""
    parts = [_basic(part) for part in (index if isinstance(index, tuple) else (index,))]
    count, ellipses = sum(part is not None and part is not ... for part in parts), parts.count(...)
    if ellipses > 1 or count > len(array.shape):
        raise InvalidIndexError(f"{index!r} does not index an array of shape {array.shape}")
    place = parts.index(...) if ellipses else len(parts)
    parts[place : place + 1] = [slice(None)] * (len(array.shape) - count)
    try:
        indices = [range(n)[part] for n, part in zip(array.shape, [x for x in parts if x is not None], strict=True)]
    except IndexError:
        raise InvalidIndexError(f"{index!r} is out of range for an array of shape {array.shape}") from None
    axes = iter(range(len(array.shape)))
    order = [None if part is None else next(axes) for part in parts if not isinstance(part, int)]
    return trace.window(array, indices).transposed(order), not (order or ellipses)


def _basic(part: Any) -> Any:
    if part is None or part is ... or isinstance(part, slice):
        return part
    if isinstance(part, Traceable) or not dtypes.is_integer(part):
        raise UntraceableError(
            f"it indexes with {'an array' if hasattr(part, 'shape') else repr(part)}",
            "only integers, slices, None and ... work, so choose with np.where or index outside the function",
        )
    return operator.index(part)
