"""Reading an argument that names an operator, a reduction or a semiring, or gives a function in its place."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tensorops.base import dtypes, limits
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.plans.plan_file import traced_name
from tensorops.scalar.operators import BinaryOperator, Operator, UnaryOperator
from tensorops.scalar.reductions import FOLDING, Reducer, Reducing
from tensorops.scalar.semirings import Algebra, Semiring
from tensorops.scalar.tracing import Trace, applied, record

_ARITIES = {"op_a": 1, "op_b": 1, "op_c": 1, "op": 2, "op_ab": 2, "op_ac": 2, "op_abc": 2, "reduce": 2, "semiring": 2}


def holds_functions(keywords: Mapping[str, Any]) -> bool:
    values = [value for name, value in keywords.items() if name in _ARITIES]
    return any(callable(part) for value in values for part in (value if isinstance(value, tuple | list) else [value]))


def with_functions_recorded(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A function may compute something else at its next call, so only its trace can stand in a key."""

    def recorded(value: Any, arity: int) -> Any:
        if isinstance(value, tuple | list):
            return tuple(recorded(part, arity) for part in value)
        return record(value, arity) if callable(value) else value

    return {name: recorded(value, _ARITIES[name]) if name in _ARITIES else value for name, value in keywords.items()}


def read_operator(value: Any, name: str, arity: int) -> Any:
    """A row of the table or a `Trace`."""
    if callable(value) or isinstance(value, Trace):
        trace = record(value, arity)
        return trace.operator or trace
    limits.check_nesting(value, name)
    if arity > 2:
        raise InvalidTypeError(f"{name}={value!r} must be a function of {arity} arguments")
    return (UnaryOperator if arity == 1 else BinaryOperator).parse(value, name)


def read_function(value: Any, name: str, arity: int) -> Trace:
    if callable(value) or isinstance(value, Trace):
        return record(value, arity)
    operator = read_operator(value, name, arity)
    return record(lambda *arguments: applied(operator, *arguments), arity)


def read_reduction(value: Any, name: str) -> Reducing:
    try:
        return Reducer.parse(value, name)
    except InvalidValueError:
        return _read_addition(value, name, f", {Reducer.listing()}")


def _read_addition(value: Any, name: str, others: str = "") -> BinaryOperator | Trace:
    limits.check_nesting(value, name)
    operator = read_operator(value, name, 2) if callable(value) or isinstance(value, Trace) else value
    if isinstance(operator, Trace):
        return operator
    with suppress(InvalidValueError):
        if (named := BinaryOperator.parse(operator, name)) in FOLDING:
            return named
    listing = ", ".join(repr(member.value) for member in FOLDING)
    raise InvalidValueError(
        f"{name}={str(operator)!r} is not one of {listing}{others}, nor an associative and commutative function"
    )


def read_semiring(value: Any) -> Semiring | Algebra:
    limits.check_nesting(value, "semiring")
    if isinstance(value, tuple | list) and len(value) == len(Algebra._fields):
        add, multiply, identity = value
        if not isinstance(identity, int | float | complex | np.generic):
            raise InvalidTypeError(f"a semiring's identity is a number, not {type(identity).__name__}")
        number = np.asarray(identity).item()
        return Algebra(_read_addition(add, "the semiring's add"), read_operator(multiply, "its multiply", 2), number)
    try:
        return Semiring.parse(value, "semiring")
    except InvalidValueError as error:
        raise InvalidValueError(f"{error}, nor a tuple (add, multiply, identity)") from None


def value_on_zero(value: Any) -> complex:
    limits.check_nesting(value, "on_zero")
    return dtypes.fitted(value, dtypes.COMPLEX128 if np.iscomplexobj(value) else dtypes.FLOAT64, "on_zero").item()


def with_value_on_zero(operator: Any, number: complex) -> Any:
    """Give `safe_div` another result than 0 for a zero divisor."""
    if operator is not BinaryOperator.SAFE_DIV:
        return operator
    return record(lambda x, y: np.where(y == 0, number, x / y), 2)


def spelled(choice: Any) -> str:
    """Return the name under which a plan file records the choice."""
    if isinstance(choice, Operator | Reducer | Semiring):
        return choice
    return traced_name(choice)
