"""The decisions that the engines offer for one problem, and the building of those that the planner tries."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tensorops.base.errors import InvalidValueError, OutOfMemoryError, TensorOpsError
from tensorops.base.options import Engine
from tensorops.base.sizes import format_size
from tensorops.engines.decision import Decision, DeclinedError, Request
from tensorops.engines.offers import build_decision, engines_for, list_decisions
from tensorops.problem.problem import Problem
from tensorops.runtime.executable import Executable
from tensorops.tuning import store_keys
from tensorops.tuning.selection import BY_ESTIMATE, Helper, Selection
from tensorops.tuning.store import SavedDecision

SelectHelper = Callable[[Problem, Engine | None], Selection]
"""Chooses for a helper problem, on the given engine if there is one."""


class CandidateList:
    """The decisions for one problem, best estimate first, and the reason of each engine that declined."""

    def __init__(
        self,
        problem: Problem,
        request: Request,
        select_helper: SelectHelper,
        avoid_compiling: bool = False,
        only: Engine | None = None,
    ) -> None:
        """With `avoid_compiling`, the engine of generated kernels is asked only if all else would compile too."""
        self.problem, self.request, self._select_helper = problem, request, select_helper
        self.decisions: list[Decision] = []
        self.declined: dict[Engine, str] = {}
        self.unasked = [only] if only else engines_for(request)
        self._over_limit = False
        self._compiling: dict[Decision, Future[Selection | None]] = {}
        self._already_built: dict[Decision, Selection] = {}
        while self.unasked:
            is_served = any(not (decision.compiles or decision.needs_timing) for decision in self.decisions)
            if avoid_compiling and self.unasked[0] is Engine.KERNELS and is_served:
                break
            self._ask_next_engine()
        self.decisions.sort(key=lambda decision: (avoid_compiling and decision.compiles, decision.seconds))
        # The first decision runs if nothing is timed, so it must be one whose estimate can be trusted.
        if trusted := next((decision for decision in self.decisions if not decision.needs_timing), None):
            self.decisions.sort(key=lambda decision: decision is not trusted)

    def _ask_next_engine(self) -> list[Decision]:
        engine = self.unasked.pop(0)
        try:
            offered = list_decisions(engine, self.problem, self.request)
        except DeclinedError as reason:
            self.declined[engine], offered = str(reason), []
        self.decisions += offered
        return sorted(offered, key=lambda decision: decision.seconds)

    def named(self, saved: SavedDecision) -> Decision | None:
        return next((d for d in self.decisions if (d.engine, d.name) == (saved.engine, saved.candidate)), None)

    def insert_built(self, position: int, selection: Selection) -> None:
        """Add a candidate that no engine has to build."""
        engine, name = selection.decision
        decision = Decision(Engine(engine), "already built", (), name, selection.seconds)
        self.decisions.insert(position, decision)
        self._already_built[decision] = selection

    def compile_ahead(self, decisions: Iterable[Decision], pool: Executor) -> None:
        """Start to build, on other threads, those of the decisions that compile."""
        with suppress(RuntimeError):  # Pools take no work once the main thread has ended.
            self._compiling |= {one: pool.submit(self.build_anew, one) for one in decisions if one.compiles}

    def wait_for_compiles(self) -> None:
        wait(self._compiling.values())

    def try_build(self, decision: Decision) -> Selection | None:
        """Return the decision built, or None if it cannot be built within the workspace limit."""
        return self._compiling[decision].result() if decision in self._compiling else self.build_anew(decision)

    def build_anew(self, decision: Decision) -> Selection | None:
        """Like `try_build`, but ignore a build that was started ahead, whose helpers may have changed since."""
        try:
            selection = self._already_built.get(decision) or self._build(decision)
        except DeclinedError as reason:
            self.declined.setdefault(decision.engine, f"{decision.name}: {reason}")
            return None
        if selection.executable.workspace_bytes > self.request.workspace_limit:
            self._over_limit = True
            self.declined.setdefault(
                decision.engine,
                f"{decision.name} needs {format_size(selection.executable.workspace_bytes)} of workspace, "
                f"over the limit of {format_size(self.request.workspace_limit)}",
            )
            return None
        return selection

    def _build(self, decision: Decision) -> Selection:
        helpers: list[Helper] = []
        # An executable may keep `plan_helper`, so that must not refer to this list and the losers that it holds.
        request = replace(self.request, plan_helper=partial(_plan_helper, self._select_helper, helpers))
        executable = build_decision(self.problem, decision, request)
        # The cost model will make the same choices again, so only the other choices need to be saved.
        worth_saving = {
            store_keys.problem_digest(helper.selection.problem): helper.selection.decision
            for helper in helpers
            if helper.selection.basis != BY_ESTIMATE
        }
        saved = SavedDecision(decision.engine.value, decision.name, worth_saving)
        return Selection(self.problem, saved, executable, decision.seconds, BY_ESTIMATE, {}, helpers=helpers)

    def build_first(self) -> Selection:
        """Build the first decision that can be built, asking the remaining engines if that is needed."""
        decisions = self.decisions
        while True:
            for decision in sorted(decisions, key=lambda decision: decision.needs_timing):
                if selection := self.try_build(decision):
                    return selection
            if not self.unasked:
                raise self._refusal()
            decisions = self._ask_next_engine()

    def reasons(self, ran: Iterable[SavedDecision]) -> dict[str, str]:
        """Return why each engine declined, leaving out the engines of the decisions that `ran`."""
        engines = {decision.engine for decision in ran}
        return {engine.value: reason for engine, reason in self.declined.items() if engine not in engines}

    def _refusal(self) -> TensorOpsError:
        reasons = "; ".join(f"{engine} declined: {reason}" for engine, reason in self.declined.items())
        return OutOfMemoryError(reasons) if self._over_limit else InvalidValueError(reasons)


def _plan_helper(
    select: SelectHelper, helpers: list[Helper], problem: Problem, purpose: str, engine: Engine | None = None
) -> Executable:
    selection = select(problem, engine)
    if not any(helper.selection is selection for helper in helpers):
        helpers.append(Helper(purpose, engine, selection))
    return selection.executable
