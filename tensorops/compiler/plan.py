"""A schedule with a choice for each of its steps, joined into one executable."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorops.base.layout import FULL_ALIGNMENT, HOST, Layout
from tensorops.base.options import Engine
from tensorops.compiler import fusion
from tensorops.compiler.assembly import Job, assemble
from tensorops.compiler.constants import Constants
from tensorops.compiler.outline import Outline, unseen_bytes
from tensorops.compiler.schedule import Form, Schedule, copy_step
from tensorops.compiler.sliced import Sliced, Stages
from tensorops.compiler.steps import Spot, Step, count_reads
from tensorops.engines.candidate import Candidate, DeclinedError, Request
from tensorops.engines.chain import Chain, Link, WorkspaceOffset
from tensorops.engines.offers import engines_for
from tensorops.problem.problem import Problem
from tensorops.runtime.device import import_gpu_module
from tensorops.runtime.executable import Executable
from tensorops.tuning.planner import Planner, Selection
from tensorops.tuning.store import SavedDecision

logger = logging.getLogger(__name__)

BATCHED = SavedDecision(Engine.KERNELS.value, "batch")
_BATCHES = "tensorops.compiler.batches"
_IN_A_BATCH: tuple[float, str, dict[str, str]] = (0.5e-6, "its size", {})


class Draft(NamedTuple):
    """All that is settled before any engine is asked."""

    outline: Outline
    memory_limit: float
    """What is left of it beside any staged result."""
    constants: Constants | None = None
    staged: tuple[Layout, Layout] | None = None
    """If `out` overlaps an input: where the result goes first, and `out`."""


@dataclass(frozen=True)
class Plan:
    draft: Draft
    executable: Executable
    steps: Sequence[tuple[Step, Selection]]
    """As they run, so after fusing."""
    decisions: list[SavedDecision]
    """One for each step of the schedule, and then one for each attempt to fuse."""
    launches: int

    @property
    def schedule(self) -> Schedule:
        return self.draft.outline.schedule


def make_plan(draft: Draft, request: Request, timed: bool, given: Sequence[SavedDecision] = ()) -> Plan:
    """Choose for each distinct problem once, following the `given` decisions where they apply."""
    return _Builder(draft, request, timed, given).plan()


class _Builder:
    def __init__(self, draft: Draft, request: Request, timed: bool, given: Sequence[SavedDecision]) -> None:
        self._draft, self._schedule, self._device = draft, draft.outline.schedule, request.device
        self._unstaging = [copy_step(*draft.staged)] if draft.staged else []
        self._steps = self._schedule.steps + self._unstaging
        self._room = draft.memory_limit - draft.outline.fixed_bytes
        limit = request.workspace_limit - (draft.staged[0].nbytes if draft.staged else 0)
        unseen = unseen_bytes(self._device.name == HOST, draft.memory_limit)
        if (spare := self._room - draft.outline.arena_bytes - unseen) < limit + FULL_ALIGNMENT:
            limit = min(limit, max(0, int(spare) // FULL_ALIGNMENT * FULL_ALIGNMENT))
        self._request = replace(request, workspace_limit=limit, brief=len(self._steps) > 1 and not timed)
        self._planner = Planner(self._request, timed)
        self._given = {s.problem: d for s, d in zip(self._steps, given, strict=False) if d != BATCHED}
        self._given_fusions = iter(given[len(self._steps) :])
        self._fuses = self._schedule.form is not Form.SCALED_PARTS  # Its steps work in place.
        self._batches = (
            self._fuses and Engine.KERNELS in engines_for(request) and (BATCHED in given or not self._planner.hurried)
        )
        self._choices: dict[Problem, Selection] = {}
        self._fusions: list[SavedDecision] = []
        self._ran: list[tuple[Step, Selection]] = []
        self._launches = 0

    def plan(self) -> Plan:
        draft, schedule = self._draft, self._schedule
        gathered = [self._gather(stage) for stage in schedule.stages]
        self._choose([launch for stage in gathered for launch in stage if isinstance(launch, Step)] + self._unstaging)
        built = map(self._build, schedule.stages, gathered)
        folding, common = next(built), next(built)
        bodies = {
            shape: Stages(next(built), *(next(built) if step else None for step in body[1:]))
            for shape, body in schedule.bodies.items()
        }
        executable = Sliced(schedule, common, bodies) if schedule.in_parts else bodies[()].steps
        if draft.constants:
            executable = draft.constants.bound_to(executable, schedule, folding)
        for step in self._unstaging:
            result, copy = schedule.call_pointers - 1, self._choices[step.problem]
            links = [
                Link(executable, (*range(result), WorkspaceOffset(0)), None),
                Link(copy.executable, (WorkspaceOffset(0), result)),
            ]
            executable = Chain(links, step.inputs[0].layout.nbytes)
            self._ran.append((step, copy))
        batched = {step for step, choice in self._ran if choice.decision == BATCHED}
        decisions = [BATCHED if step in batched else self._choices[step.problem].decision for step in self._steps]
        return Plan(draft, executable, self._ran, decisions + self._fusions, self._launches)

    def _gather(self, stage: Sequence[Step]) -> Sequence[Step | list[Step]]:
        """A list is a batch."""
        return import_gpu_module(_BATCHES).gather(stage) if self._batches and len(stage) > 1 else stage

    def _choose(self, steps: Sequence[Step]) -> None:
        rates, weights = self._device.rates, defaultdict[Problem, float](float)
        runs = dict.fromkeys(self._schedule.folding, 0.01) | dict.fromkeys(self._schedule.common, 1)
        for step in steps:
            if (problem := step.problem) not in self._choices:
                arithmetic = problem.flops / rates.matrix_flops.get(problem.dtype, rates.plain_flops)
                seconds = rates.launch_seconds / 2 + problem.traffic / rates.bytes_per_second + arithmetic
                weights[problem] += seconds * runs.get(step, self._schedule.slicing.count)
        self._choices |= self._planner.choose(weights, self._given)

    def _build(self, stage: Sequence[Step], launches: Sequence[Step | list[Step]]) -> Executable:
        """Batching and fusing change how long intermediates live, so they are given up if too much memory results."""
        reads = count_reads(stage)
        try:
            jobs, ran = self._jobs(launches, reads, fusing=self._fuses)
            executable: Executable | None = self._assemble(jobs)
        except DeclinedError as reason:
            logger.info("tiny steps are launched one by one: %s", reason)
            executable = None
        if executable is None or executable.workspace_bytes > self._room:
            self._choose(stage)
            jobs, ran = self._jobs(stage, reads, fusing=False)
            executable = self._assemble(jobs)
        self._ran += ran
        self._launches += len(jobs)
        return executable

    def _jobs(
        self, launches: Sequence[Step | list[Step]], reads: Counter[Spot], fusing: bool
    ) -> tuple[list[Job], list[tuple[Step, Selection]]]:
        planned = {step: (step, self._choices[step.problem]) for step in launches if isinstance(step, Step)}
        if fusing and len(planned) > 1:
            planned = fusion.fuse(planned, reads, self._request, self._contest)
        jobs, ran = [], []
        for launch in launches:
            if not isinstance(launch, Step):
                jobs.append(job := import_gpu_module(_BATCHES).build(launch, reads, self._request))
                ran += [(step, Selection(step.problem, BATCHED, job.executable, *_IN_A_BATCH)) for step in launch]
            elif launch in planned:
                step, choice = planned[launch]
                jobs.append(Job.of(step, choice.executable))
                ran.append((step, choice))
        return jobs, ran

    def _contest(self, problem: Problem, rival: Candidate) -> Selection:
        choice = self._planner.contest(problem, rival, next(self._given_fusions, None))
        self._fusions.append(choice.decision)
        return choice

    def _assemble(self, jobs: Sequence[Job]) -> Executable:
        whole_call = len(jobs) == 1 and not self._schedule.in_parts and not self._draft.constants
        if whole_call and jobs[0].reads + jobs[0].writes == tuple(range(self._schedule.call_pointers)):
            return jobs[0].executable
        # Each slice has other pointers, and recording a graph again costs more than launching its parts.
        return assemble(jobs, self._device, self._room, replayed=not self._schedule.slicing.lengths)
