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
        self._held = [arithmetic(dtype) for dtype in (*function.parameters, *(step.dtype for step in function.steps))]
        # Dropping each value after its last use keeps the tile's working set in the cache.
        last_use = {place: number for number, step in enumerate(function.steps) for place in step.arguments}
        last_use.pop(function.result, None)
        self._steps = []
        for number, (action, arguments, dtype) in enumerate(function.steps):
            finished = [place for place in dict.fromkeys(arguments) if last_use.get(place) == number and place >= first]
            ufunc = action.numpy if isinstance(action, Operator) and isinstance(action.numpy, np.ufunc) else None
            reusable = [
                place
                for place in finished
                if self._held[place] == arithmetic(dtype) and isinstance(function.steps[place - first].action, Operator)
            ]
            self._steps.append((allocating_form(action, arithmetic(dtype)), ufunc, arguments, finished, reusable))

    def __call__(self, *arrays: np.ndarray) -> None:
        """A ufunc writes over an argument that is finished, and the last one writes to the output itself."""
        (*given, out), result, held = arrays, self._function.result, self._held
        values = {place: array.astype(held[place], copy=False) for place, array in enumerate(given)}
        for place, (call, ufunc, arguments, finished, reusable) in enumerate(self._steps, start=len(given)):
            own = [values[argument] for argument in arguments]
            if ufunc and place == result and out.dtype == held[place]:
                ufunc(*own, out=out)
                return
            full = [values[argument] for argument in reusable if values[argument].shape == out.shape] if ufunc else ()
            values[place] = ufunc(*own, out=full[0]) if ufunc and full else call(*own)
            for argument in finished:
                del values[argument]
        out[...] = values[result]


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
