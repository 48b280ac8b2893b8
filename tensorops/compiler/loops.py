"""Running a schedule that has a loop, slice by slice."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

from tensorops.compiler.memory import reserved_offsets
from tensorops.compiler.schedule import Buffer, Schedule
from tensorops.runtime.executable import Executable, Launch, Scalars

on_slice: ContextVar[Callable[[int, int], None] | None] = ContextVar("tensorops_on_slice", default=None)
"""Called with the number of slices and the stream, after each slice of a call has been launched."""


class LinkedBody(NamedTuple):
    """The stages of a `LoopBody` as executables. An empty stage is None."""

    steps: Executable | None
    start: Executable | None
    add: Executable | None
    finish: Executable | None


class LinkedLoop:
    """Its workspace holds the schedule's reserved buffers and factors, and then the arena of each stage in turn."""

    def __init__(self, schedule: Schedule, common: Executable, bodies: Mapping[tuple[int, ...], LinkedBody]) -> None:
        assert schedule.loop is not None
        self.schedule, self._slicing, self._common, self._bodies = schedule, schedule.loop.slicing, common, bodies
        self._offsets, self._arena = reserved_offsets(schedule)
        stages = [common, *(stage for body in bodies.values() for stage in body if stage)]
        self.workspace_bytes = self._arena + max(stage.workspace_bytes for stage in stages)
        self._positions = {buffer: position for position, buffer in enumerate(schedule.buffers)}
        self._moves = [(self._positions[buffer], mode, stride) for buffer, mode, stride in schedule.loop.moves]

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        return partial(self._run, pointers, scalars, workspace, stream)

    def _run(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> None:
        slicing = self._slicing
        self.run_common(pointers, workspace, stream)
        for first in range(0, slicing.count, slicing.terms):
            self.run_slices(range(first, first + slicing.terms), pointers, scalars, workspace, stream)
            if finish := self._bodies[slicing.shape(first)].finish:
                finish.launcher(self._in_slice(first, pointers, workspace), scalars, workspace + self._arena, stream)()

    def run_common(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        self._common.launcher(self._in_slice(0, pointers, workspace), (), workspace + self._arena, stream)()

    def run_slices(
        self, numbers: range, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int
    ) -> None:
        """Add up slices that belong to one part of the result, after `run_common`."""
        for number in numbers:
            body, moved = self._bodies[self._slicing.shape(number)], self._in_slice(number, pointers, workspace)
            for stage in filter(None, (body.steps, body.start if number == numbers.start else body.add)):
                stage.launcher(moved, scalars, workspace + self._arena, stream)()
            if report := on_slice.get():
                report(self._slicing.count, stream)

    def offset_of(self, buffer: Buffer) -> int:
        """Where a reserved buffer or a factor lies in the workspace."""
        return self._offsets[self._positions[buffer] - len(self._positions)]

    def _in_slice(self, number: int, pointers: Sequence[int], workspace: int) -> list[int]:
        moved, ranges = [*pointers, *(workspace + offset for offset in self._offsets)], self._slicing.ranges(number)
        for position, mode, stride in self._moves:
            moved[position] += ranges[mode].start * stride
        return moved
