"""Timing decisions against each other within a time budget."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tensorops.base.errors import OutOfMemoryError
from tensorops.base.options import Engine
from tensorops.engines.decision import Decision
from tensorops.runtime.device import TestBed
from tensorops.runtime.executable import Executable, Launch, Scalars

_SAMPLE_SECONDS = 1e-3
"""A sample repeats a short launch until it lasts about this long."""
_MOST_REPEATS = 50
_FIRST_PASS_SHARE = 0.75
"""The first pass, which times each decision in turn, may use this share of the budget."""
_RETIMED, _RETIMING_ROUNDS, _RETIMED_RATIO = 4, 4, 1.25
"""Then the fastest few are timed again, for as long as they stay within this factor of the best."""
_SHORT_LIST_RATIO = 6
"""A decision is never timed if its estimate is more than this many times that of the first."""
_SKIP_RATIO, _SKIP_RATIO_IF_LONG = 3.0, 1.4
"""The first pass ends at an estimate of this many times the best time. Long runs cost more and are estimated better."""
_CLOSE_RATIO = 1.5
_MARGIN = 0.985
"""To beat the first decision, another must take less than this share of its time. Otherwise noise would decide."""
_BUILD_SECONDS, _COMPILE_SECONDS = 2e-3, 1.0


@dataclass
class Trial:
    """A decision that is being timed, and its times so far."""

    decision: Decision
    launch: Launch
    samples: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return min(self.samples)

    def sample(self, bed: TestBed) -> None:
        repeats = self._repeats() if self.samples else 1
        self.samples.append(max(bed.seconds(self.launch, repeats), 1e-9))
        if len(self.samples) > 1 and self._repeats() > 2 * repeats:
            self.sample(bed)  # There were too few repeats to hide the delay of the first launch.

    def _repeats(self) -> int:
        return min(_MOST_REPEATS, math.ceil(_SAMPLE_SECONDS / self.seconds))


def time_decisions(
    decisions: Sequence[Decision],
    build: Callable[[Decision], Executable | None],
    bed: TestBed,
    scalars: Scalars,
    budget_seconds: float,
    clock: Callable[[], float] = time.monotonic,
) -> list[Trial]:
    """Time `decisions` in their order, and return those that ran, with the winner first.

    The first that can be built is timed whatever the budget.
    """
    start = clock()
    trials: list[Trial] = []
    for decision in decisions:
        if trials:
            best = min(trial.seconds for trial in trials)
            if clock() - start + best > _FIRST_PASS_SHARE * budget_seconds:
                break
            ratio = _SKIP_RATIO if best < 2 * _SAMPLE_SECONDS else _SKIP_RATIO_IF_LONG
            if decision.seconds > ratio * max(best, trials[0].decision.seconds):
                break
        if (executable := build(decision)) is None:
            continue
        try:
            trial = Trial(decision, bed.launcher(executable, scalars))
        except OutOfMemoryError:
            continue
        trials.append(trial)
        trial.sample(bed)
        # A first run also pays for loading code and touching memory, so it is repeated unless it was long.
        reliable = trial.seconds > 20 * _SAMPLE_SECONDS and len(trials) > 1
        if not reliable and clock() - start + trial.seconds <= budget_seconds:
            trial.sample(bed)
    if not trials:
        return []

    def score(trial: Trial) -> float:
        return trial.seconds * (_MARGIN if trial is trials[0] else 1)

    for _ in range(_RETIMING_ROUNDS):
        fastest = sorted(trials, key=score)[:_RETIMED]
        close = [trial for trial in fastest if trial.seconds < _RETIMED_RATIO * fastest[0].seconds]
        if len(close) < 2 or clock() - start + sum(trial.seconds for trial in close) > budget_seconds:
            break
        for trial in close:
            trial.sample(bed)
    return sorted(trials, key=score)


def quickest(executables: Sequence[Executable], bed: TestBed, scalars: Scalars, budget_seconds: float) -> int:
    """Return the position of the quickest. The first is the one in use, and wins if nothing could be timed."""
    decisions = [Decision(Engine.CPU, "built", position, "", 0) for position in range(len(executables))]
    trials = time_decisions(decisions, lambda one: executables[one.configuration], bed, scalars, budget_seconds)
    return trials[0].decision.configuration if trials else 0


class Race:
    """Gives a program's own calls to some executables in turn, and then reports the quickest. It is for the CPU."""

    def __init__(self, executables: Sequence[Executable], report: Callable[[Executable], None]) -> None:
        self._executables, self._report, self._turns = executables, report, itertools.count()
        self._best = [math.inf] * len(executables)
        self.workspace_bytes = max(executable.workspace_bytes for executable in executables)

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        def launch() -> None:
            rounds, position = divmod(next(self._turns), len(self._executables))
            start = time.perf_counter()
            self._executables[position].launcher(pointers, scalars, workspace, stream)()
            self._best[position] = min(self._best[position], time.perf_counter() - start)
            if rounds >= _RETIMING_ROUNDS:
                self._report(self._executables[self._best.index(min(self._best))])

        return launch


def short_list(decisions: Sequence[Decision], most_compiles: int | None = None) -> list[Decision]:
    """Return the decisions whose estimates leave them a chance, with at most `most_compiles` that compile."""
    likely = [decision for decision in decisions if decision.seconds <= _SHORT_LIST_RATIO * decisions[0].seconds]
    if most_compiles is None:
        return likely
    dropped = [decision for decision in likely if decision.compiles][most_compiles:]
    return [decision for decision in likely if decision not in dropped]


def close_libraries(decisions: Sequence[Decision]) -> list[Decision]:
    """For a long problem, each engine's best decision that compiles nothing, if its estimate leaves it a chance."""
    best: dict[Engine, Decision] = {}
    for decision in decisions:
        if _SAMPLE_SECONDS <= decision.seconds <= _CLOSE_RATIO * decisions[0].seconds and not decision.compiles:
            best.setdefault(decision.engine, decision)
    return list(best.values()) if decisions and decisions[0] in best.values() else []


def expected_seconds(decisions: Sequence[Decision], budget_seconds: float, more: bool) -> float:
    """Estimate how long timing would take, or return infinity if there is nothing to compare.

    `more` says that an engine that compiles has not given all its decisions yet.
    """
    likely = short_list(decisions)
    compiling = _COMPILE_SECONDS if more or any(decision.compiles for decision in likely) else 0
    total = compiling + sum(_BUILD_SECONDS + 3 * max(decision.seconds, _SAMPLE_SECONDS) for decision in likely)
    return min(total, budget_seconds) if more or len(likely) > 1 else math.inf
