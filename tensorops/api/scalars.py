"""Checking a call's alpha, beta and gamma."""

import math
import sys
from collections.abc import Sequence
from numbers import Complex
from typing import Any

import numpy as np

from tensorops.base.dtypes import is_inexact
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.runtime.arrays import untracked
from tensorops.runtime.executable import Scalar
from tensorops.scalar.inference import TypedFormula

_SMALLEST, _LARGEST = 2.0**-149, sys.float_info.max
"""A magnitude between these fits a Python float, and does not round to zero in any dtype that scalars take."""


class ScalarChecks:
    """Checks the scalars of one operation's calls. Most need no conversion."""

    def __init__(self, typed: TypedFormula, names: Sequence[str]) -> None:
        self._typed, self._names = typed, names
        self._ready = {"b": (), "i": (int,), "u": (int,)}.get(typed.scalar_dtype.kind, (int, float))

    def checked(self, scalars: tuple[Any, ...]) -> tuple[Any, ...]:
        for scalar in scalars:
            if type(scalar) not in self._ready or not (scalar in (1, 0) or _SMALLEST <= abs(scalar) <= _LARGEST):
                typed, named = self._typed, zip(scalars, self._names, strict=False)
                return tuple(flushed(typed, convert_scalar(typed, untracked(value), name)) for value, name in named)
        return scalars


def convert_scalar(typed: TypedFormula, value: Any, name: str) -> Scalar:
    """Check alpha, beta or gamma against the types of the operation."""
    if getattr(value, "shape", None) == ():
        value = value if isinstance(value, np.longdouble | np.clongdouble) else value.item()
    if not isinstance(value, Complex):
        raise InvalidTypeError(f"{name} must be a number, not {type(value).__name__}")
    number: Any = value
    kind = typed.scalar_dtype.kind
    if typed.join and number != 1 and (name, number) != ("beta", 0):
        raise InvalidValueError(f"{name}={number}, but under a semiring alpha is 1, and beta is 0 or 1")
    if isinstance(number, int) and abs(number) > sys.float_info.max:
        raise InvalidValueError(f"{name} is too large for any dtype")
    if kind == "c":
        return number if isinstance(number, np.generic) else complex(number)  # type: ignore[return-value]
    if isinstance(number, complex | np.complexfloating):
        raise InvalidTypeError(f"{name}={number} is complex, but the result is {typed.result_dtype}")
    if kind == "f":
        return number if isinstance(number, np.generic) else float(number)  # type: ignore[return-value]
    if not math.isfinite(number) or number != int(number) or (kind == "b" and number not in (0, 1)):
        raise InvalidTypeError(f"{name}={number} does not fit {typed.dtype} arithmetic; pass dtype=float")
    return int(number)


def flushed(typed: TypedFormula, scalar: Scalar) -> Scalar:
    """Replace a scalar that rounds to zero by zero, so that steps in a wider type drop its term too."""
    if not is_inexact(typed.scalar_dtype):
        return scalar
    with np.errstate(all="ignore"):
        return scalar if typed.scalar_dtype.type(scalar) else type(scalar)(0)
