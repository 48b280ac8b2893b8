"""Evaluating a traced function on the arrays of one tile, step by step."""

from collections.abc import Callable

import numpy as np

from tensorops.base.dtypes import DType, arithmetic
from tensorops.scalar.function import Action, Conversion, Function, Literal
from tensorops.scalar.operators import Operator


def numpy_form(action: Action) -> Callable[..., object]:
    """Return a function that applies the action. It takes the arguments, and then the array to write."""
    return _Interpreter(action) if isinstance(action, Function) else action.numpy


class _Interpreter:
    def __init__(self, function: Function) -> None:
        self._function, first = function, len(function.parameters)
        self._calls = [allocating_form(step.action, arithmetic(step.dtype)) for step in function.steps]
        # Dropping each value after its last use keeps the tile's working set in the cache.
        last_use = {place: number for number, step in enumerate(function.steps) for place in step.arguments}
        last_use.pop(function.result, None)
        self._last_used_by = [
            [place for place in step.arguments if last_use.get(place) == number and place >= first]
            for number, step in enumerate(function.steps)
        ]

    def __call__(self, *arrays: np.ndarray) -> None:
        function, (*arguments, out) = self._function, arrays
        held = map(arithmetic, function.parameters)
        values = dict(enumerate(array.astype(dtype, copy=False) for array, dtype in zip(arguments, held, strict=True)))
        for place, (step, call, finished) in enumerate(
            zip(function.steps, self._calls, self._last_used_by, strict=True), start=len(arguments)
        ):
            values[place] = call(*(values[argument] for argument in step.arguments))
            for argument in finished:
                values.pop(argument, None)
        out[...] = values[function.result]


def allocating_form(action: Action | Conversion | Literal, dtype: DType) -> Callable[..., np.ndarray]:
    """A callable that takes the arguments and returns a new array of `dtype`."""
    if isinstance(action, Literal):
        constant = action.array
        return lambda: constant
    if isinstance(action, Conversion):
        keeps_both_parts = action.dtype.kind in "cb"
        return lambda x: (x if keeps_both_parts else x.real).astype(action.dtype).astype(dtype, copy=False)
    form = numpy_form(action)

    def call(*arguments: np.ndarray) -> np.ndarray:
        out = np.empty(np.broadcast(*arguments).shape, dtype)
        form(*arguments, out=out) if isinstance(action, Operator) else form(*arguments, out)
        return out

    return call
