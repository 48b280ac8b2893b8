"""Gathering a network's tiny steps into a few launches."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tensorops.engines.candidate import Request
from tensorops.engines.kernels.batch import MOST_POINTERS, MOST_TURNS, WORKSPACE, Member, build_batch, turns_of
from tensorops.network.arena import Need, place
from tensorops.network.assembly import Job
from tensorops.network.steps import Spot, Step

_FEWEST_STEPS = 3
_WORTH_A_LAUNCH = 4 * MOST_TURNS
"""Branches with this much work each run side by side."""


@dataclass(eq=False)
class _Group:
    """Steps, by number, that will share a launch."""

    steps: list[int] = field(default_factory=list)
    pointers: int = 0
    turns: int = 0
    early: bool = True
    """Whether it waits for no other launch."""

    def absorb(self, other: "_Group") -> None:
        self.steps += other.steps
        self.pointers += other.pointers
        self.turns += other.turns


def gather(steps: Sequence[Step]) -> Sequence[Step | list[Step]]:
    """The launches in an order that works: each is a step on its own, or a list of tiny ones."""
    turns = [None if step.scaled else turns_of(step.problem) for step in steps]
    if len(steps) - turns.count(None) < _FEWEST_STEPS:
        return steps
    launches: list[_Group] = []
    open_groups: dict[Spot, _Group] = {}
    written: set[Spot] = set()
    early = _Group(pointers=MOST_POINTERS)

    def close(group: _Group) -> None:
        nonlocal early
        if not group.early or group.turns >= _WORTH_A_LAUNCH:
            launches.append(group)
            return
        if early.pointers + group.pointers > MOST_POINTERS or early.turns >= _WORTH_A_LAUNCH:
            launches.append(early := _Group())
        early.absorb(group)

    for number, (step, work) in enumerate(zip(steps, turns, strict=True)):
        spots = [tensor.spot for tensor in step.inputs]
        below = sorted((open_groups.pop(spot) for spot in spots if spot in open_groups), key=lambda g: -g.pointers)
        waits = len(below) < len(written.intersection(spots)) or not all(group.early for group in below)
        joining = [group for group in below if work is not None and group.early != waits]
        if len(joining) > 1 and min(group.turns for group in joining) >= _WORTH_A_LAUNCH:
            joining = []
        while sum(group.pointers for group in joining) + len(spots) + 1 > MOST_POINTERS:
            joining = [group for group in joining[1:] if not group.early]
        for group in below:
            if group not in joining:
                close(group)
        own = _Group([number], len(spots) + 1 - 2 * len(joining), work or 0, not waits and len(joining) == len(below))
        for group in joining:
            own.absorb(group)
        written.add(step.output.spot)
        if work is None:
            launches.append(own)
        else:
            open_groups[step.output.spot] = own
    for group in open_groups.values():
        close(group)
    return [[steps[n] for n in sorted(group.steps)] if group.turns else steps[group.steps[0]] for group in launches]


def build(steps: Sequence[Step], request: Request) -> Job:
    """Each step runs in the wave after its last input's. What passes between them lies in the batch's workspace."""
    waves: dict[Spot, int] = {}
    inner: dict[Hashable, Need] = {}
    for step in steps:
        own = [tensor for tensor in step.inputs if tensor.spot in waves]
        wave = waves[step.output.spot] = 1 + max((waves[tensor.spot] for tensor in own), default=-1)
        inner |= {tensor.spot: Need(tensor.layout.nbytes, range(waves[tensor.spot], wave + 1)) for tensor in own}
    placed, nbytes = place(inner)
    reads = tuple(tensor.spot for step in steps for tensor in step.inputs if tensor.spot not in inner)
    writes = tuple(spot for spot in waves if spot not in inner)
    addresses: dict[Hashable, tuple[int, int]] = {spot: (slot, 0) for slot, spot in enumerate(reads + writes)}
    addresses |= {spot: (WORKSPACE, taken.start) for spot, taken in placed.items()}
    members = [
        Member(
            step.problem, [addresses[tensor.spot] for tensor in (*step.inputs, step.output)], waves[step.output.spot]
        )
        for step in steps
    ]
    return Job(build_batch(members, nbytes, request), reads, writes)
