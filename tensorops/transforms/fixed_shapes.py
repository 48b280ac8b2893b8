"""Running a recipe for code that was compiled for fixed shapes. It repeats its calls, so they are tuned at once."""

import time
from collections.abc import Hashable, Sequence
from itertools import compress
from operator import itemgetter
from typing import Any

import numpy as np

from tensorops.api.flat_program import FlatProgram
from tensorops.base.errors import concerning
from tensorops.base.layout import FULL_ALIGNMENT, HOST
from tensorops.base.options import Autotune
from tensorops.compiler.pipeline import Plan
from tensorops.compiler.programs.scalars import words_of
from tensorops.engines.chain import Chain, Link
from tensorops.plans.cache import CachedPlan
from tensorops.plans.observing import wants_nvtx
from tensorops.runtime.arrays import layout_of
from tensorops.runtime.device import Device, Relaunch
from tensorops.runtime.executable import MANY_LAUNCHES, Executable
from tensorops.transforms.recipes import Recipe
from tensorops.transforms.sources import ArrayType, FunctionSource

_LEAST_TUNED_BYTES, _LEAST_TUNED_FLOPS = 2**22, 1e8
"""Below both, a call on a GPU lasts little longer than its launch, whatever its plan."""
_ALIGNMENTS_KEPT = 16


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


class FixedCall:
    """A recipe's program for arrays of fixed layouts. Once `run` has checked a call, `try_launch` can repeat it."""

    def __init__(self, program: FlatProgram, varying: Sequence[bool]) -> None:
        """`varying` says which of a call's numbers the program takes."""
        self._program, self._varying, spec = program, varying, program._spec
        self.results = [one.layout._replace(device=spec.device) for one in spec.returned]
        order = [*range(count := len(spec.arrays)), *(count + n for n in np.argsort(spec.positions).tolist())]
        self._in_order = tuple if order == sorted(order) else itemgetter(*order)
        self._alignment = 1 if spec.device == HOST else FULL_ALIGNMENT
        self._known: dict[tuple[int, ...], tuple[CachedPlan, Plan, Relaunch]] = {}
        """By the stream and the pointers' alignments."""

    def run(self, arrays: Sequence[Any], numbers: Sequence[Any], outs: Sequence[Any], stream: int | None) -> None:
        program = self._program
        with concerning(program._expression):
            call = program._new_call(arrays, list(compress(numbers, self._varying)), outs)
            program._run(call, stream)
        if program._spec.options.blocking or not (cached := program._plans.shortcuts.get((call.layouts, False))):
            return
        device, plan = program._device, cached.plan
        key = (device.stream_for(call, stream), *[x % self._alignment for x in call.pointers])
        is_known = (known := self._known.get(key)) and known[1] is plan
        if not is_known and (relaunch := device.relaunching(_in_one_launch(plan, device, len(key) - 1), call, stream)):
            if len(self._known) >= _ALIGNMENTS_KEPT:
                self._known.clear()
            self._known[key] = cached, plan, relaunch

    def try_launch(self, pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> bool:
        """Take the addresses of the arrays and then of the results. Return False if the call needs `run`."""
        pointers, alignment = self._in_order(pointers), self._alignment
        known = self._known.get((stream, *[x % alignment for x in pointers]))
        if known is None:
            return False
        cached, plan, relaunch = known
        if cached.plan is not plan or cached.calls_until_tuning < 0:
            return False
        cached.calls_until_tuning -= 1
        types = self._program._types
        return relaunch(pointers, words_of(compress(numbers, self._varying), types) if types else ())


def _in_one_launch(plan: Plan, device: Device, pointer_count: int) -> Executable:
    """Wrap a short plan in one graph without branches, which is the quickest kind to launch.

    Even a single step gains, as it may have several kernels or call a library. NVTX ranges would be lost in a graph.
    """
    is_long = plan.launches >= MANY_LAUNCHES or plan.schedule.loop or plan.schedule.inner_loops
    if is_long or wants_nvtx() or not device.has_graphs:
        return plan.executable
    return device.replaying(Chain([Link(plan.executable, tuple(range(pointer_count)), None)], 0), [set()])


def call_for(recipe: Recipe, signature: Hashable, arrays: Sequence[Any], numbers: Sequence[Any]) -> FixedCall | None:
    """Return None if only `Recipe.run` can run the call.

    The `signature` must tell apart all arrays that differ in their shapes, strides, dtypes or devices.
    """
    source = recipe.source
    key = signature, recipe.key((), numbers), source.defaults
    if (known := source.cache.get(key)) is None:
        with concerning(source.expression):
            program = _program(recipe, arrays, numbers)
        varying = [not is_fixed for is_fixed in source.fixed(numbers)]
        known = source.cache.add(key, (program and FixedCall(program, varying),))
    return known[0]


def serves(recipe: Recipe, types: Sequence[ArrayType], device: str) -> bool:
    """Whether the recipe can run as a `FixedCall`."""
    for transformation in reversed(recipe.transformations):
        types = transformation.inner_types(types)
    return isinstance(recipe.source, FunctionSource) and recipe.source.suits_a_program(len(types), device)


def _program(recipe: Recipe, arrays: Sequence[Any], numbers: Sequence[Any]) -> FlatProgram | None:
    layouts = [layout_of(array, position) for position, array in enumerate(arrays)]
    types, (device, *others) = [ArrayType(one.shape, one.dtype) for one in layouts], {one.device for one in layouts}
    if others or not serves(recipe, types, device):
        return None
    assert isinstance(recipe.source, FunctionSource)
    is_long = device != HOST and (
        recipe.bytes_moved(types, numbers) >= _LEAST_TUNED_BYTES
        or recipe.matrix_flops(types, numbers) >= _LEAST_TUNED_FLOPS
    )
    autotune = Autotune.MEASURE if is_long and _tunings.allows(time.monotonic()) else Autotune.INCREMENTAL
    return recipe.new_program(types, numbers, device, recipe.source.options(autotune))
