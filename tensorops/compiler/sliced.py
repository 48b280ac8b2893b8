"""Running a network slice by slice."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import round_up
from tensorops.compiler.schedule import Schedule
from tensorops.runtime.executable import Executable, Launch, Scalars

on_slice: ContextVar[Callable[[int, int], None] | None] = ContextVar("tensorops_on_slice", default=None)
"""Called with the number of slices and the stream, after each slice of a call has been launched."""


class Stages(NamedTuple):
    """A schedule's `Body`, planned."""

    steps: Executable
    start: Executable | None = None
    add: Executable | None = None
    finish: Executable | None = None


def offsets_of(sizes: Sequence[int]) -> list[int]:
    """Where buffers start if they lie one after another, and then where the last ends."""
    return [0, *itertools.accumulate(round_up(nbytes, FULL_ALIGNMENT) for nbytes in sizes)]


def reserved_bytes(schedule: Schedule) -> int:
    return offsets_of([*schedule.reserved, sum(schedule.factors)])[-1]


class Sliced:
    """The workspace holds the schedule's reserved buffers and factors, and then the arena of each stage in turn."""

    def __init__(self, schedule: Schedule, common: Executable, bodies: Mapping[tuple[int, ...], Stages]) -> None:
        self.schedule, self._common, self._bodies = schedule, common, bodies
        *self._offsets, self.factors_offset = offsets_of(schedule.reserved)
        self._offsets += [self.factors_offset + n * nbytes for n, nbytes in enumerate(schedule.factors)]
        self._arena = reserved_bytes(schedule)
        stages = [common, *(stage for body in bodies.values() for stage in body if stage)]
        self.workspace_bytes = self._arena + max(stage.workspace_bytes for stage in stages)
        self._moves = [(tensor.spot, *move) for tensor in schedule.call_tensors for move in schedule.moves(tensor)]

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        return partial(self._run, pointers, scalars, workspace, stream)

    def _run(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> None:
        slicing = self.schedule.slicing
        self.run_common(pointers, workspace, stream)
        for first in range(0, slicing.count, slicing.terms):
            self._run_slices(range(first, first + slicing.terms), pointers, scalars, workspace, stream)
            if finish := self._bodies[slicing.shape(first)].finish:
                finish.launcher(self._in_slice(first, pointers, workspace), scalars, workspace + self._arena, stream)()

    def run_common(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        self._common.launcher(self._in_slice(0, pointers, workspace), (), workspace + self._arena, stream)()

    def run_sum(self, numbers: range, pointers: Sequence[int], workspace: int, stream: int) -> int:
        """Add up slices of one part of the result, after `run_common`. Returns the address of the sum."""
        self._run_slices(numbers, pointers, (), workspace, stream)
        return workspace + self._offsets[self.schedule.part_pointer - len(pointers)]

    def _run_slices(
        self, numbers: range, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int
    ) -> None:
        for number in numbers:
            body, moved = self._bodies[self.schedule.slicing.shape(number)], self._in_slice(number, pointers, workspace)
            for stage in filter(None, (body.steps, body.start if number == numbers.start else body.add)):
                stage.launcher(moved, scalars, workspace + self._arena, stream)()
            if report := on_slice.get():
                report(self.schedule.slicing.count, stream)

    def _in_slice(self, number: int, pointers: Sequence[int], workspace: int) -> list[int]:
        moved, ranges = [*pointers, *(workspace + n for n in self._offsets)], self.schedule.slicing.ranges(number)
        for spot, mode, stride in self._moves:
            moved[spot] += ranges[mode].start * stride  # type: ignore[index]
        return moved
