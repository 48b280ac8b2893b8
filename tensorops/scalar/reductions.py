"""Each way to reduce, as nodes of a formula."""

import math
from collections.abc import Sequence

import numpy as np

from tensorops.base import dtypes
from tensorops.base.choices import NamedChoice
from tensorops.base.dtypes import BOOL, INT32, INT64, DType, Number
from tensorops.base.equation import Equation
from tensorops.base.layout import packed_strides
from tensorops.scalar.formula import Apply, Formula, Position, Reduce
from tensorops.scalar.function import Function
from tensorops.scalar.operators import Binary, BinaryOperator, Structural, UnnamedBinary
from tensorops.scalar.specialising import conversion, specialise
from tensorops.scalar.tracing import Trace, applied


class Reducer(NamedChoice):
    """The reductions that are not just a binary operator, for `op` of `Reduction` and `reduce` of `Map`.

    A member's value works too, as a string in any letter case.

    Examples
    --------
    >>> to.reduce("ij->i", [[1, 9], [7, 2]], op=to.Reducer.ARGMAX).tolist()
    [1, 0]
    """

    ANY = "any"
    ALL = "all"
    COUNT_NONZERO = "count_nonzero"
    ARGMAX = "argmax"
    ARGMIN = "argmin"
    FIRST_NONZERO = "first_nonzero"


Reducing = Reducer | BinaryOperator | Trace

FOLDING = tuple(BinaryOperator[name] for name in ("ADD", "MUL", "MAX", "MIN", "LOGADDEXP", "AND", "OR", "XOR"))
"""The operators whose result does not depend on the order of the terms."""


def converted(node: Formula, source: DType, target: DType) -> Formula:
    return node if source == target else Apply(conversion(source, target), (node,))


def closed_type(operator: Binary | Trace, dtype: DType) -> DType:
    """The type, from `dtype` up, that holds the operator's results on values of that type."""
    if isinstance(operator, Trace):
        return dtypes.promote([dtype, specialise(operator, [dtype, dtype]).dtype])
    return operator.checked_signature([dtype, dtype]).arguments[0]


def closed(operator: Binary | Trace, dtype: DType, identity: Number | None = None) -> Binary | Function:
    """Return a form of `operator` whose arguments and result are all of `dtype`."""
    if isinstance(operator, Trace):
        return specialise(operator, [dtype, dtype], result=dtype, identity=identity)
    if operator.signature([dtype, dtype]).result == dtype:
        return operator
    return specialise(lambda x, y: applied(operator, x, y), [dtype, dtype], result=dtype, identity=identity)


def reduction(how: Reducing, term: Formula, dtype: DType, equation: Equation, requested: DType | None) -> Formula:
    """Build the reduction of `term`, whose type is `dtype`. A wider `requested` dtype widens the accumulator."""
    if how is Reducer.ANY or how is Reducer.ALL:
        how = BinaryOperator.OR if how is Reducer.ANY else BinaryOperator.AND
    if isinstance(how, Reducer):
        return _counting(how, term, dtype, equation)
    truth = how in (BinaryOperator.AND, BinaryOperator.OR, BinaryOperator.XOR)
    total = BOOL if truth else closed_type(how, dtypes.widened(dtype, requested))
    return Reduce(closed(how, total), (converted(term, dtype, total),))


def _counting(how: Reducer, term: Formula, dtype: DType, equation: Equation) -> Formula:
    """Build a reduction that gives a count or an index. It works in int32 if that is enough, and returns int64."""
    shape = equation.shape_of(equation.reduced)
    count = math.prod(shape)
    index = INT32 if count < np.iinfo(INT32).max else INT64
    position = flat_position(equation, equation.reduced, shape, index)
    if how is Reducer.COUNT_NONZERO:
        one_or_zero = Apply(specialise(lambda x: x != 0, [dtype], result=index), (term,))
        return converted(Reduce(BinaryOperator.ADD, (one_or_zero,)), index, INT64)
    if how is Reducer.FIRST_NONZERO:
        candidate = Apply(specialise(lambda x, at: np.where(x, at, count), [dtype, index]), (term, position))
        found = specialise(lambda at: np.where(at < count, at, -1), [index], result=INT64)
        return Apply(found, (Reduce(BinaryOperator.MIN, (candidate,), empty=count),))
    best = Reduce(UnnamedBinary[how.name], (Apply(Structural.PAIR, (term, position)),))
    return converted(Apply(Structural.SECOND, (best,)), index, INT64)


def flat_position(equation: Equation, modes: Sequence[int], shape: Sequence[int], dtype: DType) -> Position:
    """The row-major index into a tensor of these modes. Extent 1 broadcasts, and repeats take a diagonal."""
    steps = [0] * len(equation.extents)
    for mode, extent, step in zip(modes, shape, packed_strides(shape, 1), strict=True):
        steps[mode] += step if extent > 1 else 0
    return Position(tuple(steps), dtype)
