"""Checking a call's alpha, beta and gamma."""

import math
import sys
from numbers import Complex
from typing import Any

import numpy as np

from tensorops.base.dtypes import is_inexact
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.runtime.executable import Scalar
from tensorops.scalar.inference import TypedFormula


def convert_scalar(typed: TypedFormula, value: Any, name: str) -> Scalar:
    """Check alpha, beta or gamma against the types of the operation."""
    if getattr(value, "shape", None) == ():
        value = value if isinstance(value, np.longdouble | np.clongdouble) else value.item()
    if not isinstance(value, Complex):
        raise InvalidTypeError(f"{name} must be a number, not {type(value).__name__}")
    number: Any = value
    kind = typed.scalar_dtype.kind
    if typed.join and number != 1:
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
