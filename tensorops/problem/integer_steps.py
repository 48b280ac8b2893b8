"""Where a traced function computes with Python integers alone. Python's are unbounded, and a kernel's have 64 bits."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tensorops.problem.dtypes import INT64
from tensorops.problem.errors import ScalarOverflowError
from tensorops.problem.operators import BinaryOperator, Operator, UnnamedBinary
from tensorops.problem.tracing import Captured, Entry, Recipe

_GROWING = (BinaryOperator.ADD, BinaryOperator.SUB, BinaryOperator.MUL, BinaryOperator.POW)


def integer_steps(recipe: Recipe, integers: Collection[int]) -> dict[int, Entry]:
    """By their places, the entries that follow from the arguments in `integers`; none if they are all constants."""
    steps: dict[int, Entry] = {}
    for place, entry in enumerate(recipe.entries, start=recipe.arity):
        if isinstance(entry.action, Captured):
            known = type(entry.action.value) is int and abs(entry.action.value) < 2**63
        else:
            known = entry.is_python and all(argument in steps or argument in integers for argument in entry.arguments)
            known = known and isinstance(entry.action, Operator) and entry.action.signature([INT64]).result == INT64
        if known:
            steps[place] = entry
    return steps if any(entry.arguments for entry in steps.values()) else {}


@np.errstate(all="ignore")
def check_integer_steps(steps: Mapping[int, Entry], operands: Sequence[Any]) -> None:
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
