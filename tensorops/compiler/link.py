"""The last pass: the launches of a schedule become one executable, with one arena and, on a GPU, one graph a stage."""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import islice

from tensorops.compiler.constants import Constants
from tensorops.compiler.loops import LinkedBody, LinkedLoop, LinkedStage
from tensorops.compiler.memory import Job, fixed_bytes, offsets_of, place_jobs
from tensorops.compiler.schedule import Buffer, Schedule, Storage
from tensorops.engines.chain import Chain, Link, WorkspaceOffset
from tensorops.runtime.device import Device
from tensorops.runtime.executable import Executable

_FEWEST_IN_A_GRAPH = 3


def link(
    schedule: Schedule, jobs: Sequence[Sequence[Job]], device: Device, memory_limit: float, constants: Constants | None
) -> Executable:
    """`jobs` holds the launches of each of the schedule's stages."""
    folding, common, *in_loop, unstaging = jobs
    pointers, loop = {buffer: position for position, buffer in enumerate(schedule.buffers)}, schedule.loop
    arena_limit = memory_limit - fixed_bytes(schedule)

    moving = {buffer for buffer, _, _ in loop.moves} if loop else set()

    def linked(stage: Sequence[Job]) -> LinkedStage:
        # Recording a graph again for each slice's pointers would cost more than launching its parts.
        moves = any(not moving.isdisjoint(job.reads + job.writes) for job in stage)
        as_graph, takes_scalars = not (moves or schedule.inner_loops), any(job.scalars is None for job in stage)
        return LinkedStage(link_stage(stage, pointers, device, arena_limit, as_graph), moves, takes_scalars)

    executable = linked(common).executable
    if loop:
        stages, bodies = iter(in_loop), {}
        for shape, body in loop.bodies.items():
            nest = [(depth, linked(next(stages))) for depth, _ in body.nest(len(loop.slicing.lengths))]
            bodies[shape] = LinkedBody(nest, *(linked(stage) if stage else None for stage in islice(stages, 3)))
        executable = LinkedLoop(schedule, executable, bodies)
    if constants:
        executable = constants.bound_to(executable, schedule, linked(folding).executable)
    return _staged(executable, unstaging, len(schedule.buffers_in(Storage.ARGUMENT))) if unstaging else executable


def _staged(executable: Executable, copies: Sequence[Job], arguments: int) -> Executable:
    """Have the executable write its last arguments in the workspace, and then copy each to its place."""
    *offsets, nbytes = offsets_of(copy.reads[0].nbytes for copy in copies)
    staged, first = list(map(WorkspaceOffset, offsets)), arguments - len(copies)
    links = [Link(copy.executable, (staged[n], first + n)) for n, copy in enumerate(copies)]
    return Chain([Link(executable, (*range(first), *staged), None), *links], nbytes)


def link_stage(
    jobs: Sequence[Job], pointers: Mapping[Buffer, int], device: Device, arena_limit: float, as_graph: bool
) -> Executable:
    """`pointers` gives the position among the executable's pointers of each buffer that is not temporary."""
    if len(jobs) == 1 and jobs[0].scalars is None and jobs[0].reads + jobs[0].writes == tuple(pointers):
        return jobs[0].executable
    as_graph &= device.has_graphs and len(jobs) >= _FEWEST_IN_A_GRAPH
    placed, nbytes = place_jobs(jobs, keep_branches_apart=as_graph)
    if as_graph and nbytes > arena_limit:
        placed, nbytes = place_jobs(jobs)
    links = [
        Link(
            job.executable,
            tuple(
                WorkspaceOffset(placed[one].start) if one in placed else pointers[one] for one in job.reads + job.writes
            ),
            job.scalars,
            WorkspaceOffset(placed[position].start if position in placed else 0),
        )
        for position, job in enumerate(jobs)
    ]
    chain = Chain(links, nbytes)
    return device.replaying(chain, _dependencies(jobs, placed)) if as_graph else chain


def _dependencies(jobs: Sequence[Job], placed: Mapping[Hashable, range]) -> list[set[int]]:
    """For each job, the earlier ones that write what it reads, or use the memory that it overwrites."""
    writer: dict[Hashable, int] = {}
    users = defaultdict[Hashable, set[int]](set)
    owners: list[tuple[range, Hashable]] = []
    dependencies = []
    for position, job in enumerate(jobs):
        earlier = {writer[one] for one in job.reads if one in writer}.union(*(users[one] for one in job.writes))
        for key in filter(placed.__contains__, (*job.writes, position)):
            for owner in _reassign(owners, placed[key], key):
                earlier |= {owner} if isinstance(owner, int) else users[owner]
        for buffer in job.reads + job.writes:
            users[buffer].add(position)
        writer.update(dict.fromkeys(job.writes, position))
        dependencies.append(earlier - {position})
    return dependencies


def _reassign(owners: list[tuple[range, Hashable]], new: range, key: Hashable) -> list[Hashable]:
    """Give the bytes to `key`, and return those that had them last. `owners` stays sorted and disjoint."""
    first = bisect.bisect_right(owners, new.start, key=lambda owner: owner[0].stop)
    stop = bisect.bisect_left(owners, new.stop, key=lambda owner: owner[0].start)
    former = owners[first:stop]
    below = [(range(old.start, new.start), owner) for old, owner in former if old.start < new.start]
    above = [(range(new.stop, old.stop), owner) for old, owner in former if old.stop > new.stop]
    owners[first:stop] = [*below, (new, key), *above]
    return [owner for _, owner in former]
