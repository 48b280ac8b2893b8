"""A network's result in parts that pass through the host: for executors and for scaled results."""

import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorops.base import dtypes
from tensorops.compiler import scaling
from tensorops.compiler.loops import LinkedLoop, LoopRun
from tensorops.compiler.schedule import Storage
from tensorops.ir.computation import Einsum
from tensorops.ir.interpreter import evaluate
from tensorops.paths.slicing import Slicing
from tensorops.problem import partial_sums
from tensorops.runtime.device import Device
from tensorops.runtime.executable import Executable
from tensorops.scalar.formula import Load, Reduce, with_epilogue
from tensorops.scalar.numpy_forms import Array

_RANGES = 256


class Part(NamedTuple):
    """The sum of some slices, stored as `values` * 2**`exponent`."""

    values: Array
    exponent: float = 0

    def plus(self, other: "Part", contraction: Einsum) -> "Part":
        """Add two parts as the slice loop on a device would, in a dtype that suits any number of terms."""
        reduce, exponent = contraction.body, max(self.exponent, other.exponent)
        assert isinstance(reduce, Reduce)
        formula = with_epilogue(Load(0), partial_sums.accumulating(reduce, 1))
        dtype = partial_sums.total_dtype(reduce, self.values.dtype, math.inf)
        return Part(evaluate(formula, [other.at(exponent), self.at(exponent)], dtype, (1, 1)), exponent)

    def at(self, exponent: float) -> Array:
        """The values, rescaled to an `exponent` that is at least this part's own."""
        same = exponent == self.exponent
        return self.values if same else np.asarray(scaling.times_power_of_two(self.values, self.exponent - exponent))


Parts = Generator[tuple[range, Part], None, None]
"""Ranges of slices, each with its sum."""


def ranges_of(slicing: Slicing) -> Iterator[range]:
    """Split the slices into a few hundred ranges, each within one part of the result."""
    length = max(1, slicing.count // _RANGES)
    for first in range(0, slicing.count, slicing.terms):
        terms = range(first, first + slicing.terms)
        yield from (terms[start : start + length] for start in range(0, len(terms), length))


def _window(contraction: Einsum, slicing: Slicing, number: int) -> tuple[range, ...]:
    """The part of the result to which a slice belongs."""
    ranges = slicing.ranges(number)
    return tuple(ranges.get(mode, range(slicing.network.extents[mode])) for mode in contraction.result.dimensions)


class PartRunner:
    """Runs ranges of slices for one thread. The steps that all slices share run once, when it is created."""

    def __init__(self, contraction: Einsum, loop: Executable, device: Device, operands: Sequence[int]) -> None:
        assert isinstance(loop, LinkedLoop)
        self._contraction, self._loop, self._device = contraction, loop, device
        self._factors = loop.schedule.buffers_in(Storage.FACTOR)
        self._workspace = device.hold(loop.workspace_bytes, "workspace")
        with device.own_stream() as stream:
            self._slices = LoopRun(loop, [*operands, 0], (), self._workspace.pointer, stream)

    def sum(self, numbers: range) -> Part:
        if not self._factors:
            return self._run(numbers)
        total = self._run(numbers[:1])  # Each scaled slice has an exponent of its own, so they are added here.
        for number in numbers[1:]:
            total = total.plus(self._run(range(number, number + 1)), self._contraction)
        return total

    def _run(self, numbers: range) -> Part:
        loop, workspace = self._loop.schedule.loop, self._workspace.pointer
        assert loop is not None
        assert loop.total is not None
        values = np.empty([*map(len, _window(self._contraction, loop.slicing, numbers.start))], loop.total.layout.dtype)
        with self._device.own_stream() as stream:
            self._slices.add_up(numbers, stream)
            self._device.read(workspace + self._loop.offset_of(loop.total.buffer), values)
        if not self._factors:
            return Part(values)
        factors = np.empty(len(self._factors), values.real.dtype)
        self._device.read(workspace + self._loop.offset_of(self._factors[0]), factors)
        return Part(values, scaling.exponent_of(factors))


class Collector:
    """Takes parts in any order, and adds them in the order of their slices, so that the sum is reproducible."""

    def __init__(self, contraction: Einsum, slicing: Slicing) -> None:
        self._contraction, self._slicing, self._next = contraction, slicing, 0
        self._early: dict[int, tuple[range, Part]] = {}
        self._exponents: list[float] = []
        shape = [slicing.network.extents[mode] for mode in contraction.result.dimensions]
        self._values = np.empty(shape, dtypes.arithmetic(contraction.dtype))

    def add(self, numbers: range, part: Part) -> None:
        self._early[numbers.start] = (numbers, part)
        while self._next in self._early:
            numbers, part = self._early.pop(self._next)
            self._sum: Part = self._sum.plus(part, self._contraction) if numbers.start % self._slicing.terms else part
            self._next = numbers.stop
            if numbers.stop % self._slicing.terms == 0:
                self._view(numbers.start)[...] = self._sum.values
                self._exponents.append(self._sum.exponent)

    def _view(self, number: int) -> Array:
        window: list[Any] = [
            slice(along.start, along.stop) for along in _window(self._contraction, self._slicing, number)
        ]
        return self._values[(*window, ...)]

    def whole(self) -> Part:
        common = max(self._exponents)
        for place, exponent in enumerate(self._exponents):
            if exponent != common:
                view = self._view(place * self._slicing.terms)
                view[...] = Part(view, exponent).at(common)
        return Part(self._values, common)
