"""The one planner: from a problem to the candidate that will run it."""

import logging
import math
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from tensorops.engines.candidate import Candidate, Request
from tensorops.engines.offers import Offers, engines_for
from tensorops.planning import store, timing
from tensorops.planning.store import Decision
from tensorops.problem.errors import OutOfMemoryError
from tensorops.problem.options import Autotune, Options, Workspace
from tensorops.problem.problem import Problem
from tensorops.problem.sizes import Share
from tensorops.runtime.device import Device
from tensorops.runtime.executable import Executable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    problem: Problem
    decision: Decision
    executable: Executable
    seconds: float
    basis: str
    """How it was chosen, in words."""
    declined: Mapping[str, str]
    timings: Mapping[Decision, float] = field(default_factory=dict)
    tuning_seconds: float = math.inf
    """What it would cost to time the candidates; infinite if there is nothing to gain."""


def workspace_limit(options: Options, device: Device) -> int:
    """In bytes. It follows from the device's size and not its load, so that plans can be repeated."""
    match options.workspace:
        case Share(fraction):
            return int(fraction * device.total_memory)
        case int(nbytes):
            return nbytes
    return device.total_memory // (2 if options.workspace is Workspace.MAX else 4)


def choose(problem: Problem, request: Request, tune_seconds: float | None, given: Decision | None = None) -> Choice:
    """Follow the `given` decision if it still applies; else time for `tune_seconds`, if any; else estimate."""
    options = request.options
    trusts_timings = not options.deterministic
    basis = "an earlier decision"
    if given is None and trusts_timings and options.autotune in (Autotune.MEASURE, Autotune.INCREMENTAL):
        given, basis = store.recall(problem, request), "the plan store"
    if given and (choice := _recalled(problem, request, given, basis)):
        return choice

    hurried = options.autotune is Autotune.INCREMENTAL and trusts_timings and not tune_seconds
    offers = Offers(problem, request, hurried)
    tuning_seconds = timing.race_seconds(offers.candidates, options.tune_seconds, more=bool(offers.unasked))
    if tune_seconds and trusts_timings and tuning_seconds < math.inf and (choice := _timed(offers, tune_seconds)):
        store.remember(problem, request, choice.decision)
        return choice
    worth_trying = trusts_timings and not tune_seconds
    return _choice(offers, *offers.build_first(), "the cost model", None, tuning_seconds if worth_trying else math.inf)


def _recalled(problem: Problem, request: Request, decision: Decision, basis: str) -> Choice | None:
    for engine in engines_for(request):
        if engine == decision.engine:
            offers = Offers(problem, replace(request, wanted=decision.candidate), only=engine)
            for candidate in offers.candidates:
                if candidate.name == decision.candidate and (executable := offers.try_build(candidate)):
                    return _choice(offers, candidate, executable, basis)
    return None


def _timed(offers: Offers, budget_seconds: float) -> Choice | None:
    problem, device = offers.problem, offers.request.device
    entrants, scalars = timing.short_list(offers.candidates), (1,) * problem.scalar_count
    compilers = ThreadPoolExecutor(initializer=device.prepare_thread, max_workers=os.cpu_count())
    try:
        compiling = {
            candidate: compilers.submit(offers.try_build, candidate) for candidate in entrants if candidate.compiles
        }

        def build(candidate: Candidate) -> Executable | None:
            return compiling[candidate].result() if candidate in compiling else offers.try_build(candidate)

        with device.test_bed([(access.dtype, problem.span(access)) for access in problem.tensors]) as bed:
            runners = timing.race(entrants, build, bed, scalars, budget_seconds)
    except OutOfMemoryError as error:
        logger.info("%s, so the cost model decides", error)
        return None
    finally:
        compilers.shutdown(cancel_futures=True)
    if not runners:
        return None
    timings = {_decision(runner.candidate): runner.seconds for runner in runners}
    return _choice(offers, runners[0].candidate, runners[0].executable, f"timing {len(runners)} candidates", timings)


def _decision(candidate: Candidate) -> Decision:
    return Decision(candidate.engine.value, candidate.name)


def _choice(
    offers: Offers,
    candidate: Candidate,
    executable: Executable,
    basis: str,
    timings: Mapping[Decision, float] | None = None,
    tuning_seconds: float = math.inf,
) -> Choice:
    decision, timings = _decision(candidate), timings or {}
    ran = {decision.engine, *(timed.engine for timed in timings)}
    declined = {engine.value: reason for engine, reason in offers.declined.items() if engine not in ran}
    seconds = timings.get(decision, candidate.seconds)
    return Choice(offers.problem, decision, executable, seconds, basis, declined, timings, tuning_seconds)
