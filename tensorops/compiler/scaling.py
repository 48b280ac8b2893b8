"""Keeping a network's values in range, by multiplying each tensor by a power of two."""

import math
from typing import Any

import numpy as np

from tensorops.base.forking import import_module
from tensorops.compiler.schedule import Step, TensorView, make_step
from tensorops.scalar.formula import Apply, Factor, Product, Reduce, Scale
from tensorops.scalar.numpy_forms import Array
from tensorops.scalar.operators import BinaryOperator, Operator, UnaryOperator

_DIGITS = 40
_PIECE = 2**12
_HEADROOM = 24
"""The product of two scaled elements stays twice this many bits below overflow, which leaves room for any sum."""


def _bounds(dtype: Any) -> tuple[int, int]:
    """The exponent to which a tensor's largest element is scaled, and the largest shift that one factor can make."""
    return np.finfo(dtype).maxexp // 2 - _HEADROOM, -np.finfo(dtype).minexp


def _factor(x: Array, out: Array) -> None:
    (wanted, reach), finite = _bounds(out.dtype), np.minimum(x, np.finfo(out.dtype).max)
    np.multiply(x != 0, np.ldexp(x.dtype.type(1), np.clip(wanted + 1 - np.frexp(finite)[1], -reach, reach)), out=out)


def _cuda_shift(dtype: Any) -> str:
    wanted, reach = _bounds(dtype)
    return f"{wanted} - max(min(ilogb(x), {wanted + reach}), {wanted - reach})"


class _Scaling(Operator):
    """The internal operator that computes a scaling factor."""

    FACTOR = (
        "scaling_factor",
        _factor,
        f"ldexp(T(x != 0), sizeof x == 4 ? {_cuda_shift(np.float32)} : {_cuda_shift(np.float64)})",
        "f",
    )
    """The power of two that moves x high in the range, so that far smaller elements do not underflow. It is 0 for 0."""


def normalising_steps(tensor: TensorView, factor: TensorView) -> list[Step]:
    """Find the `factor` for a tensor's largest element, and apply it in place."""
    largest = Reduce(BinaryOperator.MAX, (Factor(0, UnaryOperator.ABS).node,))
    dtype = tensor.layout.dtype
    return [
        make_step([tensor], factor, Scale(0, (Apply(_Scaling.FACTOR, (largest,)),)), dtype, takes_scalars=False),
        make_step([factor, tensor], tensor, Product((Factor(0), Factor(1))).body, dtype),
    ]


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
