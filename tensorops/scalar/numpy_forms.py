"""NumPy code for the operators that no single ufunc computes. Each takes its arguments and then `out`."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorops.base.forking import import_module

Array = NDArray[Any]


def copy(x: Array, out: Array) -> None:
    np.copyto(out, x)


def conj(x: Array, out: Array) -> None:
    np.conjugate(x, out=out) if x.dtype.kind == "c" else np.copyto(out, x)


def real(x: Array, out: Array) -> None:
    np.copyto(out, x.real)


def imag(x: Array, out: Array) -> None:
    np.copyto(out, x.imag)


def neg(x: Array, out: Array) -> None:
    # For real types, NumPy 2.4's `negative` misreads some strided inputs when `out` is strided too.
    if x.dtype.kind == "c":
        np.negative(x, out=out)
    else:
        np.multiply(x, np.array(-1).astype(x.dtype), out=out)


def nearest(x: Array, out: Array) -> None:
    np.rint(x, out=out) if x.dtype.kind in "fc" else np.copyto(out, x)


def relu(x: Array, out: Array) -> None:
    np.maximum(x, x.dtype.type(0), out=out)


def sigmoid(x: Array, out: Array) -> None:
    neg(x, out)
    np.exp(out, out=out)
    np.reciprocal(np.add(out, 1, out=out), out=out)


def swish(x: Array, out: Array) -> None:
    sigmoid(x, out)
    np.multiply(x, out, out=out)


def soft_plus(x: Array, out: Array) -> None:
    np.logaddexp(x, 0, out=out)


def mish(x: Array, out: Array) -> None:
    soft_plus(x, out)
    np.multiply(x, np.tanh(out, out=out), out=out)


def soft_sign(x: Array, out: Array) -> None:
    np.divide(x, np.add(np.abs(x, out=out), 1, out=out), out=out)


@cache
def _special_function(name: str) -> Callable[[Array], Any]:
    """Return erf or erfc, which NumPy lacks. SciPy's are preferred, being several times faster than `math`'s."""
    try:
        return getattr(import_module("scipy.special"), name)
    except ImportError:
        return np.frompyfunc(getattr(math, name), 1, 1)


def erf(x: Array, out: Array) -> None:
    out[...] = _special_function("erf")(x.astype(np.float64, copy=False))


def erfc(x: Array, out: Array) -> None:
    out[...] = _special_function("erfc")(x.astype(np.float64, copy=False))


def power(x: Array, y: Array, out: Array) -> None:
    """x ** y. A negative integer exponent truncates the result, because a GPU kernel cannot raise as NumPy does."""
    if out.dtype.kind == "i" and (negative := y < 0).any():
        out[...] = np.where(negative & (np.abs(x) != 1), 0, np.power(x, np.where(negative, y & 1, y)))
    else:
        np.power(x, y, out=out)


def safe_div(x: Array, y: Array, out: Array) -> None:
    out[...] = np.where(y == 0, 0, x / y)


def where(condition: Array, x: Array, y: Array, out: Array) -> None:
    out[...] = np.where(condition, x, y)


def pair(x: Array, y: Array, out: Array) -> None:
    out["first"], out["second"] = x, y


def first(x: Array, out: Array) -> None:
    np.copyto(out, x["first"])


def second(x: Array, out: Array) -> None:
    np.copyto(out, x["second"])


def _winner(is_as_good: np.ufunc, x: Array, y: Array) -> Array:
    """Pick the better of two (value, index) pairs. NaN beats any number, and a tie goes to the lower index."""

    def wins_or_ties(one: Array, other: Array) -> Array:
        return np.isnan(one) | (~np.isnan(other) & is_as_good(one, other))

    x_stays = np.where(
        x["second"] < y["second"], wins_or_ties(x["first"], y["first"]), ~wins_or_ties(y["first"], x["first"])
    )
    return np.where(x_stays, x, y)


def argmax(x: Array, y: Array, out: Array) -> None:
    out[...] = _winner(np.greater_equal, x, y)


def argmin(x: Array, y: Array, out: Array) -> None:
    out[...] = _winner(np.less_equal, x, y)


def max_plus_product(x: Array, y: Array, out: Array) -> None:
    _saturating_add(x, y, out, np.iinfo(out.dtype).min)


def min_plus_product(x: Array, y: Array, out: Array) -> None:
    _saturating_add(x, y, out, np.iinfo(out.dtype).max)


def _saturating_add(x: Array, y: Array, out: Array, infinity: int) -> None:
    """Add x and y, and clamp the sum to the range of the integer type.

    `infinity` is one end of that range. Unless it is zero, a sum with an infinite term is infinite. In a matrix
    product, x and y are far smaller than `out`, so as much as possible is computed from one of them alone.
    """
    lowest, highest = np.iinfo(out.dtype).min, np.iinfo(out.dtype).max
    infinite = [np.asarray(one == infinity) for one in (x, y)] if infinity else []
    if not any(mask.any() for mask in infinite):
        infinite = []
    else:
        x, y = x * ~infinite[0], y * ~infinite[1]
    if lowest <= int(x.min()) + int(y.min()) and int(x.max()) + int(y.max()) <= highest:
        np.add(x, y, out=out)
    else:
        np.add(x, np.clip(y, lowest - np.minimum(x, 0), highest - np.maximum(x, 0)), out=out)
    if infinite:  # On broadcast arguments, NumPy's bitwise loops are many times faster than its `where` and `maximum`.
        np.bitwise_xor(out, infinity, out=out)
        for mask in infinite:
            np.bitwise_and(out, np.subtract(mask, 1, dtype=out.dtype), out=out)
        np.bitwise_xor(out, infinity, out=out)
