"""A network's result in parts that pass through the host: for executors and for scaled results."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorops.base import dtypes
from tensorops.compiler import scaling
from tensorops.compiler.schedule import Form
from tensorops.compiler.sliced import Sliced
from tensorops.engines.cpu.functions import numpy_form
from tensorops.ir.task import Task
from tensorops.paths.slicing import Slicing
from tensorops.runtime.device import Device
from tensorops.scalar.formula import as_product
from tensorops.scalar.numpy_forms import Array

_RANGES = 256


class Part(NamedTuple):
    """The sum of some slices is `values` times two to the `exponent`."""

    values: Array
    exponent: float = 0

    def plus(self, other: "Part", task: Task) -> "Part":
        product, exponent = as_product(task.formula), max(self.exponent, other.exponent)
        assert product is not None
        total = self.at(exponent).astype(self.values.dtype if product.multiply else _wide(self.values.dtype))
        with np.errstate(all="ignore"):
            numpy_form(product.reduction)(total, other.at(exponent), total)
        return Part(total, exponent)

    def at(self, exponent: float) -> Array:
        """The values for an exponent that is no smaller."""
        same = exponent == self.exponent
        return self.values if same else np.asarray(scaling.times_power_of_two(self.values, self.exponent - exponent))


Parts = Generator[tuple[range, Part], None, None]
"""Ranges of slices, each with its sum."""


def _wide(dtype: dtypes.DType) -> dtypes.DType:
    return dtypes.promote([dtype, dtypes.FLOAT64]) if dtypes.is_inexact(dtype) else dtype


def ranges_of(slicing: Slicing) -> Iterator[range]:
    """The slices in a few hundred ranges, each within one part of the result."""
    length = max(1, slicing.count // _RANGES)
    for first in range(0, slicing.count, slicing.terms):
        terms = range(first, first + slicing.terms)
        yield from (terms[start : start + length] for start in range(0, len(terms), length))


def _window(task: Task, slicing: Slicing, number: int) -> tuple[range, ...]:
    ranges = slicing.ranges(number)
    return tuple(ranges.get(mode, range(task.equation.extents[mode])) for mode in task.equation.output)


class PartRunner:
    """Does the work common to all slices at once, and holds it in its own workspace. For one thread at a time."""

    def __init__(self, task: Task, sliced: Sliced, device: Device, operands: Sequence[int]) -> None:
        self._task, self._sliced, self._device, self._pointers = task, sliced, device, [*operands, 0]
        self._workspace = device.hold(sliced.workspace_bytes, "workspace")
        with device.own_stream() as stream:
            sliced.run_common(self._pointers, self._workspace.pointer, stream)

    def sum(self, numbers: range) -> Part:
        if self._sliced.schedule.form is Form.PARTS:
            return self._run(numbers)
        total = self._run(numbers[:1])
        for number in numbers[1:]:
            total = total.plus(self._run(range(number, number + 1)), self._task)
        return total

    def _run(self, numbers: range) -> Part:
        schedule, workspace = self._sliced.schedule, self._workspace.pointer
        values = np.empty([*map(len, _window(self._task, schedule.slicing, numbers.start))], schedule.part_dtype)
        factors = np.empty(len(schedule.factors), values.real.dtype)
        with self._device.own_stream() as stream:
            self._device.read(self._sliced.run_sum(numbers, self._pointers, workspace, stream), values)
        if not schedule.factors:
            return Part(values)
        self._device.read(workspace + self._sliced.factors_offset, factors)
        return Part(values, scaling.exponent_of(factors))


class Collector:
    """Takes parts in any order, and adds them in the order of their slices, so that the sum can be repeated."""

    def __init__(self, task: Task, slicing: Slicing) -> None:
        self._task, self._slicing, self._next = task, slicing, 0
        self._early: dict[int, tuple[range, Part]] = {}
        self._exponents: list[float] = []
        self._values = np.empty(task.result_shape, dtypes.arithmetic(task.dtype))

    def add(self, numbers: range, part: Part) -> None:
        self._early[numbers.start] = (numbers, part)
        while self._next in self._early:
            numbers, part = self._early.pop(self._next)
            self._sum: Part = self._sum.plus(part, self._task) if numbers.start % self._slicing.terms else part
            self._next = numbers.stop
            if numbers.stop % self._slicing.terms == 0:
                self._view(numbers.start)[...] = self._sum.values
                self._exponents.append(self._sum.exponent)

    def _view(self, number: int) -> Array:
        window: list[Any] = [slice(along.start, along.stop) for along in _window(self._task, self._slicing, number)]
        return self._values[(*window, ...)]

    def whole(self) -> Part:
        common = max(self._exponents)
        for place, exponent in enumerate(self._exponents):
            if exponent != common:
                view = self._view(place * self._slicing.terms)
                view[...] = Part(view, exponent).at(common)
        return Part(self._values, common)
