"""The operator table. Each row holds all that the engines know about one operator."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tensorops.problem.choices import Choice

Array = NDArray[Any]

# The dtype kinds on which an operator is defined. One that lacks "i" lifts integers to floats, as in NumPy.
_ANY, _NUMBERS, _REALS, _INEXACT, _FLOATS = "biufc", "iufc", "biuf", "fc", "f"


class Operator(Choice):
    numpy: Callable[..., object]
    """Takes the arguments and then `out`. A unary operator's `out` never aliases its argument."""
    cuda: str
    """A C++ expression in x (and y), over the overloads of the kernels' prelude."""
    kinds: str

    def __new__(cls, name: str, numpy: Any, cuda: str, kinds: str) -> Self:
        member = str.__new__(cls, name)
        member._value_, member.numpy, member.cuda, member.kinds = name, numpy, cuda, kinds
        return member


def _copy(x: Array, out: Array) -> None:
    np.copyto(out, x)


def _conj(x: Array, out: Array) -> None:
    np.conjugate(x, out=out) if x.dtype.kind == "c" else np.copyto(out, x)


def _neg(x: Array, out: Array) -> None:
    # For real types, NumPy 2.4's `negative` misreads some strided inputs when `out` is strided too.
    if x.dtype.kind == "c":
        np.negative(x, out=out)
    else:
        np.multiply(x, np.array(-1).astype(x.dtype), out=out)


def _relu(x: Array, out: Array) -> None:
    np.maximum(x, x.dtype.type(0), out=out)


def _sigmoid(x: Array, out: Array) -> None:
    _neg(x, out)
    np.exp(out, out=out)
    np.reciprocal(np.add(out, 1, out=out), out=out)


def _swish(x: Array, out: Array) -> None:
    _sigmoid(x, out)
    np.multiply(x, out, out=out)


def _soft_plus(x: Array, out: Array) -> None:
    np.logaddexp(x, 0, out=out)


def _mish(x: Array, out: Array) -> None:
    _soft_plus(x, out)
    np.multiply(x, np.tanh(out, out=out), out=out)


def _soft_sign(x: Array, out: Array) -> None:
    np.divide(x, np.add(np.abs(x, out=out), 1, out=out), out=out)


class UnaryOperator(Operator):
    IDENTITY = "identity", _copy, "x", _ANY
    SQRT = "sqrt", np.sqrt, "sqrt(x)", _INEXACT
    RELU = "relu", _relu, "maximum(x, T(0))", _REALS
    CONJ = "conj", _conj, "conjugate(x)", _ANY
    RCP = "rcp", np.reciprocal, "reciprocal(x)", _INEXACT
    SIGMOID = "sigmoid", _sigmoid, "1 / (1 + exp(-x))", _FLOATS
    TANH = "tanh", np.tanh, "tanh(x)", _INEXACT
    EXP = "exp", np.exp, "exp(x)", _INEXACT
    LOG = "log", np.log, "log(x)", _INEXACT
    ABS = "abs", np.absolute, "magnitude(x)", _ANY
    NEG = "neg", _neg, "negate(x)", _NUMBERS
    SIN = "sin", np.sin, "sin(x)", _INEXACT
    COS = "cos", np.cos, "cos(x)", _INEXACT
    TAN = "tan", np.tan, "tan(x)", _INEXACT
    SINH = "sinh", np.sinh, "sinh(x)", _INEXACT
    COSH = "cosh", np.cosh, "cosh(x)", _INEXACT
    ASIN = "asin", np.arcsin, "asin(x)", _INEXACT
    ACOS = "acos", np.arccos, "acos(x)", _INEXACT
    ATAN = "atan", np.arctan, "atan(x)", _INEXACT
    ASINH = "asinh", np.arcsinh, "asinh(x)", _INEXACT
    ACOSH = "acosh", np.arccosh, "acosh(x)", _INEXACT
    ATANH = "atanh", np.arctanh, "atanh(x)", _INEXACT
    CEIL = "ceil", np.ceil, "round_up(x)", _REALS
    FLOOR = "floor", np.floor, "round_down(x)", _REALS
    MISH = "mish", _mish, "x * tanh(soft_plus(x))", _FLOATS
    SWISH = "swish", _swish, "x / (1 + exp(-x))", _FLOATS
    SOFT_PLUS = "soft_plus", _soft_plus, "soft_plus(x)", _FLOATS
    SOFT_SIGN = "soft_sign", _soft_sign, "x / (magnitude(x) + 1)", _FLOATS


class BinaryOperator(Operator):
    ADD = "add", np.add, "add(x, y)", _ANY
    MUL = "mul", np.multiply, "multiply(x, y)", _ANY
    MAX = "max", np.maximum, "maximum(x, y)", _ANY
    MIN = "min", np.minimum, "minimum(x, y)", _ANY

    @property
    def identity(self) -> int | None:
        """The result of reducing nothing, where there is one."""
        identity: int | None = self.numpy.identity  # type: ignore[attr-defined]
        return identity
