"""Reducing some axes of a tile, into a target that has extent 1 along them."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tensorops.base.dtypes import DType
from tensorops.scalar.evaluation import numpy_form
from tensorops.scalar.function import Action, Function
from tensorops.scalar.operators import BinaryOperator

Axes = tuple[int, ...]


def fold_for(operator: Action) -> Callable[[Axes, DType, np.ndarray, np.ndarray], None]:
    """Return a function that reduces. It takes the axes, the type of the running total, the source and the target."""
    if isinstance(operator, Function):
        return partial(_by_halves, numpy_form(operator))
    return _log_sum_exp if operator is BinaryOperator.LOGADDEXP else partial(_by_ufunc, operator.numpy)


def _by_ufunc(function: Any, axes: Axes, dtype: DType, source: np.ndarray, target: np.ndarray) -> None:
    if dtype == target.dtype:
        function.reduce(source, axis=axes, dtype=dtype.type, out=target, keepdims=True)
    else:  # Given a narrower `out`, NumPy would round the running total to it.
        target[...] = function.reduce(source, axis=axes, dtype=dtype.type, keepdims=True)


def _by_halves(function: Callable[..., object], axes: Axes, _: DType, source: np.ndarray, target: np.ndarray) -> None:
    for axis in axes:
        rows = source.swapaxes(0, axis)
        while half := len(rows) // 2:
            merged = np.empty_like(rows[half:], subok=False)
            function(rows[:half], rows[half : 2 * half], merged[:half])
            merged[half:] = rows[2 * half :]
            rows = merged
        source = rows.swapaxes(0, axis)
    target[...] = source


def _log_sum_exp(axes: Axes, dtype: DType, source: np.ndarray, target: np.ndarray) -> None:
    """Take one `exp` for each term. `logaddexp.reduce` would also take a logarithm, and round, after each term."""
    largest = source.max(axis=axes, keepdims=True)
    is_largest = source == largest
    smaller = np.where(is_largest, 0, np.exp(source - largest)).sum(axis=axes, dtype=dtype, keepdims=True)
    target[...] = largest + np.log1p(smaller + (is_largest.sum(axis=axes, keepdims=True) - 1))


def locate(
    find: Callable[..., Any], steps: Mapping[int, int], source: np.ndarray, origin: np.ndarray, target: np.ndarray
) -> None:
    """Write the value and the position of the element that `find` picks.

    `steps` maps each reduced axis to the change of position for one step along it.
    """
    axes = sorted(steps, key=lambda axis: -steps[axis])  # In this order, a tie goes to the lowest position.
    shape = [source.shape[axis] for axis in axes]
    rows = np.moveaxis(source, axes, range(-len(axes), 0)).reshape(-1, math.prod(shape))
    best = find(rows, axis=1)
    offsets = sum(
        coordinate * steps[axis] for axis, coordinate in zip(axes, np.unravel_index(best, shape), strict=True)
    )
    target["first"] = rows[np.arange(len(rows)), best].reshape(target.shape)
    target["second"] = origin + np.reshape(offsets, target.shape)
