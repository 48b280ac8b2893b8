"""Keeping a network's values in range, by multiplying each tensor by a power of two."""

import math
from functools import partial
from typing import Any

import numpy as np

from tensorops.base.dtypes import DType
from tensorops.base.forking import import_module
from tensorops.compiler.schedule import Step, TensorView, make_step
from tensorops.scalar.formula import Apply, Factor, Product, Reduce, Scale
from tensorops.scalar.numpy_forms import Array
from tensorops.scalar.operators import BinaryOperator, Operator, UnaryOperator

_DIGITS = 40
_PIECE = 2**12
_HEADROOM = 24
"""The product of two scaled elements stays twice this many bits below overflow, which leaves room for any sum."""


def _bounds(dtype: Any, for_partner: bool) -> tuple[int, int, int]:
    """The exponent to which a tensor's largest element is scaled, and the least and most shift of one factor."""
    info = np.finfo(dtype)
    wanted = info.maxexp // 2 - _HEADROOM
    return wanted, info.minexp, info.maxexp - 2 - wanted if for_partner else -info.minexp


def _factor(x: Array, out: Array, for_partner: bool) -> None:
    (wanted, least, most), finite = _bounds(out.dtype, for_partner), np.minimum(x, np.finfo(out.dtype).max)
    np.multiply(x != 0, np.ldexp(x.dtype.type(1), np.clip(wanted + 1 - np.frexp(finite)[1], least, most)), out=out)


def _cuda_factor(for_partner: bool) -> str:
    single, double = (
        f"{wanted} - max(min(ilogb(x), {wanted - least}), {wanted - most})"
        for wanted, least, most in (_bounds(dtype, for_partner) for dtype in (np.float32, np.float64))
    )
    return f"ldexp(T(x != 0), sizeof x == 4 ? {single} : {double})"


class _Scaling(Operator):
    """The internal operators that compute scaling factors."""

    FACTOR = ("scaling_factor", partial(_factor, for_partner=False), _cuda_factor(False), "f")
    """The power of two that moves x high in the range, so that far smaller elements do not underflow. It is 0 for 0."""
    PARTNER_FACTOR = ("partner_factor", partial(_factor, for_partner=True), _cuda_factor(True), "f")
    """The same, but no larger than a tensor that is already scaled can take."""


def normalising_steps(tensor: TensorView, factor: TensorView) -> list[Step]:
    """Find the `factor` for a tensor's largest element, and apply it in place."""
    return [_factor_step(_Scaling.FACTOR, tensor, factor, tensor.layout.dtype), multiplying_step(tensor, factor)]


def partner_factor_step(operand: TensorView, factor: TensorView, dtype: DType) -> Step:
    return _factor_step(_Scaling.PARTNER_FACTOR, operand, factor, dtype)


def _factor_step(operator: _Scaling, tensor: TensorView, factor: TensorView, dtype: DType) -> Step:
    largest = Reduce(BinaryOperator.MAX, (Factor(0, UnaryOperator.ABS).node,))
    return make_step([tensor], factor, Scale(0, (Apply(operator, (largest,)),)), dtype, takes_scalars=False)


def multiplying_step(tensor: TensorView, factor: TensorView) -> Step:
    return make_step([factor, tensor], tensor, Product((Factor(0), Factor(1))).body, tensor.layout.dtype)


def exponent_of(factors: Array) -> float:
    """The power of two that undoes all the `factors`; minus infinity if a tensor was zero."""
    return int((1 - np.frexp(factors)[1]).sum(dtype=np.int64)) if factors.all() else -math.inf


def times_power_of_two(values: Array, exponent: float) -> Array:
    """Return values * 2**exponent, for an `exponent` that is not positive."""
    one = np.promote_types(values.real.dtype, np.float64).type(1)
    return values * np.ldexp(one, int(max(exponent, -(2**20))))


def in_base_ten(values: Array, exponent: float, alpha: Any) -> tuple[Array, int]:
    """alpha * values * 2^exponent as a mantissa, whose largest magnitude is from 1 to 10, and a power of ten.

    `values` is contiguous, and is overwritten.
    """
    pieces = np.array_split(values.reshape(-1), 1 + values.size // _PIECE)
    wide = np.promote_types(values.dtype, np.float64)
    largest = max(np.abs(piece.astype(wide)).max(initial=0, where=np.isfinite(piece)) for piece in pieces)
    if not (largest and alpha and np.isfinite(alpha)) or exponent == -math.inf:
        return (values * alpha if alpha else np.zeros_like(values)), 0
    decimal = import_module("decimal")
    with decimal.localcontext(decimal.Context(_DIGITS, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)):
        magnitude = decimal.Decimal(_digits(largest)) * decimal.Decimal(_digits(abs(alpha)))
        exact = magnitude * decimal.Decimal(2) ** int(exponent)
        leading = largest.dtype.type(str(exact.scaleb(-exact.adjusted())))
    for piece in pieces:
        piece[...] = piece.astype(wide) / largest * (alpha / abs(alpha) * leading)
    return values, exact.adjusted()


def _digits(number: Any) -> str:
    return np.format_float_scientific(number, _DIGITS, unique=False)
