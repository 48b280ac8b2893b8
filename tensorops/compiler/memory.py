"""How much memory a schedule takes, and where each buffer of a stage lies in the arena."""

import itertools
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import round_up
from tensorops.compiler.arena import Need, place
from tensorops.compiler.schedule import Buffer, LoopStep, Schedule, Step, Storage
from tensorops.runtime.executable import Executable, Launch, Scalars

_SMALL_BYTES, _IDLE_LAUNCHES = 2**22, 32
"""In a graph, a small buffer stays unused for some launches after its last read, so that branches stay independent."""


class Job(NamedTuple):
    """One launch of a stage. Its executable takes the pointers of `reads` and then those of `writes`."""

    executable: Executable
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    scalars: Scalars | None = (1,)
    """None if it takes the call's scalars."""

    @classmethod
    def of(cls, step: Step, executable: Executable) -> "Job":
        scalars = None if step.takes_scalars else step.scalars or (1,) * step.problem.scalar_count
        if any(offsets := [view.offset for view in (*step.inputs, step.output)]):
            executable = _WithOffsets(executable, offsets, executable.workspace_bytes)
        return cls(executable, tuple(view.buffer for view in step.inputs), (step.output.buffer,), scalars)


class _WithOffsets(NamedTuple):
    """An executable whose tensors start some way into their buffers."""

    inner: Executable
    offsets: Sequence[int]
    workspace_bytes: int

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        return self.inner.launcher(list(map(operator.add, pointers, self.offsets)), scalars, workspace, stream)


def offsets_of(sizes: Iterable[int]) -> list[int]:
    """Where buffers start if they lie one after another, and then where the last ends."""
    return [0, *itertools.accumulate(round_up(nbytes, FULL_ALIGNMENT) for nbytes in sizes)]


def reserved_offsets(schedule: Schedule) -> tuple[list[int], int]:
    """Where the reserved buffers and then the factors start in the workspace, and where the arena starts."""
    factors = [buffer.nbytes for buffer in schedule.buffers_in(Storage.FACTOR)]
    *offsets, first_factor, end = offsets_of(
        [*(one.nbytes for one in schedule.buffers_in(Storage.RESERVED)), sum(factors)]
    )
    return offsets + list(itertools.accumulate(factors, initial=first_factor))[:-1], end


def fixed_bytes(schedule: Schedule) -> int:
    """The memory that outlives a stage."""
    return offsets_of(one.nbytes for one in schedule.buffers_in(Storage.FOLDED))[-1] + reserved_offsets(schedule)[1]


def arena_bytes(schedule: Schedule) -> int:
    """What the largest stage needs if each step is launched alone and takes no workspace."""
    uses = (list(map(_buffers_of, stage)) for stage in schedule.stages if len(stage) > 1 or schedule.inner_loops)
    return max((place(_needs(buffers))[1] for buffers in uses), default=0)


def _buffers_of(step: Step) -> list[Buffer]:
    buffers = [view.buffer for view in (*step.inputs, step.output)]
    if isinstance(step, LoopStep):
        nbytes = fixed_bytes(step.schedule) + arena_bytes(step.schedule)
        buffers.append(Buffer(Storage.TEMPORARY, -1 - step.output.buffer.number, nbytes))
    return buffers


def place_jobs(jobs: Sequence[Job], keep_branches_apart: bool = False) -> tuple[dict[Hashable, range], int]:
    """The bytes of each temporary buffer, and of each job's own workspace under its position; and the arena's size."""
    needs = _needs([job.reads + job.writes for job in jobs])
    for position, job in enumerate(jobs):
        if job.executable.workspace_bytes:
            needs[position] = Need(job.executable.workspace_bytes, range(position, position + 1), last=True)
    for key, need in needs.items() if keep_branches_apart else ():
        if need.nbytes < _SMALL_BYTES:
            needs[key] = need._replace(life=range(need.life.start, need.life.stop + _IDLE_LAUNCHES))
    return place(needs)


def _needs(uses: Sequence[Sequence[Buffer]]) -> dict[Hashable, Need]:
    """Each temporary buffer lives from its first use to its last."""
    needs: dict[Hashable, Need] = {}
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer.storage is Storage.TEMPORARY:
                needs[buffer] = Need(
                    buffer.nbytes, range(needs[buffer].life.start if buffer in needs else time, time + 1)
                )
    return needs
