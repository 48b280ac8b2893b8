"""Gathering a network's tiny steps into a few launches."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from tensorops.compiler.arena import Need, place
from tensorops.compiler.memory import Job
from tensorops.compiler.schedule import Buffer, Group, Step, Storage, count_reads
from tensorops.engines.decision import Request
from tensorops.engines.kernels.batch import MOST_POINTERS, MOST_TURNS, WORKSPACE, Member, build_batch, turns_of

_FEWEST_STEPS = 3
_WORTH_A_LAUNCH = 4 * MOST_TURNS
"""A branch of the tree with this much work gets its own launch, so that branches can run side by side."""
_TURNS_A_FULL_WAVE = 2 * MOST_TURNS


@dataclass(eq=False)
class _OpenGroup:
    """Steps, by number, that will share a launch."""

    steps: list[int] = field(default_factory=list)
    pointers: set[Buffer] = field(default_factory=set)
    unread: set[Buffer] = field(default_factory=set)
    """The buffers that the group writes and that have readers still to come, or that outlive the stage."""
    turns: int = 0
    early: bool = True
    """Whether the group depends on no other launch."""
    waves: int = 0

    @property
    def is_worth_a_launch(self) -> bool:
        return self.turns >= _WORTH_A_LAUNCH

    @property
    def is_crowded(self) -> bool:
        """Whether further branches are better off in launches of their own."""
        return self.is_worth_a_launch and self.turns > self.waves * _TURNS_A_FULL_WAVE

    def absorb(self, other: "_OpenGroup") -> None:
        self.steps += other.steps
        self.pointers |= other.pointers
        self.unread |= other.unread
        self.turns += other.turns
        self.waves = max(self.waves, other.waves)


def gather(steps: Sequence[Step]) -> Sequence[Step | Group]:
    """Return the launches in a valid order. Each is a single step, or a group of tiny ones."""
    writes = Counter(step.output.buffer for step in steps)
    turns = [
        turns_of(step.problem) if step.is_plain and not step.takes_scalars and writes[step.output.buffer] == 1 else None
        for step in steps
    ]
    if len(steps) - turns.count(None) < _FEWEST_STEPS:
        return steps
    gatherer = _Gatherer(count_reads(steps))
    for number, (step, work) in enumerate(zip(steps, turns, strict=True)):
        gatherer.add(number, step, work)
    return [
        Group(tuple(steps[n] for n in sorted(g.steps))) if g.turns else steps[g.steps[0]] for g in gatherer.finish()
    ]


class _Gatherer:
    """Groups steps as they arrive. A group closes when an outside step reads it, so open groups are independent."""

    def __init__(self, reads: Counter[Buffer]) -> None:
        self._reads_left = reads
        self._launches: list[_OpenGroup] = []
        self._open: dict[Buffer, _OpenGroup] = {}
        self._waves: dict[Buffer, int] = {}
        self._early: _OpenGroup | None = None

    def add(self, number: int, step: Step, work: int | None) -> None:
        buffers, output = [view.buffer for view in step.inputs], step.output.buffer
        self._reads_left.subtract(buffers)
        ended = {buffer for buffer in buffers if not self._reads_left[buffer] and buffer.storage is Storage.TEMPORARY}
        below = [*dict.fromkeys(self._open[buffer] for buffer in buffers if buffer in self._open)]
        below.sort(key=lambda group: -len(group.pointers))
        waits = not all(
            buffer in self._open and self._open[buffer].early for buffer in buffers if buffer in self._waves
        )
        joining = [
            group
            for group in below
            if work is not None and group.early != waits and (group.unread <= ended or not group.is_crowded)
        ]
        if len(joining) > 1 and all(group.is_worth_a_launch for group in joining):
            joining = []
        while sum(len(group.pointers) for group in joining) + len(buffers) + 1 > MOST_POINTERS:
            joining = [group for group in joining[1:] if not group.early]
        self._waves[output] = 1 + max((self._waves[s] for s in buffers if self._open.get(s) in joining), default=0)
        early = not waits and len(joining) == len(below)
        own = _OpenGroup([number], {*buffers, output}, {output}, work or 0, early, self._waves[output])
        for group in below:
            for buffer in group.unread:
                del self._open[buffer]
            if group in joining:
                own.absorb(group)
            else:
                self._close(group)
        own.pointers -= ended & own.unread
        own.unread -= ended
        if work is None:
            self._launches.append(own)
        else:
            self._open |= dict.fromkeys(own.unread, own)

    def finish(self) -> list[_OpenGroup]:
        """Nothing waits for the groups that are still open, so they too may share launches."""
        last = None
        for group in dict.fromkeys(self._open.values()):
            if group.early:
                self._close(group)
            else:
                last = self._launch_with(last, group)
        return self._launches

    def _close(self, group: _OpenGroup) -> None:
        if group.early:
            self._early = self._launch_with(self._early, group)
        else:
            self._launches.append(group)

    def _launch_with(self, shared: _OpenGroup | None, group: _OpenGroup) -> _OpenGroup | None:
        """Add a group to a shared launch or start another. Returns the one to offer to the next group."""
        if group.is_worth_a_launch:
            self._launches.append(group)
            return shared
        if not shared or shared.is_worth_a_launch or len(shared.pointers) + len(group.pointers) > MOST_POINTERS:
            self._launches.append(shared := _OpenGroup())
        shared.absorb(group)
        return shared


def build(group: Group, all_reads: Mapping[Buffer, int], request: Request) -> Job:
    """Build a group's launch. Each step runs in the wave after the last one that writes its inputs.

    Temporary buffers that are read only within the group lie in its workspace.
    """
    steps, waves = group.steps, dict[Buffer, int]()
    inner: dict[Hashable, Need] = {}
    own_reads = count_reads(steps)
    for step in steps:
        own = [view.buffer for view in step.inputs if view.buffer in waves]
        wave = waves[step.output.buffer] = 1 + max(map(waves.__getitem__, own), default=-1)
        for buffer in own:
            if own_reads[buffer] == all_reads[buffer] and buffer.storage is Storage.TEMPORARY:
                end = max(wave + 1, inner[buffer].life.stop if buffer in inner else 0)
                inner[buffer] = Need(buffer.nbytes, range(waves[buffer], end))
    placed, nbytes = place(inner)
    reads = tuple(buffer for buffer in own_reads if buffer not in waves)
    writes = tuple(buffer for buffer in waves if buffer not in inner)
    addresses: dict[Hashable, tuple[int, int]] = {buffer: (slot, 0) for slot, buffer in enumerate(reads + writes)}
    addresses |= {buffer: (WORKSPACE, taken.start) for buffer, taken in placed.items()}
    members = [
        Member(
            step.problem, [addresses[view.buffer] for view in (*step.inputs, step.output)], waves[step.output.buffer]
        )
        for step in steps
    ]
    return Job(build_batch(members, nbytes, request), reads, writes)
