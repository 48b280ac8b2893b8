"""The one planner. It chooses a decision for each problem, and for the helper problems that those decisions need."""

import bisect
import logging
import math
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from tensorops.base.errors import OutOfMemoryError
from tensorops.base.options import Autotune, Engine, Options, Workspace
from tensorops.base.sizes import Share
from tensorops.engines.decision import Decision, Request
from tensorops.engines.offers import engines_for
from tensorops.engines.uploads import Uploads
from tensorops.problem.problem import Problem
from tensorops.runtime.device import Device
from tensorops.runtime.executable import Executable
from tensorops.tuning import store, store_keys, timing
from tensorops.tuning.candidate_list import CandidateList
from tensorops.tuning.selection import BY_ESTIMATE, Helper, Selection
from tensorops.tuning.store import SavedDecision

logger = logging.getLogger(__name__)

_SEARCH_SECONDS, _SEARCH_SECONDS_IF_TIMED = 2.0, 15.0
"""The time for searching among a network's steps, costliest first. The steps that are left avoid compiling."""
_SEARCHES_IF_DETERMINISTIC = 16
_NEGLIGIBLE_SHARE = 1e-3
"""A problem with less than this share of the plan's time gets neither a full search nor a timing."""
_SHARE_FOR_RACES = 0.15
"""The share of `tune_seconds` for which a hurried plan may time libraries against each other."""
_COMPILES_PER_PLAN, _LEAST_COMPILES_PER_PROBLEM = 100, 2
"""How many kernels may be compiled to be timed."""
_COMPILER_THREADS = os.cpu_count()

_HelperKey = tuple[Problem, Engine | None, SavedDecision | None]
"""A helper problem, the engine that it requires, and the decision that was given for it."""


def _key_of(helper: Helper) -> _HelperKey:
    """Return the key of a helper for which no decision was given."""
    return helper.selection.problem, helper.required_engine, None


def workspace_limit(options: Options, device: Device) -> int:
    """Return the limit in bytes. It depends on the device's size and not its load, so that plans are repeatable."""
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
        options = request.options
        self._timed = timed and not options.deterministic and options.tune_seconds > 0
        self.hurried = options.autotune is Autotune.INCREMENTAL and not options.deterministic and not self._timed
        """Whether to compile only where there is no other way, so that the first call starts at once."""
        self._request = replace(request, hurried=self.hurried)
        self._search_deadline = time.monotonic() + (_SEARCH_SECONDS_IF_TIMED if self._timed else _SEARCH_SECONDS)
        self._searches, self._total_weight = 0, 0.0
        self._unspent_tune_seconds = options.tune_seconds
        self._unspent_race_seconds = options.tune_seconds * _SHARE_FOR_RACES
        self._helpers: dict[_HelperKey, Selection] = {}
        self._helper_locks: dict[_HelperKey, threading.Lock] = {}

    def choose(
        self, weights: Mapping[Problem, float], given: Mapping[Problem, SavedDecision]
    ) -> dict[Problem, Selection]:
        """Choose for each problem in `weights`, which holds their rough times.

        A `given` or stored decision is followed if it still applies. Otherwise the candidates are timed if that was
        asked for, and else the best estimate wins. Kernels compile on other threads while the search goes on.
        """
        self._total_weight += sum(weights.values())
        chosen: dict[Problem, Selection] = {}
        shares: dict[CandidateList, float] = {}
        request = replace(self._request, uploads=(uploads := Uploads(self._request.device)))
        with self._compilers() as compilers:
            for problem in sorted(weights, key=weights.__getitem__, reverse=True):
                share = weights[problem] / self._total_weight
                if selection := self._recall(problem, request, given.get(problem)):
                    chosen[problem] = selection
                    continue
                thorough = share >= _NEGLIGIBLE_SHARE and self._may_search()
                candidates = CandidateList(problem, request, self._select_helper, avoid_compiling=not thorough)
                shares[candidates] = share if thorough else 0
                if self._timed or len(weights) > 1:
                    candidates.compile_ahead(self._worth_building(candidates, shares[candidates]), compilers)
            winners = {candidates: self._decide(candidates, share) for candidates, share in shares.items()}
        self._time_helpers([helper for one, winner in winners.items() if shares[one] for helper in winner.helpers])
        chosen |= {one.problem: self._with_current_helpers(one, winner) for one, winner in winners.items()}
        uploads.send()
        return chosen

    def contest(self, problem: Problem, rival: Selection, given: SavedDecision | None) -> Selection:
        """Choose between the engines' candidates and a `rival`, which computes the same and is already built."""
        share = min(1.0, rival.seconds / self._total_weight)
        if selection := self._recall(problem, self._request, given, rival):
            return selection
        rival = replace(rival, basis=BY_ESTIMATE)
        if share < _NEGLIGIBLE_SHARE or not self._may_search(extra_share=0.4):
            return rival
        candidates = CandidateList(problem, self._request, self._select_helper)
        # The first decision is the best whose estimate can be trusted. Only those after it are sorted by estimate.
        decisions = candidates.decisions
        leads = not decisions or rival.seconds <= decisions[0].seconds
        position = 0 if leads else bisect.bisect_left(decisions, rival.seconds, 1, key=lambda one: one.seconds)
        candidates.insert_built(position, rival)
        with self._compilers() as compilers:
            candidates.compile_ahead(self._worth_building(candidates, share), compilers)
            winner = self._decide(candidates, share)
        if winner.decision == rival.decision:
            return winner
        self._time_helpers(winner.helpers)
        return self._with_current_helpers(candidates, winner)

    def _may_search(self, extra_share: float = 0) -> bool:
        """Count one more full search, and say whether the plan can still afford it."""
        self._searches += 1
        if self._request.options.deterministic:
            return self._searches <= _SEARCHES_IF_DETERMINISTIC
        in_time = time.monotonic() < self._search_deadline + extra_share * _SEARCH_SECONDS
        return not self.hurried and (self._searches == 1 or in_time)

    @contextmanager
    def _compilers(self) -> Iterator[ThreadPoolExecutor]:
        compilers = ThreadPoolExecutor(_COMPILER_THREADS, initializer=self._request.device.prepare_thread)
        try:
            yield compilers
        finally:
            compilers.shutdown(cancel_futures=True)

    # Following an earlier decision

    def _recall(
        self, problem: Problem, request: Request, given: SavedDecision | None, rival: Selection | None = None
    ) -> Selection | None:
        """Build the `given` decision or, without one, the stored decision. Return None if neither applies."""
        if given is not None:
            return self._build_saved(problem, request, given, rival, "an earlier decision")
        if not uses_store(request.options) or (entry := store.recall(problem, request)) is None:
            return None
        budget = request.options.tune_seconds
        if entry.tune_seconds >= budget:
            return self._build_saved(problem, request, entry.value, rival, "the plan store")
        # The winner of a shorter timing is a better start than an estimate, but is still worth timing again.
        selection = None if self._timed else self._build_saved(problem, request, entry.value, rival, "the plan store")
        return selection and replace(selection, tuning_seconds=budget)

    def _build_saved(
        self, problem: Problem, request: Request, saved: SavedDecision, rival: Selection | None, basis: str
    ) -> Selection | None:
        """Build a saved decision, or return None if its engine no longer offers it."""
        if rival and saved.candidate == rival.decision.candidate:
            return replace(rival, decision=saved, basis=basis)
        if saved.engine not in engines_for(request):
            return None
        request, select_helper = replace(request, wanted=saved.candidate), partial(self._select_helper, parent=saved)
        candidates = CandidateList(problem, request, select_helper, only=Engine(saved.engine))
        decision = candidates.named(saved)
        selection = candidates.try_build(decision) if decision else None
        return selection and replace(selection, basis=basis)

    # Choosing by timing or by estimate

    def _decide(self, candidates: CandidateList, share: float) -> Selection:
        """Choose for a problem that may use this `share` of the time for timing."""
        options = self._request.options
        more = bool(candidates.unasked) or any(decision.is_stopgap for decision in candidates.decisions)
        cost = timing.expected_seconds(candidates.decisions, options.tune_seconds, more)
        if self._timed and share and cost < math.inf:
            start = time.monotonic()
            if share < 1:  # A step's share of the time may be shorter than one compile.
                candidates.wait_for_compiles()
            winner = self._time(candidates, self._worth_building(candidates, share), share * options.tune_seconds)
            self._unspent_tune_seconds -= time.monotonic() - start
            if winner:
                store.remember(candidates.problem, candidates.request, winner.decision)
                return winner
        if self.hurried and self._request.races_libraries and (raced := self._race(candidates)):
            return replace(raced, tuning_seconds=cost)
        selection = candidates.build_first()
        tuning_seconds = math.inf if options.deterministic or self._timed else cost
        return replace(selection, declined=candidates.reasons([selection.decision]), tuning_seconds=tuning_seconds)

    def _race(self, candidates: CandidateList) -> Selection | None:
        """Time the libraries' best decisions, if what is left of the time allows two runs of each."""
        rivals, start = timing.close_libraries(candidates.decisions), time.monotonic()
        if len(rivals) < 2 or 2 * sum(rival.seconds for rival in rivals) > self._unspent_race_seconds:
            return None
        winner = self._time(candidates, rivals, self._unspent_race_seconds)
        self._unspent_race_seconds -= time.monotonic() - start
        return winner

    def _worth_building(self, candidates: CandidateList, share: float) -> list[Decision]:
        """Return the decisions to time or, if the problem is not to be timed, only the first."""
        if not (self._timed and share):
            return candidates.decisions[:1]
        most_compiles = max(_LEAST_COMPILES_PER_PROBLEM, int(share * _COMPILES_PER_PLAN))
        return timing.short_list(candidates.decisions, most_compiles)

    def _time(self, candidates: CandidateList, decisions: Sequence[Decision], seconds: float) -> Selection | None:
        """Return the fastest of the decisions, or None if none of them could be timed."""
        problem, built = candidates.problem, dict[Decision, Selection]()

        def build(decision: Decision) -> Executable | None:
            if (selection := candidates.try_build(decision)) is None:
                return None
            if candidates.request.uploads:
                candidates.request.uploads.send()
            built[decision] = selection
            return selection.executable

        try:
            with self._request.device.test_bed([(a.dtype, problem.span(a)) for a in problem.tensors]) as bed:
                trials = timing.time_decisions(decisions, build, bed, (1,) * problem.scalar_count, seconds)
        except OutOfMemoryError as error:
            logger.info("%s, so the cost model decides", error)
            return None
        if not trials:
            return None
        timings = {built[trial.decision].decision: trial.seconds for trial in trials}
        return replace(
            built[trials[0].decision],
            seconds=trials[0].seconds,
            basis=f"timing {len(trials)} candidates",
            declined=candidates.reasons(timings),
            timings=timings,
        )

    # Helper problems

    def _select_helper(self, problem: Problem, engine: Engine | None, parent: SavedDecision | None = None) -> Selection:
        """Choose for a helper problem without timing, since the decision that needs it may yet lose.

        The threads that compile call this too, and each distinct problem is planned by only one of them.
        """
        given = parent.helpers.get(store_keys.problem_digest(problem)) if parent and parent.helpers else None
        key, request = (problem, engine, given), self._helper_request(engine)
        with self._helper_locks.setdefault(key, threading.Lock()):
            if key not in self._helpers:
                self._helpers[key] = (
                    self._recall(problem, request, given)
                    or CandidateList(problem, request, self._select_helper, avoid_compiling=True).build_first()
                )
            return self._helpers[key]

    def _helper_request(self, engine: Engine | None) -> Request:
        """A helper gets no workspace. It inherits the options that govern timing, but no choice of engine or method."""
        parent = self._request.options
        options = Options(
            autotune=parent.autotune if uses_store(parent) else Autotune.NONE,
            tune_seconds=parent.tune_seconds,
            workspace=0,
            engine=engine,
            deterministic=parent.deterministic,
        )
        return Request(self._request.device, options, workspace_limit=0, in_background=self._request.in_background)

    def _time_helpers(self, helpers: Sequence[Helper]) -> None:
        """Time the helpers of the winning decisions, costliest first, in the time that the winners left unspent."""
        if not (self._timed and helpers):
            return
        deadline = time.monotonic() + self._unspent_tune_seconds
        costliest_first = sorted(helpers, key=lambda helper: helper.selection.seconds, reverse=True)
        waiting: dict[_HelperKey, tuple[CandidateList, list[Decision]]] = {}
        with self._compilers() as compilers:
            for key in dict.fromkeys(map(_key_of, costliest_first)):
                if self._helpers[key].basis == BY_ESTIMATE and time.monotonic() < deadline:
                    candidates = self._helper_candidates(self._helpers[key], engine=key[1])
                    if len(decisions := timing.short_list(candidates.decisions, _LEAST_COMPILES_PER_PROBLEM)) > 1:
                        candidates.compile_ahead(decisions, compilers)
                        waiting[key] = candidates, decisions
            for key, (candidates, decisions) in waiting.items():
                seconds = deadline - time.monotonic()
                winner = self._time(candidates, decisions, seconds) if seconds > 0 else None
                if winner and len(winner.timings) > 1:
                    store.remember(candidates.problem, candidates.request, winner.decision)
                    self._helpers[key] = winner
        self._unspent_tune_seconds = deadline - time.monotonic()

    def _helper_candidates(self, current: Selection, engine: Engine | None) -> CandidateList:
        """List a helper's candidates with its `current` one first, so that only a faster one can replace it."""
        candidates = CandidateList(current.problem, self._helper_request(engine), self._select_helper)
        first = candidates.named(current.decision)
        candidates.decisions.sort(key=lambda decision: decision is not first)
        return candidates

    def _with_current_helpers(self, candidates: CandidateList, winner: Selection) -> Selection:
        """Build the winner again if any of its helpers has been timed since it was built."""
        if all(self._helpers[_key_of(helper)] is helper.selection for helper in winner.helpers):
            return winner
        decision = candidates.named(winner.decision)
        if decision is None or (rebuilt := candidates.build_anew(decision)) is None:
            return winner
        return replace(winner, decision=rebuilt.decision, executable=rebuilt.executable, helpers=rebuilt.helpers)
