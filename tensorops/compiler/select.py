"""The pass that has the planner pick a decision for each problem, and lets steps share a launch where that pays."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorops.base.layout import FULL_ALIGNMENT, HOST
from tensorops.base.options import Engine
from tensorops.compiler.joining import Planned, join_steps
from tensorops.compiler.link import link
from tensorops.compiler.memory import Job, arena_bytes, fixed_bytes, place_jobs
from tensorops.compiler.schedule import Buffer, Group, LoopStep, Schedule, Stage, Step, Storage, count_reads
from tensorops.engines.decision import DeclinedError, Request
from tensorops.engines.offers import engines_for
from tensorops.paths.slicing import unseen_bytes
from tensorops.problem.problem import Problem
from tensorops.runtime.device import import_gpu_module
from tensorops.tuning.planner import Planner
from tensorops.tuning.selection import Selection
from tensorops.tuning.store import SavedDecision

logger = logging.getLogger(__name__)

BATCHED = SavedDecision(Engine.KERNELS.value, "batch")
_BATCHES = "tensorops.compiler.batches"
_BATCHED_STEP_SECONDS = 0.5e-6
_FOLDING_WEIGHT = 0.01
"""A step on constants runs only once, so it deserves little of the time for tuning."""


class Selected(NamedTuple):
    jobs: list[list[Job]]
    """The launches of each of the schedule's stages."""
    steps: list[Planned]
    """The steps as they run, so after neighbours have been joined."""
    decisions: list[SavedDecision]
    """One for each step of the schedule, and then one for each attempt to join steps. A plan file holds these."""


def select(
    schedule: Schedule, memory_limit: float, request: Request, timed: bool, given: Sequence[SavedDecision]
) -> Selected:
    """Choose for each distinct problem once, following the `given` decisions where they apply."""
    return _Selector(schedule, memory_limit, request, timed, given).select()


class _Selector:
    def __init__(
        self, schedule: Schedule, memory_limit: float, request: Request, timed: bool, given: Sequence[SavedDecision]
    ) -> None:
        self._schedule, self._steps = schedule, schedule.steps
        self._arena_limit = memory_limit - fixed_bytes(schedule)
        limit = request.workspace_limit - sum(step.inputs[0].buffer.nbytes for step in schedule.unstaging)
        spare = self._arena_limit - arena_bytes(schedule) - unseen_bytes(request.device.name == HOST, memory_limit)
        if spare < limit + FULL_ALIGNMENT:
            limit = min(limit, max(0, int(spare) // FULL_ALIGNMENT * FULL_ALIGNMENT))
        request = request.with_tf32() if schedule.rounds_products else request
        self._request = replace(request, workspace_limit=limit, brief=len(self._steps) > 1 and not timed)
        self._planner = Planner(self._request, timed)
        self._given = {step.problem: one for step, one in zip(self._steps, given, strict=False) if one != BATCHED}
        self._given_joins = iter(given[len(self._steps) :])
        # The steps that scale a tensor work in place.
        self._may_join = not (schedule.buffers_in(Storage.FACTOR) or schedule.inner_loops)
        may_compile = BATCHED in given or not self._planner.hurried
        self._may_batch = self._may_join and may_compile and Engine.KERNELS in engines_for(request)
        self._selections: dict[Problem, Selection] = {}
        self._joins: list[SavedDecision] = []

    def select(self) -> Selected:
        stages = list(self._schedule.stages)
        launches = [self._grouped(stage) for stage in stages]
        self._choose([launch for stage in launches for launch in stage if isinstance(launch, Step)])
        selected = list(map(self._select_stage, stages, launches))
        steps = [pair for _, pairs in selected for pair in pairs]
        batched = {step for step, selection in steps if selection.decision == BATCHED}
        decisions = [BATCHED if step in batched else self._selections[step.problem].decision for step in self._steps]
        return Selected([jobs for jobs, _ in selected], steps, decisions + self._joins)

    def _grouped(self, stage: Stage) -> Sequence[Step | Group]:
        return import_gpu_module(_BATCHES).gather(stage) if self._may_batch and len(stage) > 1 else stage

    def _choose(self, steps: Sequence[Step]) -> None:
        """The planner shares its time among the problems by their rough cost in one call."""
        schedule, rates, weights = self._schedule, self._request.device.rates, defaultdict[Problem, float](float)
        runs = dict.fromkeys(schedule.folding, _FOLDING_WEIGHT) | dict.fromkeys(schedule.common, 1)
        runs |= schedule.loop.runs() if schedule.loop else {}
        for inner in schedule.inner_loops:
            runs |= dict.fromkeys(inner.steps, inner.slices)
        for step in [step for one in steps for step in (one.schedule.steps if isinstance(one, LoopStep) else [one])]:
            if (problem := step.problem) not in self._selections:
                arithmetic = problem.flops / rates.matrix_flops.get(problem.dtype, rates.plain_flops)
                seconds = rates.launch_seconds / 2 + problem.traffic / rates.bytes_per_second + arithmetic
                weights[problem] += seconds * runs.get(step, schedule.slices)
        self._selections |= self._planner.choose(weights, self._given)

    def _select_stage(self, stage: Stage, launches: Sequence[Step | Group]) -> tuple[list[Job], list[Planned]]:
        """Sharing launches changes how long intermediates live, so it is given up if it takes too much memory."""
        reads = count_reads(stage)
        try:
            jobs, steps = self._jobs(launches, reads, self._may_join)
            if all(isinstance(launch, Step) for launch in launches) and len(jobs) == len(stage):
                return jobs, steps
            if place_jobs(jobs)[1] <= self._arena_limit:
                return jobs, steps
        except DeclinedError as reason:
            logger.info("tiny steps are launched one by one: %s", reason)
        self._choose(stage)
        return self._jobs(stage, reads, may_join=False)

    def _jobs(
        self, launches: Sequence[Step | Group], reads: Counter[Buffer], may_join: bool
    ) -> tuple[list[Job], list[Planned]]:
        selected = {step: (step, self._selections[step.problem]) for step in launches if type(step) is Step}
        if may_join and len(selected) > 1:
            selected = join_steps(selected, reads, self._request, self._contest)
        jobs, steps = [], []
        for launch in launches:
            if isinstance(launch, Group):
                jobs.append(job := import_gpu_module(_BATCHES).build(launch, reads, self._request))
                for step in launch.steps:
                    steps.append(
                        (step, Selection(step.problem, BATCHED, job.executable, _BATCHED_STEP_SECONDS, "its size", {}))
                    )
            elif isinstance(launch, LoopStep):
                inner = [self._jobs(stage, reads, may_join=False) for stage in launch.schedule.stages]
                nbytes = fixed_bytes(launch.schedule) + arena_bytes(launch.schedule)
                loop = link(launch.schedule, [stage for stage, _ in inner], self._request.device, nbytes, None)
                jobs.append(Job.of(launch, loop))
                steps += [pair for _, pairs in inner for pair in pairs]
            elif launch in selected:
                step, selection = selected[launch]
                jobs.append(Job.of(step, selection.executable))
                steps.append((step, selection))
        return jobs, steps

    def _contest(self, problem: Problem, rival: Selection) -> Selection:
        selection = self._planner.contest(problem, rival, next(self._given_joins, None))
        self._joins.append(selection.decision)
        return selection
