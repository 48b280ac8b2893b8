"""The gradients of a traced function.

For a complex value, a gradient is the derivative by its real part plus i times that by its imaginary part.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.scalar.composing import flattened
from tensorops.scalar.function import Conversion, Function, Literal
from tensorops.scalar.operators import BinaryOperator as Binary
from tensorops.scalar.operators import Operator, Structural, UnnamedBinary, UnnamedUnary
from tensorops.scalar.operators import UnaryOperator as Unary
from tensorops.scalar.specialising import specialise
from tensorops.scalar.tracing import applied, symbol_for

Rule = Callable[..., Any]


def _sigmoid(x: Any) -> Any:
    return applied(Unary.SIGMOID, x)


def _mish(x: Any, _: Any) -> Any:
    gate = np.tanh(applied(Unary.SOFT_PLUS, x))
    return gate + x * (1 - gate * gate) * _sigmoid(x)


_SLOPES: dict[Operator, Sequence[Rule]] = {
    Unary.IDENTITY: [lambda x, r: 1],
    Unary.NEG: [lambda x, r: -1],
    Unary.SQRT: [lambda x, r: 0.5 / r],
    Unary.CBRT: [lambda x, r: 1 / (3 * r * r)],
    Unary.SQUARE: [lambda x, r: 2 * x],
    Unary.RCP: [lambda x, r: -r * r],
    UnnamedUnary.RECIPROCAL: [lambda x, r: -r * r],
    Unary.EXP: [lambda x, r: r],
    UnnamedUnary.EXP2: [lambda x, r: r * math.log(2)],
    UnnamedUnary.EXPM1: [lambda x, r: r + 1],
    Unary.LOG: [lambda x, r: 1 / x],
    UnnamedUnary.LOG2: [lambda x, r: 1 / (x * math.log(2))],
    Unary.LOG10: [lambda x, r: 1 / (x * math.log(10))],
    UnnamedUnary.LOG1P: [lambda x, r: 1 / (1 + x)],
    Unary.SIN: [lambda x, r: np.cos(x)],
    Unary.COS: [lambda x, r: -np.sin(x)],
    Unary.TAN: [lambda x, r: 1 + r * r],
    Unary.SINH: [lambda x, r: np.cosh(x)],
    Unary.COSH: [lambda x, r: np.sinh(x)],
    Unary.TANH: [lambda x, r: 1 - r * r],
    Unary.ASIN: [lambda x, r: 1 / np.sqrt(1 - x * x)],
    Unary.ACOS: [lambda x, r: -1 / np.sqrt(1 - x * x)],
    Unary.ATAN: [lambda x, r: 1 / (1 + x * x)],
    Unary.ASINH: [lambda x, r: 1 / np.sqrt(1 + x * x)],
    Unary.ACOSH: [lambda x, r: 1 / (np.sqrt(x - 1) * np.sqrt(x + 1))],
    Unary.ATANH: [lambda x, r: 1 / (1 - x * x)],
    Unary.ERF: [lambda x, r: 2 / math.sqrt(math.pi) * np.exp(-x * x)],
    Unary.ERFC: [lambda x, r: -2 / math.sqrt(math.pi) * np.exp(-x * x)],
    Unary.SIGMOID: [lambda x, r: r * (1 - r)],
    Unary.SWISH: [lambda x, r: _sigmoid(x) + r * _sigmoid(-x)],
    Unary.MISH: [_mish],
    Unary.SOFT_PLUS: [lambda x, r: _sigmoid(x)],
    Unary.SOFT_SIGN: [lambda x, r: 1 / (abs(x) + 1) ** 2],
    UnnamedUnary.FABS: [lambda x, r: np.sign(x)],
    Binary.MUL: [lambda x, y, r: y, lambda x, y, r: x],
    Binary.DIV: [lambda x, y, r: 1 / y, lambda x, y, r: -r / y],
    Binary.SAFE_DIV: [lambda x, y, r: np.where(y == 0, 0, 1 / y), lambda x, y, r: np.where(y == 0, 0, -r / y)],
    Binary.POW: [
        lambda x, y, r: np.where(y == 0, 0, y * x ** (y - 1)),
        lambda x, y, r: np.where((x == 0) & (y.real >= 0), 0, r * np.log(x)),
    ],
    Binary.MOD: [lambda x, y, r: 1, lambda x, y, r: -(x // y)],
    UnnamedBinary.FMOD: [lambda x, y, r: 1, lambda x, y, r: -np.trunc(x / y)],
    Binary.LOGADDEXP: [lambda x, y, r: _sigmoid(x - y), lambda x, y, r: _sigmoid(y - x)],
    UnnamedBinary.ATAN2: [lambda x, y, r: y / (x * x + y * y), lambda x, y, r: -x / (x * x + y * y)],
    UnnamedBinary.HYPOT: [lambda x, y, r: x / r, lambda x, y, r: y / r],
    UnnamedBinary.COPYSIGN: [lambda x, y, r: np.sign(x) * np.sign(r), lambda x, y, r: 0],
}
"""For each argument, the operator's derivative in terms of its arguments and its result."""

_GRADIENTS: dict[Operator, Sequence[Rule | None]] = {
    Unary.CONJ: [lambda g, x, r: g.conj()],
    UnnamedUnary.REAL: [lambda g, x, r: g],
    Unary.ABS: [lambda g, x, r: g * np.sign(x)],
    Unary.RELU: [lambda g, x, r: np.where(x <= 0, 0, g)],
    Binary.ADD: [lambda g, x, y, r: g, lambda g, x, y, r: g],
    Binary.SUB: [lambda g, x, y, r: g, lambda g, x, y, r: -g],
    Binary.MAX: [
        lambda g, x, y, r: np.where(x < y, 0, np.where(x == y, g / 2, g)),
        lambda g, x, y, r: np.where(y < x, 0, np.where(x == y, g / 2, g)),
    ],
    Binary.MIN: [
        lambda g, x, y, r: np.where(x > y, 0, np.where(x == y, g / 2, g)),
        lambda g, x, y, r: np.where(y > x, 0, np.where(x == y, g / 2, g)),
    ],
    **{
        operator: [lambda g, x, y, r: np.where(r == x, g, 0), lambda g, x, y, r: np.where(r == x, 0, g)]
        for operator in (UnnamedBinary.FMAX, UnnamedBinary.FMIN)
    },
    Structural.WHERE: [None, lambda g, c, x, y, r: np.where(c, g, 0), lambda g, c, x, y, r: np.where(c, 0, g)],
    **{operator: [None] for operator in (Unary.CEIL, Unary.FLOOR, Unary.ROUND, Unary.TRUNC, UnnamedUnary.RINT)},
    UnnamedBinary.FLOOR_DIVIDE: [None, None],
}
"""For each argument, its gradient in terms of the result's. None stands for zero."""

_COMPLEX_GRADIENTS: dict[Operator, Rule] = {
    UnnamedUnary.IMAG: lambda g, x, r: g * 1j,
    Unary.SIGN: lambda g, x, r: np.where(x == 0, 0, 1j * r * (r.conj() * g).imag / abs(x)),
}
"""These have a zero gradient on real numbers."""


def _rule(operator: Operator, position: int, dtype: DType) -> Rule | None:
    if operator in _SLOPES:
        slope = _SLOPES[operator][position]
        return lambda gradient, *values: gradient * slope(*values).conjugate()
    if operator in _COMPLEX_GRADIENTS:
        return _COMPLEX_GRADIENTS[operator] if dtype.kind == "c" else None
    return _GRADIENTS[operator][position]


@lru_cache(maxsize=1024)
def gradient_function(function: Function, position: int) -> tuple[Function, Sequence[int]] | None:
    """The gradient of one argument, or None if that is zero. The function must have no nested ones.

    The result reads some of the function's arguments and then the gradient of its result. Their positions are returned.
    """
    types, first = [*function.parameters, *(step.dtype for step in function.steps)], len(function.parameters)
    varying = {position}
    for place, step in enumerate(function.steps, first):
        if dtypes.is_inexact(step.dtype) and not varying.isdisjoint(step.arguments):
            varying.add(place)

    def backwards(*symbols: Any) -> Any:
        values, gradients = list(symbols[:first]), {function.result: symbols[first]}
        for action, arguments, dtype in function.steps:
            if isinstance(action, Literal):
                values.append(symbol_for(action.array.astype(dtype)[()], symbols[0]))
            else:
                values.append(applied(action, *(values[place] for place in arguments)))
        for place, (action, arguments, _) in reversed(list(enumerate(function.steps, first))):
            for side, argument in enumerate(arguments if place in gradients and place in varying else ()):
                if argument in varying:
                    is_cast = isinstance(action, Conversion)
                    if rule := (lambda g, *_: g) if is_cast else _rule(action, side, types[argument]):  # type: ignore[arg-type]
                        part = rule(gradients[place], *(values[n] for n in arguments), values[place])
                        part = part.astype(types[argument]) if is_cast or types[argument] != types[place] else part
                        gradients[argument] = gradients[argument] + part if argument in gradients else part
        return gradients.get(position, 0)

    gradient, read = flattened(specialise(backwards, [*function.parameters, function.dtype], result=types[position]))
    return (gradient, read) if read else None
