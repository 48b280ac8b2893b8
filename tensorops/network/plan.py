"""A schedule with a choice for each of its steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorops.engines.candidate import Request
from tensorops.engines.chain import Chain, Link
from tensorops.network.schedule import Schedule
from tensorops.planning.planner import Choice, choose
from tensorops.planning.store import Decision
from tensorops.problem.errors import OutOfMemoryError
from tensorops.problem.problem import Problem
from tensorops.problem.sizes import format_size
from tensorops.runtime.executable import Executable


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    choices: tuple[Choice, ...]
    executable: Executable

    @property
    def decisions(self) -> list[Decision]:
        return [choice.decision for choice in self.choices]


def make_plan(schedule: Schedule, request: Request, timed: bool, given: Sequence[Decision] = ()) -> Plan:
    """Choose for each distinct problem once, following the `given` decisions where they apply."""
    if schedule.overlap_bytes > request.workspace_limit:
        raise OutOfMemoryError(
            f"out overlaps an input, which takes {format_size(schedule.overlap_bytes)} of workspace, "
            f"over the limit of {format_size(request.workspace_limit)}"
        )
    request = replace(request, workspace_limit=request.workspace_limit - schedule.overlap_bytes)
    rates = request.device.rates
    weights = {
        s.problem: s.problem.traffic / rates.bytes_per_second + s.problem.flops / rates.plain_flops
        for s in schedule.steps
    }
    total = sum(weights.values())
    chosen: dict[Problem, Choice] = {}
    for number, step in enumerate(schedule.steps):
        if step.problem not in chosen:
            seconds = request.options.tune_seconds * weights[step.problem] / total if timed else None
            chosen[step.problem] = choose(
                step.problem, request, seconds, given[number] if number < len(given) else None
            )
    choices = tuple(chosen[step.problem] for step in schedule.steps)
    if len(choices) == 1 and not schedule.buffer_bytes:
        return Plan(schedule, choices, choices[0].executable)
    links = [
        Link(c.executable, step.places, None if step.scaled else (1,))
        for step, c in zip(schedule.steps, choices, strict=True)
    ]
    return Plan(schedule, choices, Chain(links, schedule.buffer_bytes))
