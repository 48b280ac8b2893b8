"""Turning a trace and the types of its arguments into a `Function`, by NumPy's rules of promotion."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorops.base import dtypes
from tensorops.base.dtypes import BOOL, INT64, UINT64, DType, Number
from tensorops.base.errors import InvalidValueError
from tensorops.scalar.function import Conversion, Function, FunctionStep, Literal
from tensorops.scalar.operators import BinaryOperator, Operator, Structural, UnaryOperator
from tensorops.scalar.stored_text import function_name
from tensorops.scalar.tracing import Captured, Trace, TraceOp, record

COMPARISONS = {BinaryOperator[name] for name in ("EQ", "NE", "LT", "LE", "GT", "GE")}


def specialise(
    function: Callable[..., Any] | Trace,
    parameters: Sequence[DType],
    *,
    weak: Collection[int] = (),
    result: DType | None = None,
    identity: Number | None = None,
) -> Function:
    """Trace `function` and give it types for arguments of the dtypes in `parameters`.

    `weak` lists the arguments that are Python numbers. If `result` is given, the value is converted to that dtype.
    """
    trace, builder = record(function, len(parameters)), _FunctionBuilder(len(parameters))
    values = [_TypedValue(dtype, place, place in weak) for place, dtype in enumerate(parameters)]
    for op in trace.ops:
        values.append(builder.follow(op, [values[place] for place in op.arguments]))
    value = values[trace.result]
    place = builder.place_as(value, result or value.dtype)
    fields = tuple(parameters), tuple(builder.places), place, identity
    return Function(*fields, function_name(*fields))


def conversion(source: DType, target: DType) -> Function:
    return specialise(Trace(1, (), 0), [source], result=target)


class _TypedValue(NamedTuple):
    """An argument, a constant or the result of a step, while a function is being typed."""

    dtype: DType
    place: int | None
    """The index among the function's values. A constant has none, as it takes its type where it is used."""
    is_weak: bool = False
    """Whether it is a Python number, which takes the dtype of any array of its kind in promotion."""
    constant: Any = None


def _common(values: Sequence[_TypedValue]) -> list[DType]:
    """The values' types, once each Python number has taken that of the others."""
    strong = [value.dtype for value in values if not value.is_weak]
    if not strong:
        return [value.dtype for value in values]
    promoted = dtypes.promote(strong)
    return [dtypes.yielded(value.dtype, promoted) if value.is_weak else value.dtype for value in values]


class _FunctionBuilder:
    """Turns the ops of a trace into typed steps, and adds the conversions that promotion needs."""

    def __init__(self, arity: int) -> None:
        self._arity = arity
        self.places: dict[FunctionStep, int] = {}

    def _add(self, step: FunctionStep) -> _TypedValue:
        return _TypedValue(step.dtype, self.places.setdefault(step, self._arity + len(self.places)))

    def place_as(self, value: _TypedValue, dtype: DType, is_promotion: bool = True) -> int:
        if value.place is None:
            value = self._add(
                FunctionStep(Literal(dtypes.scalar_as(value.constant, dtype).tobytes(), dtype), (), dtype)
            )
        elif value.dtype != dtype:
            value = self._add(FunctionStep(Conversion(dtype, is_promotion), (value.place,), dtype))
        assert value.place is not None
        return value.place

    def follow(self, op: TraceOp, arguments: Sequence[_TypedValue]) -> _TypedValue:
        match op.action:
            case Captured(value):
                return _TypedValue(dtypes.of_scalar(value), None, dtypes.is_weak(value), value)
            case Conversion(dtype) as action:
                return self._add(FunctionStep(action, (self.place_as(arguments[0], arguments[0].dtype),), dtype))
            case Function() as function:
                return self._add(FunctionStep(function, self._places(arguments, function.parameters), function.dtype))
            case operator if operator in COMPARISONS:
                return self._compare(operator, *arguments)
        value = self._apply(op.action, *arguments)
        return value._replace(is_weak=op.is_python and all(argument.is_weak for argument in arguments))

    def _places(self, arguments: Sequence[_TypedValue], types: Sequence[DType]) -> tuple[int, ...]:
        return tuple(map(self.place_as, arguments, types))

    def _apply(self, operator: Operator, *arguments: _TypedValue) -> _TypedValue:
        types = [BOOL, *_common(arguments[1:])] if operator is Structural.WHERE else _common(arguments)
        signature = operator.checked_signature(types)
        exponent = arguments[1].constant if operator is BinaryOperator.POW else None
        if exponent is not None and signature.result.kind == "i" and exponent < 0:
            raise InvalidValueError(f"integers cannot be raised to the power {exponent}; write {float(exponent)}")
        if exponent is not None and exponent in (2, 0.5):  # NumPy takes this shortcut too. It is several times faster.
            operator, arguments = UnaryOperator.SQUARE if exponent == 2 else UnaryOperator.SQRT, arguments[:1]
        return self._add(FunctionStep(operator, self._places(arguments, signature.arguments), signature.result))

    def _compare(self, operator: Operator, x: _TypedValue, y: _TypedValue) -> _TypedValue:
        """Compare x with y. Integers compare by value, even where no one dtype holds both."""
        if x.dtype.kind not in "iu" or y.dtype.kind not in "iu":
            return self._apply(operator, x, y)
        x, y = _kept_whole(x, y), _kept_whole(y, x)
        signed = [value for value in (x, y) if value.dtype.kind == "i" and not value.is_weak]
        if not signed or UINT64 not in _common([x, y]):
            return self._apply(operator, x, y)
        negative = self._apply(BinaryOperator.LT, signed[0], _TypedValue(INT64, None, True, 0))
        verdict = operator.numpy(*((-1, 0) if signed[0] is x else (0, -1)))
        unsigned = [
            _TypedValue(UINT64, self.place_as(v, UINT64, False)) if v.place is not None else _wrapped(v) for v in (x, y)
        ]
        compared = self._apply(operator, *unsigned)
        return self._apply(Structural.WHERE, negative, _TypedValue(BOOL, None, constant=verdict), compared)


def _kept_whole(value: _TypedValue, other: _TypedValue) -> _TypedValue:
    """Let a Python integer take the dtype of `other` only if it is known to fit."""
    limits = np.iinfo(other.dtype)
    fits = value.constant is not None and limits.min <= value.constant <= limits.max
    return value if fits else value._replace(is_weak=False)


def _wrapped(value: _TypedValue) -> _TypedValue:
    return _TypedValue(UINT64, None, constant=int(value.constant) % 2**64)
