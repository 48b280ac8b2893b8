"""Tracing a Python function on symbols. Every call may trace, so the slower work of typing is left for later."""

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Complex
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tensorops.base import dtypes
from tensorops.base.errors import InvalidTypeError, TensorOpsError
from tensorops.scalar.function import Action, Conversion
from tensorops.scalar.operators import (
    BinaryOperator,
    Operator,
    Structural,
    UnaryOperator,
    UnnamedBinary,
    UnnamedUnary,
)

_TABLE = (*UnaryOperator, *BinaryOperator, *UnnamedUnary, *UnnamedBinary)
UFUNCS: dict[str, Operator] = {
    **{operator.numpy.__name__: operator for operator in _TABLE if isinstance(operator.numpy, np.ufunc)},
    "positive": UnaryOperator.IDENTITY,
    "negative": UnaryOperator.NEG,
    "conjugate": UnaryOperator.CONJ,
    "power": BinaryOperator.POW,
    "erf": UnaryOperator.ERF,
    "erfc": UnaryOperator.ERFC,
    "expit": UnaryOperator.SIGMOID,
}
"""The operator for each ufunc. The keys are names, so that SciPy's ufuncs are known without importing SciPy."""

_ADVICE = "write it with arithmetic, comparisons, NumPy ufuncs and np.where"


@dataclass(frozen=True)
class Captured:
    """A constant that the traced function uses. Two are equal only if their types and all their bits match."""

    value: Any = field(compare=False, repr=False)
    spelling: str


class TraceOp(NamedTuple):
    """One operation in a `Trace`."""

    action: Action | Conversion | Captured
    arguments: tuple[int, ...]
    """Indices into the trace's values, which are the function's arguments followed by the results of its ops."""
    is_python: bool = False
    """Whether it was written as a Python operator. On Python numbers, those give a Python number again."""


@dataclass(frozen=True)
class Trace:
    """The untyped operations of a traced function. Equal traces compute the same, whatever their source."""

    arity: int
    ops: tuple[TraceOp, ...]
    result: int

    @property
    def operator(self) -> Operator | None:
        """The named operator that the trace applies to its arguments, or None if it does anything else."""
        match self.ops:
            case [TraceOp(UnaryOperator() | BinaryOperator() as operator, arguments)]:
                return operator if (*arguments, self.result) == tuple(range(self.arity + 1)) else None
        return None


def record(function: Callable[..., Any] | Trace, arity: int) -> Trace:
    """Trace `function` by calling it once on symbols."""
    if isinstance(function, Trace):
        return function
    if isinstance(function, np.ufunc) and function.nin != arity:
        raise InvalidTypeError(f"{function.__name__} takes {function.nin} argument(s), not {arity}")
    builder = _TraceBuilder(arity)
    try:
        result = builder.place_of(function(*(Symbol(builder, place) for place in range(arity))))
    except TensorOpsError:
        raise
    except Exception as error:
        if isinstance(error.__cause__, TensorOpsError):  # NumPy wraps what is raised while it makes an array.
            raise error.__cause__ from None
        raise _untraceable(f"on {arity} argument(s) it raised {error!r}", _ADVICE) from error
    return Trace(arity, tuple(builder.places), result)


def applied(action: Action | Conversion, *arguments: Any, is_python: bool = False) -> Any:
    """Record `action` in the trace that is being built. At least one argument must be a symbol."""
    builder = next(argument._builder for argument in arguments if isinstance(argument, Symbol))
    return Symbol(builder, builder.add(TraceOp(action, tuple(map(builder.place_of, arguments)), is_python)))


def symbol_for(constant: Any, beside: Any) -> Any:
    """A constant as a symbol of the trace to which `beside` belongs."""
    return Symbol(beside._builder, beside._builder.place_of(constant))


def pair(first: Any, second: Any) -> Any:
    return applied(Structural.PAIR, first, second)


def parts(value: Any) -> tuple[Any, Any]:
    return applied(Structural.FIRST, value), applied(Structural.SECOND, value)


def _untraceable(cause: str, remedy: str) -> InvalidTypeError:
    return InvalidTypeError(f"the function cannot be traced, as {cause}: {remedy}")


class _TraceBuilder:
    """Collects the ops of a function while it is traced, and stores equal ops once."""

    def __init__(self, arity: int) -> None:
        self._arity = arity
        self.places: dict[TraceOp, int] = {}

    def add(self, op: TraceOp) -> int:
        return self.places.setdefault(op, self._arity + len(self.places))

    def place_of(self, value: Any) -> int:
        if not isinstance(value, Symbol):
            return self.add(TraceOp(captured(value), ()))
        if value._builder is not self:
            raise _untraceable("it holds an element from another call", "compute only with its own arguments")
        return value._place


def captured(value: Any) -> Captured:
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, np.generic):
        return Captured(value, f"{dtypes.parse_dtype(value.dtype, 'the dtype of a constant')} {value.tobytes().hex()}")
    if isinstance(value, int | float | complex):
        kind: Any = next(kind for kind in (bool, int, float, complex) if isinstance(value, kind))
        number = kind(value)  # A subclass may print as anything.
        return Captured(number, repr(number))
    if hasattr(value, "shape"):
        raise _untraceable("it holds an array", "pass that as an operand, with its modes in the expression")
    remedy = "convert it with float()" if isinstance(value, Complex) else "compute and return one number"
    raise _untraceable(f"it uses or returns a {type(value).__name__}", remedy)


def _python(operator: Operator) -> Callable[..., Any]:
    return lambda *arguments: applied(operator, *arguments, is_python=True)


def _both_ways(operator: Operator) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _python(operator), lambda y, x: applied(operator, x, y, is_python=True)


def _refusal(cause: str, remedy: str) -> Callable[..., Any]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise _untraceable(cause, remedy)

    return refuse


def _round(x: Any, decimals: int = 0) -> Any:
    if decimals:
        raise _untraceable("it rounds to decimals", "write np.round(x * 10**decimals) / 10**decimals")
    return applied(UnaryOperator.ROUND, x)


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for bound, limited in ((a_min, np.maximum), (min, np.maximum), (a_max, np.minimum), (max, np.minimum)):
        x = x if bound is None else limited(x, bound)
    return x


def _astype(x: Any, dtype: Any) -> Any:
    return applied(Conversion(dtypes.native(dtypes.parse_dtype(dtype))), x)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: lambda condition, x, y: applied(Structural.WHERE, condition, x, y),
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.real: lambda x: x.real,
    np.imag: lambda x: x.imag,
    np.angle: lambda x: np.arctan2(x.imag, x.real),
    np.astype: _astype,
    np.zeros_like: lambda x: np.where(False, x, False),
    np.ones_like: lambda x: np.where(False, x, True),
}


class Symbol:
    """Stands for one element while a function is traced."""

    __slots__ = ("_builder", "_place")

    def __init__(self, builder: _TraceBuilder, place: int) -> None:
        self._builder, self._place = builder, place

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, **keywords: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__":
            raise _untraceable(f"it calls {name}.{method}", "it sees one element at a time, so pass reduce=")
        if keywords:
            raise _untraceable(f"it passes {', '.join(keywords)}= to {name}", "use x.astype(...) or np.where")
        if name not in UFUNCS:
            raise _untraceable(f"it calls {name}", f"the ufuncs that work are {', '.join(sorted(UFUNCS))}")
        return applied(UFUNCS[name], *arguments)

    def __array_function__(self, function: Any, _types: Any, arguments: Any, keywords: Any) -> Any:
        if function not in _FUNCTIONS:
            raise _untraceable(f"it calls np.{function.__name__}", f"{_ADVICE}; to reduce, pass reduce=")
        return _FUNCTIONS[function](*arguments, **keywords)

    __add__, __radd__ = _both_ways(BinaryOperator.ADD)
    __sub__, __rsub__ = _both_ways(BinaryOperator.SUB)
    __mul__, __rmul__ = _both_ways(BinaryOperator.MUL)
    __truediv__, __rtruediv__ = _both_ways(BinaryOperator.DIV)
    __floordiv__, __rfloordiv__ = _both_ways(UnnamedBinary.FLOOR_DIVIDE)
    __mod__, __rmod__ = _both_ways(BinaryOperator.MOD)
    __pow__, __rpow__ = _both_ways(BinaryOperator.POW)
    __and__, __rand__ = _both_ways(UnnamedBinary.BITWISE_AND)
    __or__, __ror__ = _both_ways(UnnamedBinary.BITWISE_OR)
    __xor__, __rxor__ = _both_ways(UnnamedBinary.BITWISE_XOR)
    __lshift__, __rlshift__ = _both_ways(UnnamedBinary.LEFT_SHIFT)
    __rshift__, __rrshift__ = _both_ways(UnnamedBinary.RIGHT_SHIFT)
    __eq__, __ne__ = _python(BinaryOperator.EQ), _python(BinaryOperator.NE)
    __lt__, __le__ = _python(BinaryOperator.LT), _python(BinaryOperator.LE)
    __gt__, __ge__ = _python(BinaryOperator.GT), _python(BinaryOperator.GE)
    __pos__, __neg__ = _python(UnaryOperator.IDENTITY), _python(UnaryOperator.NEG)
    __abs__, __invert__ = _python(UnaryOperator.ABS), _python(UnnamedUnary.INVERT)
    __round__ = round = _round
    conj = conjugate = _python(UnaryOperator.CONJ)
    real, imag = property(_python(UnnamedUnary.REAL)), property(_python(UnnamedUnary.IMAG))
    astype, clip = _astype, _clip

    __bool__ = _refusal(
        "it branches on an element",
        "write np.where(condition, x, y) for if, & | ~ for and, or, not, and np.maximum or np.minimum for max or min",
    )
    __float__ = __int__ = __complex__ = __array__ = _refusal(
        "it turns an element into a number or an array", "write np.exp(x) for math.exp(x), x.astype(int) for int(x)"
    )
    __index__ = __hash__ = _refusal(
        "it indexes or counts with an element", "look values up with to.indexing.gather, or choose with np.where"
    )
    __getitem__ = __iter__ = __len__ = __matmul__ = _refusal(
        "it takes an element for an array", "it sees one element at a time, so name the modes in the expression"
    )
    dtype = property(_refusal("it asks for an element's dtype", "name the type, as in x.astype(np.float32)"))
