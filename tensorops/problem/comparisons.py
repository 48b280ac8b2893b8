"""Exact comparisons in an elementwise operation whose 64-bit integers are promoted to float64.

The arithmetic stays in floats, as a scalar may be a fraction. Beside each value that comes from integers runs its
residue modulo 2^64. Floats order two values that are far apart, and residues order two that are close.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorops.problem import dtypes
from tensorops.problem import formula as tree
from tensorops.problem.dtypes import FLOAT64, INT64, DType
from tensorops.problem.formula import Apply, Constant, Load, Node, Scale
from tensorops.problem.function import Function
from tensorops.problem.inference import Typed
from tensorops.problem.notation import Equation
from tensorops.problem.operators import BinaryOperator, Structural, UnaryOperator
from tensorops.problem.specialising import COMPARISONS, specialise
from tensorops.problem.tracing import Captured, Recipe, Symbol, applied, record

_MODULAR = {
    *(BinaryOperator[name] for name in ("ADD", "SUB", "MUL")),
    *(UnaryOperator[name] for name in ("IDENTITY", "CONJ", "NEG", "SQUARE", "ROUND", "TRUNC", "FLOOR", "CEIL")),
}
"""The residue of each one's result follows from those of its arguments."""
_CLOSE = 2.0**62


class _Value(NamedTuple):
    """Its parts are the symbols of a trace, or constants."""

    rounded: Any
    residue: Any = None
    """An int64, or None if the value does not come from integers."""
    conditions: tuple[Any, ...] = ()
    """The residue holds if these do: each says that a scalar is an integer."""
    is_wide: bool = False
    """Whether a 64-bit operand went into it."""
    is_operand: bool = False
    """Whether it is an operand's element, at most scaled. Rounding cannot move that past a small constant."""


def with_exact_comparisons(sketch: Node, typed: Typed, equation: Equation, operands: Sequence[DType]) -> Typed:
    """`typed` follows from the `sketch`. It is returned as it is unless it compares 64-bit integers as floats."""
    if typed.dtype != FLOAT64 or len(operands) == 1 or not any(map(_is_wide, operands)):
        return typed
    if tree.find_reduce(sketch) or any(isinstance(node, Load) and node.dtype for node in tree.walk(typed.formula)):
        return typed
    # Beside uint64 and a signed type, a Python integer has become a float64 of rank 0.
    mixed = dtypes.promote(dtype for dtype in operands if not dtypes.is_inexact(dtype)) == FLOAT64
    numbers = [n for n, modes in enumerate(equation.inputs) if mixed and not modes and operands[n] == FLOAT64]
    tracer, count = _Tracer(operands, numbers), len(operands)
    recipe = record(lambda *symbols: tracer.node(sketch, typed.formula, symbols).rounded, 2 * count)
    if not tracer.compares_wide_integers:
        return typed
    function = specialise(recipe, [*operands, *[FLOAT64] * count])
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

    def node(self, sketch: Node, typed: Node, symbols: Sequence[Any]) -> _Value:
        if isinstance(sketch, Load):
            element, dtype = symbols[sketch.index], self._operands[sketch.index]
            if sketch.index in self._numbers:
                return _Value(element, element.astype(INT64), (_is_integer(element),))
            residue = None if dtypes.is_inexact(dtype) else element.astype(INT64)
            return _Value(element.astype(FLOAT64), residue, (), _is_wide(dtype), is_operand=True)
        arguments = [self.node(*pair, symbols) for pair in zip(sketch.arguments, typed.arguments, strict=True)]
        if isinstance(sketch, Scale):
            return _scaled(symbols[len(self._operands) + sketch.scalar], *arguments)
        assert isinstance(sketch, Apply)
        assert isinstance(typed, Apply)
        operator: Any = sketch.operator
        if isinstance(typed.operator, Function):
            return self._replay(operator, typed.operator, arguments)
        return self._apply(operator, arguments)

    def _replay(self, recipe: Recipe, function: Function, arguments: Sequence[_Value]) -> _Value:
        values = [
            value if dtype == FLOAT64 else _Value(value.rounded.astype(dtypes.arithmetic(dtype)))
            for value, dtype in zip(arguments, function.parameters, strict=True)
        ]
        for action, places, _ in recipe.entries:
            is_constant = isinstance(action, Captured)
            values.append(_constant(action) if is_constant else self._apply(action, [values[n] for n in places]))
        if isinstance(values[recipe.result].rounded, Symbol):
            return values[recipe.result]
        return _Value(applied(function, *(value.rounded for value in arguments)))

    def _apply(self, action: Any, arguments: Sequence[_Value]) -> _Value:
        rounded = applied(action, *(value.rounded for value in arguments))
        numbers = arguments[1:] if action is Structural.WHERE else arguments
        residues, is_wide = [value.residue for value in numbers], any(value.is_wide for value in numbers)
        if any(residue is None for residue in residues) or not any(isinstance(r, Symbol) for r in residues):
            return _Value(rounded)
        if action in COMPARISONS:
            if any(value.is_operand for value in numbers) and any(map(_is_small_constant, numbers)):
                return _Value(rounded)
            self.compares_wide_integers |= is_wide
            return _Value(_compared(action, *numbers))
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
            return _Value(rounded)
        return _Value(rounded, residue, tuple(one for value in numbers for one in value.conditions), is_wide)


def _constant(captured: Any) -> _Value:
    number = captured.value
    return _Value(number, np.uint64(int(number) % 2**64).astype(INT64) if dtypes.is_integer(number) else None)


def _is_small_constant(value: _Value) -> bool:
    return not isinstance(value.rounded, Symbol) and abs(int(value.rounded)) < 2**52


def _scaled(scalar: Any, value: _Value) -> _Value:
    rounded = np.where(scalar == 0, 0, scalar * value.rounded)
    if value.residue is None:
        return _Value(rounded)
    conditions = (*value.conditions, _is_integer(scalar))
    return _Value(rounded, scalar.astype(INT64) * value.residue, conditions, value.is_wide, value.is_operand)


def _is_integer(number: Any) -> Any:
    return (number == np.trunc(number)) & (abs(number) < _CLOSE)


def _compared(operator: BinaryOperator, x: _Value, y: _Value) -> Any:
    reach: Any = _CLOSE
    for condition in (*x.conditions, *y.conditions):
        reach = np.where(condition, reach, 0)
    by_residues, by_floats = applied(operator, x.residue - y.residue, 0), applied(operator, x.rounded, y.rounded)
    return np.where(abs(x.rounded - y.rounded) < reach, by_residues, by_floats)
