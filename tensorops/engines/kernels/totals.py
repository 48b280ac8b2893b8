"""Rewriting the reductions for which a kernel keeps a different kind of running total than the formula states."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.problem.problem import Problem
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Apply, Formula, Reduce
from tensorops.scalar.function import Function
from tensorops.scalar.operators import BinaryOperator
from tensorops.scalar.specialising import specialise
from tensorops.scalar.tracing import applied, pair, parts


class _Accumulator(NamedTuple):
    start: Function
    merge: Function
    finish: Function


def with_kernel_totals(problem: Problem) -> Problem:
    """Return an equivalent problem whose reduction has an identity to start from, and is cheap for each term."""
    reduce = tree.find_reduce(problem.formula)
    if reduce and reduce.operator is BinaryOperator.LOGADDEXP:
        total = _scaled_exponentials(problem.dtype_of(reduce))
    elif reduce and isinstance(reduce.operator, Function) and reduce.operator.identity is None:
        total = _maybe_empty(reduce.operator)
    else:
        return problem

    def rule(node: Formula) -> Formula:
        if not isinstance(node, Reduce):
            return node
        return Apply(total.finish, (Reduce(total.merge, (Apply(total.start, node.arguments),)),))

    return problem.with_formula(tree.rewrite(problem.formula, rule))


@lru_cache
def _scaled_exponentials(dtype: DType) -> _Accumulator:
    """Keep the largest term, and the sum of exp(term - largest) over the others. Take one logarithm, at the end."""

    def merge(x: Any, y: Any) -> Any:
        (x_top, x_rest), (y_top, y_rest) = parts(x), parts(y)
        ratio = np.exp(np.where(x_top == y_top, 0, -abs(x_top - y_top)))  # Equal infinities have no difference.
        leading, trailing = np.where(x_top >= y_top, x_rest, y_rest), np.where(x_top >= y_top, y_rest, x_rest)
        return pair(np.maximum(x_top, y_top), leading + (trailing * ratio + ratio))

    start = specialise(lambda x: pair(x, dtype.type(0)), [dtype])
    finish = specialise(lambda total: parts(total)[0] + np.log1p(parts(total)[1]), [start.dtype])
    return _Accumulator(start, specialise(merge, [start.dtype] * 2, identity=(-np.inf, 0)), finish)


@lru_cache
def _maybe_empty(function: Function) -> _Accumulator:
    """Keep a value and a flag that says whether there is one yet, for a function that has no identity."""

    def merge(x: Any, y: Any) -> Any:
        (x_value, has_x), (y_value, has_y) = parts(x), parts(y)
        value = np.where(has_x & has_y, applied(function, x_value, y_value), np.where(has_x, x_value, y_value))
        return pair(value, has_x | has_y)

    start = specialise(lambda x: pair(x, True), [dtypes.arithmetic(function.dtype)])
    finish = specialise(lambda total: parts(total)[0], [start.dtype])
    return _Accumulator(start, specialise(merge, [start.dtype] * 2, identity=(0, False)), finish)
