"""Collecting candidates from the engines."""

from collections.abc import Iterable
from concurrent.futures import Executor, Future, wait
from contextlib import suppress
from functools import cache
from types import ModuleType

from tensorops.base.errors import InvalidValueError, OutOfMemoryError, TensorOpsError
from tensorops.base.forking import import_module
from tensorops.base.options import Engine
from tensorops.base.sizes import format_size
from tensorops.engines.candidate import Candidate, DeclinedError, Request
from tensorops.problem.problem import Problem
from tensorops.runtime.device import import_gpu_module
from tensorops.runtime.executable import Executable


@cache
def engine_module(engine: Engine) -> ModuleType:
    name = f"tensorops.engines.{engine}"
    return import_module(name) if engine is Engine.CPU else import_gpu_module(name)


def engines_for(request: Request) -> list[Engine]:
    required = request.options.required_engine
    return [engine for engine in Engine if engine.serves(request.device.name) and required in (None, engine)]


class Offers:
    """The candidates for one problem, best estimate first, and why any engine declined."""

    def __init__(self, problem: Problem, request: Request, hurried: bool = False, only: Engine | None = None) -> None:
        """If `hurried`, an engine that always compiles is asked only when the others have nothing."""
        self.problem, self.request = problem, request
        self.candidates: list[Candidate] = []
        self.declined: dict[Engine, str] = {}
        self._over_limit = False
        self._ahead: dict[Candidate, Future[Executable | None]] = {}
        self.unasked = [only] if only else engines_for(request)
        while self.unasked:
            if hurried and self.unasked[0] is Engine.KERNELS and any(not c.compiles for c in self.candidates):
                break
            self._ask_next()
        self.candidates.sort(key=lambda candidate: (hurried and candidate.compiles, candidate.seconds))
        # The first is the one that runs untimed, and the only one that is timed whatever the budget.
        if trusted := next((candidate for candidate in self.candidates if not candidate.needs_timing), None):
            self.candidates.sort(key=lambda candidate: candidate is not trusted)

    def _ask_next(self) -> list[Candidate]:
        engine = self.unasked.pop(0)
        try:
            offered: list[Candidate] = engine_module(engine).candidates(self.problem, self.request)
        except DeclinedError as reason:
            self.declined[engine], offered = str(reason), []
        self.candidates += offered
        return sorted(offered, key=lambda candidate: candidate.seconds)

    def build_ahead(self, candidates: Iterable[Candidate], pool: Executor) -> None:
        """Start on those that compile."""
        with suppress(RuntimeError):  # Pools take no work once the main thread has ended.
            self._ahead |= {one: pool.submit(self._build, one) for one in candidates if one.compiles}

    def wait_for_builds(self) -> None:
        wait(self._ahead.values())

    def try_build(self, candidate: Candidate) -> Executable | None:
        return self._ahead[candidate].result() if candidate in self._ahead else self._build(candidate)

    def _build(self, candidate: Candidate) -> Executable | None:
        try:
            with self.request.device.active():
                executable = candidate.build()
        except DeclinedError as reason:
            self.declined.setdefault(candidate.engine, f"{candidate.name}: {reason}")
            return None
        if executable.workspace_bytes > self.request.workspace_limit:
            self._over_limit = True
            self.declined.setdefault(
                candidate.engine,
                f"{candidate.name} needs {format_size(executable.workspace_bytes)} of workspace, "
                f"over the limit of {format_size(self.request.workspace_limit)}",
            )
            return None
        return executable

    def build_first(self) -> tuple[Candidate, Executable]:
        candidates = self.candidates
        while True:
            for candidate in sorted(candidates, key=lambda candidate: candidate.needs_timing):
                if (executable := self.try_build(candidate)) is not None:
                    return candidate, executable
            if not self.unasked:
                raise self._refusal()
            candidates = self._ask_next()

    def _refusal(self) -> TensorOpsError:
        reasons = "; ".join(f"{engine} declined: {reason}" for engine, reason in self.declined.items())
        return OutOfMemoryError(reasons) if self._over_limit else InvalidValueError(reasons)
