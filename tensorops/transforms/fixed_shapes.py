"""Running a recipe for code that was compiled for fixed shapes. It repeats its calls, so they are tuned at once."""

import time
from collections.abc import Hashable, Sequence
from typing import Any

from tensorops.api.flat_program import FlatProgram
from tensorops.base.errors import concerning
from tensorops.base.layout import HOST
from tensorops.base.options import Autotune
from tensorops.runtime.arrays import layout_of
from tensorops.transforms.recipes import Recipe
from tensorops.transforms.sources import ArrayType, FunctionSource

_LEAST_TUNED_BYTES, _LEAST_TUNED_FLOPS = 2**22, 1e8
"""Below both, a call on a GPU lasts little longer than its launch, whatever its plan."""


class RateLimit:
    """Allows a burst of events, and after that one in each interval."""

    def __init__(self, burst: int, seconds: float) -> None:
        self._burst, self._seconds, self._idle_from = burst, seconds, 0.0

    def allows(self, now: float) -> bool:
        end = max(self._idle_from, now) + self._seconds
        if end - now > self._burst * self._seconds:
            return False
        self._idle_from = end
        return True


_tunings = RateLimit(burst=32, seconds=2.0)
"""Code with hundreds of shapes must not wait for them all. The others are tuned in the background once they are hot."""


def run(
    recipe: Recipe,
    signature: Hashable,
    arrays: Sequence[Any],
    numbers: Sequence[Any],
    outs: Sequence[Any] | None = None,
    stream: Any = None,
) -> Sequence[Any] | None:
    """Do what `Recipe.run` does after one look-up, or return None if only that can run the call.

    The `signature` must tell apart all arrays that differ in their shapes, strides, dtypes or devices.
    """
    source = recipe.source
    key = signature, recipe.key((), numbers), source.defaults
    with concerning(source.expression):
        (program,) = source.cache.get(key) or source.cache.add(key, (_program(recipe, arrays, numbers),))
        return program and program._execute_directly((arrays, recipe.varying(numbers)), outs, stream)


def _program(recipe: Recipe, arrays: Sequence[Any], numbers: Sequence[Any]) -> FlatProgram | None:
    layouts = [layout_of(array, position) for position, array in enumerate(arrays)]
    types = inputs = [ArrayType(one.shape, one.dtype) for one in layouts]
    for transformation in reversed(recipe.transformations):
        inputs = transformation.inner_types(inputs)
    source, (device, *others) = recipe.source, {one.device for one in layouts}
    if others or not (isinstance(source, FunctionSource) and source.suits_a_program(len(inputs), device)):
        return None
    is_long = device != HOST and (
        recipe.bytes_moved(types, numbers) >= _LEAST_TUNED_BYTES
        or recipe.matrix_flops(types, numbers) >= _LEAST_TUNED_FLOPS
    )
    autotune = Autotune.MEASURE if is_long and _tunings.allows(time.monotonic()) else Autotune.INCREMENTAL
    return recipe.new_program(types, numbers, device, source.options(autotune))
