"""Overflow checks for arithmetic on Python integers in a traced function, which a kernel does in 64 bits."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tensorops.base.dtypes import INT64
from tensorops.base.errors import ScalarOverflowError
from tensorops.scalar.operators import BinaryOperator, Operator, UnnamedBinary
from tensorops.scalar.tracing import Captured, Trace, TraceOp

_GROWING = (BinaryOperator.ADD, BinaryOperator.SUB, BinaryOperator.MUL, BinaryOperator.POW)


def integer_steps(trace: Trace, integers: Collection[int]) -> dict[int, TraceOp]:
    """Return, by index, the ops that use only integer constants and the arguments listed in `integers`.

    The result is empty if none of those ops computes anything.
    """
    steps: dict[int, TraceOp] = {}
    for place, op in enumerate(trace.ops, start=trace.arity):
        if isinstance(op.action, Captured):
            known = type(op.action.value) is int and abs(op.action.value) < 2**63
        else:
            known = op.is_python and all(argument in steps or argument in integers for argument in op.arguments)
            known = known and isinstance(op.action, Operator) and op.action.signature([INT64]).result == INT64
        if known:
            steps[place] = op
    return steps if any(op.arguments for op in steps.values()) else {}


@np.errstate(all="ignore")
def check_integer_steps(steps: Mapping[int, TraceOp], operands: Sequence[Any]) -> None:
    values = dict(enumerate(operands))
    for place, (action, arguments, _) in steps.items():
        if not isinstance(action, Operator):
            values[place] = getattr(action, "value", None)
            continue
        given = [int(values[argument]) for argument in arguments]
        size, values[place] = np.zeros(()), np.zeros((), INT64)
        action.numpy(*map(np.asarray, given), out=values[place])
        if action in _GROWING:
            action.numpy(*(np.asarray(number, float) for number in given), out=size)
        elif action is UnnamedBinary.LEFT_SHIFT:
            size = np.ldexp(float(given[0]), min(given[1], 64))
        if not abs(size) < 2**63 or size != math.floor(size):
            raise ScalarOverflowError(
                f"the function takes {action} of the integers {given[0]} and {given[1]}, which is not an int64; "
                "pass the scalar as a float"
            )
