"""Keeping a network's values in range, by multiplying each tensor by a power of two. That rounds nothing."""

import decimal
import math
from typing import Any

import numpy as np

from tensorops.network.steps import Step, Tensor, make_step
from tensorops.problem.formula import Apply, Factor, Product, Reduce, Scale
from tensorops.problem.numpy_forms import Array
from tensorops.problem.operators import BinaryOperator, Operator, UnaryOperator

_DIGITS = 40


def _factor(x: Array, out: Array) -> None:
    reach = -np.finfo(x.dtype).minexp
    np.multiply(x != 0, np.ldexp(x.dtype.type(1), np.clip(1 - np.frexp(x)[1], -reach, reach)), out=out)


class _Scaling(Operator):
    FACTOR = (
        "scaling_factor",
        _factor,
        "ldexp(T(x != 0), -max(min(ilogb(x), sizeof x == 4 ? 126 : 1022), sizeof x == 4 ? -126 : -1022))",
        "f",
    )
    """Brings x between 1 and 2. It is 0 for 0, which has no exponent."""


def normalising_steps(tensor: Tensor, factor: Tensor) -> list[Step]:
    """Find the `factor` for a tensor's largest element, and apply it in place."""
    largest = Reduce(BinaryOperator.MAX, (Factor(0, UnaryOperator.ABS).node,))
    dtype = tensor.layout.dtype
    return [
        make_step([tensor], factor, Scale(0, (Apply(_Scaling.FACTOR, (largest,)),)), dtype),
        make_step([factor, tensor], tensor, Product((Factor(0), Factor(1))).node, dtype),
    ]


def exponent_of(factors: Array) -> float:
    """The power of two that undoes all the `factors`; minus infinity if a tensor was zero."""
    return int((1 - np.frexp(factors)[1]).sum(dtype=np.int64)) if factors.all() else -math.inf


def times_power_of_two(values: Array, exponent: float) -> Array:
    """`exponent` is not positive."""
    one = values.real.dtype.type(1)
    return values * np.ldexp(one, int(max(exponent, -(2**20))))


def in_base_ten(values: Array, exponent: float, alpha: Any) -> tuple[Array, int]:
    """alpha * values * 2^exponent as a mantissa, whose largest magnitude is from 1 to 10, and a power of ten."""
    values = values.astype(np.promote_types(values.dtype, np.float64))
    largest = np.abs(values).max(initial=0, where=np.isfinite(values))
    if not (largest and alpha and np.isfinite(alpha)) or exponent == -math.inf:
        return (values * alpha if alpha else np.zeros_like(values)), 0
    with decimal.localcontext(decimal.Context(_DIGITS, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)):
        exact = _decimal(largest) * _decimal(abs(alpha)) * decimal.Decimal(2) ** int(exponent)
        leading = largest.dtype.type(str(exact.scaleb(-exact.adjusted())))
    return values / largest * (alpha / abs(alpha) * leading), exact.adjusted()


def _decimal(number: Any) -> decimal.Decimal:
    return decimal.Decimal(np.format_float_scientific(number, _DIGITS, unique=False))
