"""Contractions under another addition and multiplication."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorops.base import dtypes
from tensorops.base.choices import NamedChoice
from tensorops.base.dtypes import BOOL, FLOAT64, INT32, INT64, UINT64, DType, Number, check_storable
from tensorops.base.equation import Equation
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Apply, Factor, Formula, Load, Product, Reduce
from tensorops.scalar.inference import TypedFormula
from tensorops.scalar.operators import BinaryOperator, UnaryOperator, UnnamedBinary
from tensorops.scalar.reductions import closed, closed_type, converted
from tensorops.scalar.specialising import specialise
from tensorops.scalar.tracing import Trace, pair, parts


class Semiring(NamedChoice):
    """The named replacements for the sum and the product of a contraction, for `semiring`.

    A member's value works too, as a string in any letter case.

    Examples
    --------
    >>> w = np.array([[0, 1, 9], [1, 0, 2], [9, 2, 0]])
    >>> to.contract("ij,jk->ik", w, w, semiring=to.Semiring.MIN_PLUS)[0].tolist()
    [0, 1, 3]
    """

    MAX_PLUS = "max_plus"
    MIN_PLUS = "min_plus"
    MAX_TIMES = "max_times"
    LOG = "log"
    BOOLEAN = "boolean"
    XOR_POPCOUNT = "xor_popcount"
    SATURATING = "saturating"


class Algebra(NamedTuple):
    add: BinaryOperator | Trace
    multiply: BinaryOperator | Trace
    identity: Number


UNDISTRIBUTIVE = (Semiring.XOR_POPCOUNT, Semiring.SATURATING)
"""These sums cannot be split into partial contractions, so they take exactly two operands, in one step."""

_ALGEBRAS = {
    Semiring.MAX_PLUS: Algebra(BinaryOperator.MAX, BinaryOperator.ADD, -math.inf),
    Semiring.MIN_PLUS: Algebra(BinaryOperator.MIN, BinaryOperator.ADD, math.inf),
    Semiring.MAX_TIMES: Algebra(BinaryOperator.MAX, BinaryOperator.MUL, 0),
    Semiring.LOG: Algebra(BinaryOperator.LOGADDEXP, BinaryOperator.ADD, -math.inf),
}
_INTEGER_PRODUCTS = {
    _ALGEBRAS[Semiring.MAX_PLUS]: UnnamedBinary.MAX_PLUS_PRODUCT,
    _ALGEBRAS[Semiring.MIN_PLUS]: UnnamedBinary.MIN_PLUS_PRODUCT,
}
"""The multiplications of the tropical semirings on integers. Plain addition would make infinity wrap around."""


def under_semiring(
    semiring: Semiring | Algebra,
    product: Product,
    equation: Equation,
    operands: Sequence[DType],
    requested: DType | None,
) -> TypedFormula:
    if isinstance(semiring, Algebra):
        return _under_algebra(semiring, product.factors, operands, requested)
    if semiring is Semiring.BOOLEAN:  # Ordinary arithmetic on bools is this semiring.
        return TypedFormula(product.node, UnaryOperator.IDENTITY, BOOL, requested or BOOL)
    if semiring not in UNDISTRIBUTIVE:
        return _under_algebra(_ALGEBRAS[semiring], product.factors, operands, requested)
    if len(operands) != 2:
        raise InvalidValueError(f"semiring={semiring.value!r} takes 2 operands, not {len(operands)}")
    result = requested or (INT64 if semiring is Semiring.XOR_POPCOUNT else dtypes.promote(operands))
    if any(map(dtypes.is_inexact, operands)) or result.kind not in "iu":
        raise InvalidTypeError(
            f"semiring={semiring.value!r} takes and gives integers, not {operands[0]} and {operands[1]} to {result}"
        )
    terms = math.prod(equation.shape_of(equation.reduced))
    return (_xor_popcount if semiring is Semiring.XOR_POPCOUNT else _saturating)(operands, terms, result)


def _under_algebra(
    algebra: Algebra, factors: tuple[Factor, ...], operands: Sequence[DType], requested: DType | None
) -> TypedFormula:
    working = dtypes.widened(dtypes.promote(operands), requested)
    working = closed_type(algebra.add, closed_type(algebra.multiply, working))
    check_storable(working, requested or working)
    identity = algebra.identity
    if identity not in (math.inf, -math.inf):
        identity = dtypes.fitted(identity, working, "the semiring's identity").item()
    add, multiply = closed(algebra.add, working, identity), closed(algebra.multiply, working)
    for tropical, integer_product in _INTEGER_PRODUCTS.items():
        ends = (tropical.identity, dtypes.number_as(tropical.identity, working).item())
        if working.kind in "iu" and (add, multiply) == tropical[:2] and identity in ends:
            multiply, identity = integer_product, tropical.identity
    formula = Product(factors, add, multiply=multiply, identity=identity).node
    return TypedFormula(formula, UnaryOperator.IDENTITY, working, requested or working, add)


def with_infinities_kept(formula: Formula, inputs: Sequence[DType], working: DType, output: DType) -> Formula:
    """Under a tropical semiring, convert integer inputs and outputs so that an infinity stays one."""
    reduce = tree.find_reduce(formula)
    if reduce is None or reduce.multiply is None or dtypes.kind(working) not in "iuf":
        return formula
    algebra: Any = (reduce.operator, reduce.multiply, reduce.empty)
    if algebra not in _INTEGER_PRODUCTS and reduce.multiply not in _INTEGER_PRODUCTS.values():
        return formula
    infinity = reduce.operator.neutral
    assert infinity is not None

    def widened(node: Formula) -> Formula:
        if not isinstance(node, Load) or (own := dtypes.native(inputs[node.index])) == working or own.kind not in "iu":
            return node
        return _tropical_conversion(Load(node.index, own), own, working, infinity)

    formula, output = tree.rewrite(formula, widened), dtypes.native(output)
    narrows = working.kind in "iu" and output != working
    return _tropical_conversion(formula, working, output, infinity) if narrows else formula


def _tropical_conversion(node: Formula, source: DType, target: DType, infinity: Number) -> Formula:
    """Convert `node` so that infinity stays infinity and finite values saturate.

    An unsigned type has no minus infinity, because its lowest value, zero, is the semiring's unit.
    """
    old, new = (dtypes.number_as(infinity, dtype)[()] for dtype in (source, target))

    def convert(x: Any) -> Any:
        fitting = x
        if target.kind in "iu" and not dtypes.can_cast(source, target):
            own, other = np.iinfo(source), np.iinfo(target)
            fitting = np.clip(x, max(own.min, other.min), min(own.max, other.max))
        return np.where(x == old, new, fitting.astype(target)) if old else fitting.astype(target)

    return Apply(specialise(convert, [source]), (node,))


def _loads(operands: Sequence[DType]) -> tuple[Load, ...]:
    return tuple(Load(position, dtype) for position, dtype in enumerate(operands))


def _xor_popcount(operands: Sequence[DType], terms: int, result: DType) -> TypedFormula:
    size = operands[0].itemsize
    if operands[1].itemsize != size:
        raise InvalidTypeError(f"packed bits must be of one width, not {operands[0]} and {operands[1]}")
    word, total = np.dtype(f"u{size}"), INT32 if 8 * size * terms <= np.iinfo(INT32).max else INT64
    differing = specialise(lambda x, y: np.bitwise_count(x.astype(word) ^ y.astype(word)), operands, result=total)
    count = Reduce(BinaryOperator.ADD, (Apply(differing, _loads(operands)),))
    return TypedFormula(converted(count, total, result), UnaryOperator.IDENTITY, result, result, BinaryOperator.ADD)


def _saturating(operands: Sequence[DType], terms: int, result: DType) -> TypedFormula:
    """Build a sum of products that is clamped once, at the end, so the order of the terms does not matter.

    If the sum might not fit 64 bits, it is also computed in floats, which shows whether the integer sum wrapped.
    """
    limits = np.iinfo(result)

    def clamped(wrapped: Any, estimate: Any) -> Any:
        exact = wrapped.astype(UINT64 if result == UINT64 else INT64)
        lost, within = estimate - exact, np.clip(exact, limits.min, limits.max)
        return np.where(lost > 2.0**63, limits.max, np.where(lost < -(2.0**63), limits.min, within)).astype(result)

    def wrapping_product(x: Any, y: Any) -> Any:
        return x.astype(INT64) * y.astype(INT64)

    def add_both(x: Any, y: Any) -> Any:
        return pair(*(one + other for one, other in zip(parts(x), parts(y), strict=True)))

    if terms * 256 ** (operands[0].itemsize + operands[1].itemsize) <= np.iinfo(INT64).max:
        total = Reduce(BinaryOperator.ADD, (Apply(specialise(wrapping_product, operands), _loads(operands)),))
        finish = specialise(lambda exact: clamped(exact, exact.astype(FLOAT64)), [INT64])
    else:
        term = specialise(lambda x, y: pair(wrapping_product(x, y), x.astype(FLOAT64) * y), operands)
        total = Reduce(specialise(add_both, [term.dtype] * 2, identity=(0, 0)), (Apply(term, _loads(operands)),))
        finish = specialise(lambda both: clamped(*parts(both)), [term.dtype])
    join = specialise(lambda x, y: clamped(x.astype(INT64) + y.astype(INT64), x.astype(FLOAT64) + y), [result] * 2)
    return TypedFormula(Apply(finish, (total,)), UnaryOperator.IDENTITY, result, result, join)
