"""What was planned, and why."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorops.network.paths import Path
from tensorops.network.plan import Plan
from tensorops.network.schedule import Step
from tensorops.planning.planner import Choice
from tensorops.problem.notation import Equation
from tensorops.problem.sizes import format_size

_STEPS_SHOWN = 40
_TIMINGS_SHOWN = 5


@dataclass(frozen=True, repr=False)
class Explanation:
    """The plan that an operation used last. Print it for the reasons."""

    engine: str
    """The engine's name; several joined by "+" if the steps differ, "none" if the result is empty."""
    flops: int
    workspace_bytes: int
    """All the memory that a call takes beyond its result, intermediates and copies included."""
    largest_intermediate: int
    """In elements. As in opt_einsum, the result counts too."""
    path: list[tuple[int, ...]]
    slices: int
    declined: Mapping[str, str]
    """For each engine that declined, its reason."""
    _text: str = field(compare=False)

    def __repr__(self) -> str:
        return self._text


def explain(title: str, equation: Equation, path: Path, plan: Plan, notes: Sequence[str]) -> Explanation:
    problems = [choice.problem for choice in plan.choices]
    engine = "+".join(dict.fromkeys(choice.decision.engine for choice in plan.choices)) or "none"
    flops, workspace = sum(problem.flops for problem in problems), plan.executable.workspace_bytes
    largest = max((math.prod(problem.extents[: problem.kept]) for problem in problems), default=0)
    declined = {name: reason for choice in plan.choices for name, reason in choice.declined.items()}
    lines = [
        title,
        f"  {flops:,} flops, {format_size(workspace)} of workspace, largest intermediate {largest:,} elements",
    ]
    for step, choice in zip(plan.schedule.steps[:_STEPS_SHOWN], plan.choices, strict=False):
        lines += _describe_step(equation, step, choice)
    if len(problems) > _STEPS_SHOWN:
        lines.append(f"  and {len(problems) - _STEPS_SHOWN:,} more steps")
    lines += [f"  note: {note}" for note in notes]
    return Explanation(engine, flops, workspace, largest, list(path), 1, declined, "\n".join(lines))


def _describe_step(equation: Equation, step: Step, choice: Choice) -> list[str]:
    *inputs, output = (_spell(equation, modes) for modes in step.terms)
    engine, candidate = choice.decision
    lines = [f"  {','.join(inputs)}->{output}: {engine} ({candidate}), chosen by {choice.basis}"]
    timings = sorted(choice.timings.items(), key=lambda item: item[1])[:_TIMINGS_SHOWN]
    lines += [f"    {seconds * 1e3:10.4f} ms  {engine} ({candidate})" for (engine, candidate), seconds in timings]
    return lines + [f"    {name} declined: {reason}" for name, reason in choice.declined.items()]


def _spell(equation: Equation, modes: Sequence[int]) -> str:
    labels = [str(equation.labels[mode]) for mode in modes]
    return "".join(label if len(label) == 1 else f"({label})" for label in labels)
