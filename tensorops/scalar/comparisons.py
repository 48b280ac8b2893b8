"""Exact comparisons in an elementwise operation whose 64-bit integers are promoted to float64.

The arithmetic stays in floats, as a scalar may be a fraction. Each value that comes from integers is also computed
modulo 2^64, which gives its residue. Values that are far apart compare by their floats, and values that are close by
their residues.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorops.base import dtypes
from tensorops.base.dtypes import FLOAT64, INT64, DType
from tensorops.base.equation import Equation
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Apply, Constant, Formula, Load, Scale
from tensorops.scalar.function import Function
from tensorops.scalar.inference import TypedFormula
from tensorops.scalar.operators import BinaryOperator, Structural, UnaryOperator
from tensorops.scalar.specialising import COMPARISONS, specialise
from tensorops.scalar.tracing import Captured, Symbol, Trace, applied, record

_MODULAR = {
    *(BinaryOperator[name] for name in ("ADD", "SUB", "MUL")),
    *(UnaryOperator[name] for name in ("IDENTITY", "CONJ", "NEG", "SQUARE", "ROUND", "TRUNC", "FLOOR", "CEIL")),
}
"""The operators whose result has a residue that follows from the residues of the arguments."""
_CLOSE = 2.0**62


class _ExactValue(NamedTuple):
    """A float64 value with its exact residue. Both are symbols of a trace, or constants."""

    rounded: Any
    residue: Any = None
    """An int64, or None if the value does not come from integers."""
    conditions: tuple[Any, ...] = ()
    """The residue is valid only if all of these are true. Each tests that a scalar is an integer."""
    is_wide: bool = False
    """Whether a 64-bit operand went into it."""
    is_operand: bool = False
    """Whether it is an operand's element, possibly scaled. Rounding cannot move such a value past a small constant."""


def with_exact_comparisons(
    sketch: Formula, typed: TypedFormula, equation: Equation, operands: Sequence[DType]
) -> TypedFormula:
    """Make the comparisons of 64-bit integers in `typed` exact, or return it unchanged if it has none.

    `sketch` is the untyped formula from which `typed` was inferred.
    """
    if typed.dtype != FLOAT64 or len(operands) == 1 or not any(map(_is_wide, operands)):
        return typed
    if tree.find_reduce(sketch) or any(isinstance(node, Load) and node.dtype for node in tree.walk(typed.formula)):
        return typed
    # If uint64 meets a signed type, a Python integer operand has already become a float64 of rank 0.
    mixed = dtypes.promote(dtype for dtype in operands if not dtypes.is_inexact(dtype)) == FLOAT64
    numbers = [n for n, modes in enumerate(equation.inputs) if mixed and not modes and operands[n] == FLOAT64]
    tracer, count = _Tracer(operands, numbers), len(operands)
    trace = record(lambda *symbols: tracer.node(sketch, typed.formula, symbols).rounded, 2 * count)
    if not tracer.compares_wide_integers:
        return typed
    function = specialise(trace, [*operands, *[FLOAT64] * count])
    scalars = (Scale(position, (Constant(1),)) for position in range(count))
    return typed._replace(formula=Apply(function, (*map(Load, range(count), operands), *scalars)))


def _is_wide(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == INT64.itemsize


class _Tracer:
    """Traces a whole formula as one function of its operands and then its scalars."""

    def __init__(self, operands: Sequence[DType], numbers: Sequence[int]) -> None:
        """The operands at the positions in `numbers` are floats that may hold integers."""
        self._operands, self._numbers = operands, numbers
        self.compares_wide_integers = False

    def node(self, sketch: Formula, typed: Formula, symbols: Sequence[Any]) -> _ExactValue:
        if isinstance(sketch, Load):
            element, dtype = symbols[sketch.index], self._operands[sketch.index]
            if sketch.index in self._numbers:
                return _ExactValue(element, element.astype(INT64), (_is_integer(element),))
            residue = None if dtypes.is_inexact(dtype) else element.astype(INT64)
            return _ExactValue(element.astype(FLOAT64), residue, (), _is_wide(dtype), is_operand=True)
        arguments = [self.node(*pair, symbols) for pair in zip(sketch.arguments, typed.arguments, strict=True)]
        if isinstance(sketch, Scale):
            return _scaled(symbols[len(self._operands) + sketch.scalar], *arguments)
        assert isinstance(sketch, Apply)
        assert isinstance(typed, Apply)
        operator: Any = sketch.operator
        if isinstance(typed.operator, Function):
            return self._replay(operator, typed.operator, arguments)
        return self._apply(operator, arguments)

    def _replay(self, trace: Trace, function: Function, arguments: Sequence[_ExactValue]) -> _ExactValue:
        values = [
            value if dtype == FLOAT64 else _ExactValue(value.rounded.astype(dtypes.arithmetic(dtype)))
            for value, dtype in zip(arguments, function.parameters, strict=True)
        ]
        for action, places, _ in trace.ops:
            is_constant = isinstance(action, Captured)
            values.append(_constant(action) if is_constant else self._apply(action, [values[n] for n in places]))
        if isinstance(values[trace.result].rounded, Symbol):
            return values[trace.result]
        return _ExactValue(applied(function, *(value.rounded for value in arguments)))

    def _apply(self, action: Any, arguments: Sequence[_ExactValue]) -> _ExactValue:
        rounded = applied(action, *(value.rounded for value in arguments))
        numbers = arguments[1:] if action is Structural.WHERE else arguments
        residues, is_wide = [value.residue for value in numbers], any(value.is_wide for value in numbers)
        if any(residue is None for residue in residues) or not any(isinstance(r, Symbol) for r in residues):
            return _ExactValue(rounded)
        if action in COMPARISONS:
            if any(value.is_operand for value in numbers) and any(map(_is_small_constant, numbers)):
                return _ExactValue(rounded)
            self.compares_wide_integers |= is_wide
            return _ExactValue(_compared(action, *numbers))
        if action in _MODULAR:
            residue = applied(action, *residues)
        elif action is Structural.WHERE:
            residue = applied(action, arguments[0].rounded, *residues)
        elif action in (BinaryOperator.MAX, BinaryOperator.MIN):
            order = BinaryOperator.GT if action is BinaryOperator.MAX else BinaryOperator.LT
            residue = np.where(_compared(order, *numbers), *residues)
        elif action in (UnaryOperator.ABS, UnaryOperator.RELU):
            residue = np.where(numbers[0].rounded < 0, -residues[0] if action is UnaryOperator.ABS else 0, residues[0])
        else:
            return _ExactValue(rounded)
        return _ExactValue(rounded, residue, tuple(one for value in numbers for one in value.conditions), is_wide)


def _constant(captured: Any) -> _ExactValue:
    number = captured.value
    return _ExactValue(number, np.uint64(int(number) % 2**64).astype(INT64) if dtypes.is_integer(number) else None)


def _is_small_constant(value: _ExactValue) -> bool:
    return not isinstance(value.rounded, Symbol) and abs(int(value.rounded)) < 2**52


def _scaled(scalar: Any, value: _ExactValue) -> _ExactValue:
    rounded = np.where(scalar == 0, 0, scalar * value.rounded)
    if value.residue is None:
        return _ExactValue(rounded)
    conditions = (*value.conditions, _is_integer(scalar))
    return _ExactValue(rounded, scalar.astype(INT64) * value.residue, conditions, value.is_wide, value.is_operand)


def _is_integer(number: Any) -> Any:
    return (number == np.trunc(number)) & (abs(number) < _CLOSE)


def _compared(operator: BinaryOperator, x: _ExactValue, y: _ExactValue) -> Any:
    reach: Any = _CLOSE
    for condition in (*x.conditions, *y.conditions):
        reach = np.where(condition, reach, 0)
    by_residues, by_floats = applied(operator, x.residue - y.residue, 0), applied(operator, x.rounded, y.rounded)
    return np.where(abs(x.rounded - y.rounded) < reach, by_residues, by_floats)
