"""The one planner: from problems to the candidates that will run them."""

import bisect
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tensorops.base.errors import OutOfMemoryError
from tensorops.base.options import Autotune, Options, Workspace
from tensorops.base.sizes import Share
from tensorops.engines.candidate import Candidate, Request
from tensorops.engines.offers import Offers, engines_for
from tensorops.problem.problem import Problem
from tensorops.runtime.device import Device
from tensorops.runtime.executable import Executable
from tensorops.tuning import store, timing
from tensorops.tuning.store import SavedDecision

logger = logging.getLogger(__name__)

_SEARCH_SECONDS, _SEARCH_SECONDS_IF_TIMED = 2.0, 15.0
"""For a network's steps, costliest first. Those that are left take what needs no compiling."""
_SEARCHES_IF_DETERMINISTIC = 16
_NEGLIGIBLE_SHARE = 1e-3
_COMPILES, _LEAST_COMPILES = 100, 2
"""For all the problems together, and for each."""


@dataclass(frozen=True)
class Selection:
    problem: Problem
    decision: SavedDecision
    executable: Executable
    seconds: float
    basis: str
    """How it was chosen, in words."""
    declined: Mapping[str, str]
    timings: Mapping[SavedDecision, float] = field(default_factory=dict)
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


def uses_store(options: Options) -> bool:
    return not options.deterministic and options.autotune in (Autotune.MEASURE, Autotune.INCREMENTAL)


class Planner:
    """Chooses for the problems of one plan, which share its time for searching and for timing."""

    def __init__(self, request: Request, timed: bool) -> None:
        self._request, options = request, request.options
        self._timed = timed and not options.deterministic and options.tune_seconds > 0
        self.hurried = options.autotune is Autotune.INCREMENTAL and not options.deterministic and not self._timed
        """Whether nothing may be compiled that need not be."""
        self._deadline = time.monotonic() + (_SEARCH_SECONDS_IF_TIMED if self._timed else _SEARCH_SECONDS)
        self._searches, self._total_weight = 0, 0.0

    def choose(
        self, weights: Mapping[Problem, float], given: Mapping[Problem, SavedDecision]
    ) -> dict[Problem, Selection]:
        """Follow a `given` decision if it still applies; else time, if asked to; else estimate.

        `weights` are rough times. Kernels compile on other threads while the search goes on.
        """
        self._total_weight += sum(weights.values())
        chosen, entered = {}, []
        with self._compilers() as compilers:
            for problem in sorted(weights, key=weights.__getitem__, reverse=True):
                share = weights[problem] / self._total_weight
                if choice := self._recalled(problem, given.get(problem)):
                    chosen[problem] = choice
                    continue
                thorough = share >= _NEGLIGIBLE_SHARE and self._may_search()
                offers, share = Offers(problem, self._request, not thorough), share * thorough
                if self._timed or len(weights) > 1:
                    offers.build_ahead(self._entrants(offers, share), compilers)
                entered.append((offers, share))
            return chosen | {offers.problem: self._decide(offers, share) for offers, share in entered}

    def contest(self, problem: Problem, rival: Candidate, given: SavedDecision | None) -> Selection:
        """Choose between the engines' candidates and a `rival` that is already built."""
        share = min(1.0, rival.seconds / self._total_weight)
        if choice := self._recalled(problem, given, rival):
            return choice
        if share < _NEGLIGIBLE_SHARE or not self._may_search(extra_share=0.4):
            return Selection(problem, _decision(rival), rival.build(), rival.seconds, "the cost model", {})
        offers = Offers(problem, self._request)
        # The first candidate is the best of those whose estimates can be trusted, and the rest are in order.
        leads = not offers.candidates or rival.seconds <= offers.candidates[0].seconds
        place = 0 if leads else bisect.bisect_left(offers.candidates, rival.seconds, 1, key=lambda one: one.seconds)
        offers.candidates.insert(place, rival)
        with self._compilers() as compilers:
            offers.build_ahead(self._entrants(offers, share), compilers)
            return self._decide(offers, share)

    def _may_search(self, extra_share: float = 0) -> bool:
        self._searches += 1
        if self._request.options.deterministic:
            return self._searches <= _SEARCHES_IF_DETERMINISTIC
        in_time = time.monotonic() < self._deadline + extra_share * _SEARCH_SECONDS
        return not self.hurried and (self._searches == 1 or in_time)

    @contextmanager
    def _compilers(self) -> Iterator[ThreadPoolExecutor]:
        compilers = ThreadPoolExecutor(os.cpu_count(), initializer=self._request.device.prepare_thread)
        try:
            yield compilers
        finally:
            compilers.shutdown(cancel_futures=True)

    def _entrants(self, offers: Offers, share: float) -> list[Candidate]:
        if not (self._timed and share):
            return offers.candidates[:1]
        hopeful = timing.short_list(offers.candidates)
        spared = [candidate for candidate in hopeful if candidate.compiles][
            max(_LEAST_COMPILES, int(share * _COMPILES)) :
        ]
        return [candidate for candidate in hopeful if candidate not in spared]

    def _recalled(
        self, problem: Problem, given: SavedDecision | None, rival: Candidate | None = None
    ) -> Selection | None:
        if given is not None or not uses_store(self._request.options):
            return self._rebuilt(problem, given, rival, "an earlier decision")
        if (entry := store.recall(problem, self._request)) is None:
            return None
        budget = self._request.options.tune_seconds
        if entry.tune_seconds >= budget:
            return self._rebuilt(problem, entry.value, rival, "the plan store")
        # The winner of a shorter timing is a better start than an estimate, but is still worth timing again.
        choice = None if self._timed else self._rebuilt(problem, entry.value, rival, "the plan store")
        return choice and replace(choice, tuning_seconds=budget)

    def _rebuilt(
        self, problem: Problem, given: SavedDecision | None, rival: Candidate | None, basis: str
    ) -> Selection | None:
        """The `given` decision, if its candidate is still offered."""
        request = self._request
        if given and rival and given.candidate == rival.name:
            return Selection(problem, given, rival.build(), rival.seconds, basis, {})
        for engine in engines_for(request):
            if given and engine == given.engine:
                offers = Offers(problem, replace(request, wanted=given.candidate), only=engine)
                for candidate in offers.candidates:
                    if candidate.name == given.candidate and (executable := offers.try_build(candidate)):
                        return _choice(offers, candidate, executable, basis)
        return None

    def _decide(self, offers: Offers, share: float) -> Selection:
        options = self._request.options
        tuning_seconds = timing.race_seconds(offers.candidates, options.tune_seconds, more=bool(offers.unasked))
        if self._timed and share and tuning_seconds < math.inf and (choice := self._race(offers, share)):
            store.remember(offers.problem, self._request, choice.decision)
            return choice
        worth_trying = not options.deterministic and not self._timed
        return _choice(
            offers, *offers.build_first(), "the cost model", None, tuning_seconds if worth_trying else math.inf
        )

    def _race(self, offers: Offers, share: float) -> Selection | None:
        problem, entrants = offers.problem, self._entrants(offers, share)
        seconds = share * self._request.options.tune_seconds
        if share < 1:  # A step's share may be shorter than one compile.
            offers.wait_for_builds()
        try:
            with self._request.device.test_bed([(a.dtype, problem.span(a)) for a in problem.tensors]) as bed:
                runners = timing.race(entrants, offers.try_build, bed, (1,) * problem.scalar_count, seconds)
        except OutOfMemoryError as error:
            logger.info("%s, so the cost model decides", error)
            return None
        if not runners:
            return None
        timings, basis = {_decision(r.candidate): r.seconds for r in runners}, f"timing {len(runners)} candidates"
        return _choice(offers, runners[0].candidate, runners[0].executable, basis, timings)


def _decision(candidate: Candidate) -> SavedDecision:
    return SavedDecision(candidate.engine.value, candidate.name)


def _choice(
    offers: Offers,
    candidate: Candidate,
    executable: Executable,
    basis: str,
    timings: Mapping[SavedDecision, float] | None = None,
    tuning_seconds: float = math.inf,
) -> Selection:
    decision, timings = _decision(candidate), timings or {}
    ran = {decision.engine, *(timed.engine for timed in timings)}
    declined = {engine.value: reason for engine, reason in offers.declined.items() if engine not in ran}
    seconds = timings.get(decision, candidate.seconds)
    return Selection(offers.problem, decision, executable, seconds, basis, declined, timings, tuning_seconds)
