"""Joining planned steps into one executable, with all their memory in one arena."""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tensorops.compiler.arena import Need, place
from tensorops.compiler.steps import Spot, Step, Temporary
from tensorops.engines.chain import Chain, Link, WorkspaceOffset
from tensorops.runtime.device import Device
from tensorops.runtime.executable import Executable

_FEWEST_REPLAYED = 3
_SMALL_BYTES, _REST = 2**21, 32
"""On a GPU, a small buffer rests for some launches before it is used again, so that branches stay independent."""


class Job(NamedTuple):
    """The executable takes the pointers of `reads` and then those of `writes`."""

    executable: Executable
    reads: tuple[Spot, ...]
    writes: tuple[Spot, ...]
    scaled: bool = False
    scalar_count: int = 1

    @classmethod
    def of(cls, step: Step, executable: Executable) -> "Job":
        reads = tuple(tensor.spot for tensor in step.inputs)
        return cls(executable, reads, (step.output.spot,), step.scaled, step.problem.scalar_count)


def needs_of(uses: Sequence[Sequence[Spot]]) -> dict[Hashable, Need]:
    """For each temporary, the range from its first use to its last."""
    needs: dict[Hashable, Need] = {}
    for time, spots in enumerate(uses):
        for spot in spots:
            if isinstance(spot, Temporary):
                needs[spot] = Need(spot.nbytes, range(needs[spot].life.start if spot in needs else time, time + 1))
    return needs


def arena_bytes(steps: Sequence[Step]) -> int:
    """What the steps need if each runs alone and takes no workspace."""
    return place(needs_of([[tensor.spot for tensor in (*step.inputs, step.output)] for step in steps]))[1]


def assemble(jobs: Sequence[Job], device: Device, limit: float, replayed: bool) -> Executable:
    replayed &= device.has_graphs and len(jobs) >= _FEWEST_REPLAYED
    needs = needs_of([job.reads + job.writes for job in jobs])
    for time, job in enumerate(jobs):
        if job.executable.workspace_bytes:
            needs[time] = Need(job.executable.workspace_bytes, range(time, time + 1), last=True)
    placed, nbytes = place(_rested(needs) if replayed else needs)
    if nbytes > limit:
        placed, nbytes = place(needs)
    links = [
        Link(
            job.executable,
            tuple(WorkspaceOffset(placed[s].start) if isinstance(s, Temporary) else s for s in job.reads + job.writes),
            None if job.scaled else (1,) * job.scalar_count,
            WorkspaceOffset(placed[time].start if time in placed else 0),
        )
        for time, job in enumerate(jobs)
    ]
    chain = Chain(links, nbytes)
    return device.replaying(chain, _dependencies(jobs, placed)) if replayed else chain


def _rested(needs: Mapping[Hashable, Need]) -> dict[Hashable, Need]:
    return {
        key: need._replace(life=range(need.life.start, need.life.stop + _REST * (need.nbytes <= _SMALL_BYTES)))
        for key, need in needs.items()
    }


def _dependencies(jobs: Sequence[Job], placed: Mapping[Hashable, range]) -> list[set[int]]:
    """For each job, the earlier ones that write what it reads, or use what it overwrites."""
    writer: dict[Hashable, int] = {}
    users = defaultdict[Hashable, set[int]](set)
    tenants: list[tuple[range, Hashable]] = []
    dependencies = []
    for time, job in enumerate(jobs):
        earlier = {writer[spot] for spot in job.reads if spot in writer}.union(*(users[spot] for spot in job.writes))
        for key in [spot for spot in job.writes if isinstance(spot, Temporary)] + [time] * (time in placed):
            for tenant in _move_in(tenants, placed[key], key):
                earlier |= {tenant} if isinstance(tenant, int) else users[tenant]
        for spot in job.reads + job.writes:
            users[spot].add(time)
        writer.update(dict.fromkeys(job.writes, time))
        dependencies.append(earlier - {time})
    return dependencies


def _move_in(tenants: list[tuple[range, Hashable]], new: range, key: Hashable) -> list[Hashable]:
    """Give the bytes to `key`, and return those that had them last. `tenants` stays sorted and disjoint."""
    first = bisect.bisect_right(tenants, new.start, key=lambda tenant: tenant[0].stop)
    stop = bisect.bisect_left(tenants, new.stop, key=lambda tenant: tenant[0].start)
    evicted = tenants[first:stop]
    below = [(range(old.start, new.start), tenant) for old, tenant in evicted if old.start < new.start]
    above = [(range(new.stop, old.stop), tenant) for old, tenant in evicted if old.stop > new.stop]
    tenants[first:stop] = [*below, (new, key), *above]
    return [tenant for _, tenant in evicted]
