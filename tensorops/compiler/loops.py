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


class LinkedStage(NamedTuple):
    executable: Executable
    moves: bool
    """Whether its pointers differ from slice to slice."""
    takes_scalars: bool
    """If not, it is given none, so that other scalars do not make it record its graph again."""


class LinkedBody(NamedTuple):
    """The stages of a `LoopBody` as executables. An empty stage is None."""

    nest: Sequence[tuple[int, LinkedStage]]
    start: LinkedStage | None
    add: LinkedStage | None
    finish: LinkedStage | None


class LinkedLoop:
    """Its workspace holds the schedule's reserved buffers and factors, and then the arena of each stage in turn."""

    def __init__(self, schedule: Schedule, common: Executable, bodies: Mapping[tuple[int, ...], LinkedBody]) -> None:
        assert schedule.loop is not None
        self.schedule, self.slicing, self.common, self.bodies = schedule, schedule.loop.slicing, common, bodies
        self.offsets, self.arena = reserved_offsets(schedule)
        stages = [stage for body in bodies.values() for stage in (*(one for _, one in body.nest), *body[1:]) if stage]
        self.workspace_bytes = self.arena + max(
            one.workspace_bytes for one in (common, *(x.executable for x in stages))
        )
        self._positions = {buffer: position for position, buffer in enumerate(schedule.buffers)}
        self.moves = [(self._positions[buffer], mode, stride) for buffer, mode, stride in schedule.loop.moves]

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        return partial(self._run, pointers, scalars, workspace, stream)

    def _run(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> None:
        run, terms = LoopRun(self, pointers, scalars, workspace, stream), self.slicing.terms
        for first in range(0, self.slicing.count, terms):
            run.add_up(range(first, first + terms), stream)
            run.finish(stream)

    def offset_of(self, buffer: Buffer) -> int:
        """Where a reserved buffer or a factor lies in the workspace."""
        return self.offsets[self._positions[buffer] - len(self._positions)]


class LoopRun:
    """One call of a loop. It knows which slice the workspace holds, and so which steps the next one can leave out."""

    def __init__(
        self, loop: LinkedLoop, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int
    ) -> None:
        """Launch the steps that all slices share."""
        self._loop, self._scalars, self._arena = loop, scalars, workspace + loop.arena
        self._pointers = self._moved = [*pointers, *(workspace + offset for offset in loop.offsets)]
        self._launches: dict[tuple[int, int], Launch] = {}
        self._held: int | None = None
        loop.common.launcher(self._pointers, (), self._arena, stream)()

    def add_up(self, numbers: range, stream: int) -> None:
        """Start a new total with slices that belong to one part of the result."""
        loop, slicing = self._loop, self._loop.slicing
        for number in numbers:
            ranges, self._moved = slicing.ranges(number), self._pointers.copy()
            for position, mode, stride in loop.moves:
                self._moved[position] += ranges[mode].start * stride
            self._body = body = loop.bodies[tuple(len(ranges[mode]) for mode in slicing.lengths)]
            held, self._held = self._held, None  # A launch that fails leaves parts of two slices.
            unmoved = -1 if held is None or held == number else slicing.same_loops(number, held)
            for depth, stage in body.nest:
                if depth > unmoved:
                    self._launch(stage, stream)
            self._launch(body.start if number == numbers.start else body.add, stream)
            self._held = number
            if report := on_slice.get():
                report(slicing.count, stream)

    def finish(self, stream: int) -> None:
        self._launch(self._body.finish, stream)

    def _launch(self, stage: LinkedStage | None, stream: int) -> None:
        scalars = self._scalars if stage and stage.takes_scalars else ()
        if stage and stage.moves:
            stage.executable.launcher(self._moved, scalars, self._arena, stream)()
        elif stage:
            if (key := (id(stage), stream)) not in self._launches:
                self._launches[key] = stage.executable.launcher(self._pointers, scalars, self._arena, stream)
            self._launches[key]()
