"""Racing candidates against each other within a time budget."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tensorops.base.errors import OutOfMemoryError
from tensorops.engines.candidate import Candidate
from tensorops.runtime.device import TestBed
from tensorops.runtime.executable import Executable, Launch, Scalars

_SAMPLE_SECONDS = 1e-3
_MOST_REPEATS = 50
_FINALISTS = 4
_FINAL_ROUNDS = 4
_HEATS_SHARE = 0.75
_HOPELESS_ESTIMATE = 6
_OUT_OF_REACH, _OUT_OF_REACH_IF_LONG = 3.0, 1.4
"""Estimate over the best time so far. Long runs cost more to time, and are easier to estimate."""
_OUT_OF_CONTENTION = 1.25
_MARGIN = 0.985
"""A challenger must take less than this share of the favourite's time, or noise would decide."""
_BUILD_SECONDS, _COMPILE_SECONDS = 2e-3, 1.0


@dataclass
class Runner:
    candidate: Candidate
    executable: Executable
    launch: Launch
    samples: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return min(self.samples)

    def sample(self, bed: TestBed) -> None:
        repeats = self._repeats() if self.samples else 1
        self.samples.append(max(bed.seconds(self.launch, repeats), 1e-9))
        if len(self.samples) > 1 and self._repeats() > 2 * repeats:  # Too few to hide the first launch's delay.
            self.sample(bed)

    def _repeats(self) -> int:
        return min(_MOST_REPEATS, math.ceil(_SAMPLE_SECONDS / self.seconds))


def race(
    candidates: Sequence[Candidate],
    build: Callable[[Candidate], Executable | None],
    bed: TestBed,
    scalars: Scalars,
    budget_seconds: float,
    clock: Callable[[], float] = time.monotonic,
) -> list[Runner]:
    """Time `candidates`, best estimate first, and return those that ran with the winner in front."""
    start = clock()
    runners: list[Runner] = []
    for candidate in candidates:
        if runners:
            best = min(runner.seconds for runner in runners)
            if clock() - start + best > _HEATS_SHARE * budget_seconds:
                break
            reach = _OUT_OF_REACH if best < 2 * _SAMPLE_SECONDS else _OUT_OF_REACH_IF_LONG
            if candidate.seconds > reach * max(best, runners[0].candidate.seconds):
                break
        if (executable := build(candidate)) is None:
            continue
        try:
            runner = Runner(candidate, executable, bed.launcher(executable, scalars))
        except OutOfMemoryError:
            continue
        runners.append(runner)
        runner.sample(bed)
        # A first run pays for loading code and touching memory, so only a long one counts for much.
        settled = runner.seconds > 20 * _SAMPLE_SECONDS and len(runners) > 1
        if not settled and clock() - start + runner.seconds <= budget_seconds:
            runner.sample(bed)
    if not runners:
        return []

    def standing(runner: Runner) -> float:
        return runner.seconds * (_MARGIN if runner is runners[0] else 1)

    for _ in range(_FINAL_ROUNDS):
        leaders = sorted(runners, key=standing)[:_FINALISTS]
        finalists = [runner for runner in leaders if runner.seconds < _OUT_OF_CONTENTION * leaders[0].seconds]
        if len(finalists) < 2 or clock() - start + sum(runner.seconds for runner in finalists) > budget_seconds:
            break
        for runner in finalists:
            runner.sample(bed)
    return sorted(runners, key=standing)


def short_list(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those whose estimates leave them a chance."""
    return [candidate for candidate in candidates if candidate.seconds <= _HOPELESS_ESTIMATE * candidates[0].seconds]


def race_seconds(candidates: Sequence[Candidate], budget_seconds: float, more: bool = False) -> float:
    """About how long `race` would take, if there are `more` candidates yet to be offered too."""
    hopeful = short_list(candidates)
    compiling = _COMPILE_SECONDS if more or any(candidate.compiles for candidate in hopeful) else 0
    total = compiling + sum(_BUILD_SECONDS + 3 * max(candidate.seconds, _SAMPLE_SECONDS) for candidate in hopeful)
    return min(total, budget_seconds) if more or len(hopeful) > 1 else math.inf
