"""The plans of one operation: the first, which is tuned, and a few for other layouts."""

import math
import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace

from tensorops.engines.candidate import Request
from tensorops.network.paths import Finder
from tensorops.network.plan import Plan, make_plan
from tensorops.network.schedule import Signature
from tensorops.network.tree import Path
from tensorops.operations.drafter import Drafter
from tensorops.operations.observing import observed
from tensorops.operations.statement import Statement
from tensorops.planning.planner import workspace_limit
from tensorops.planning.store import Decision
from tensorops.problem.errors import ClosedError, DeviceError, OutOfMemoryError, TensorOpsError
from tensorops.problem.forking import new_lock, thread_pool
from tensorops.problem.options import Autotune, Workspace
from tensorops.problem.printing import printable_logger
from tensorops.runtime.activity import Activity
from tensorops.runtime.device import Device

logger = printable_logger(__name__)

_LAYOUTS_KEPT = 8
_SHORTCUTS_KEPT = 64


@dataclass(slots=True)
class Page:
    signature: Signature
    plan: Plan
    calls_until_tuning: float = math.inf


class PlanBook:
    def __init__(self, statement: Statement, device: Device, activity: Activity, path: Path | None = None) -> None:
        self.request = Request(device, statement.options, workspace_limit(statement.options, device))
        self.drafter = Drafter(statement, self.request)
        self.shortcuts: dict[Hashable, Page] = {}
        """Pages by the raw layouts of calls that have been checked. Read without the lock."""
        self.first: Page | None = None
        self.last_used: Page | None = None
        self.promotion: Future[None] | None = None
        self._statement, self._expression = statement, statement.expression
        self._activity, self._path = activity, path
        self.path_is_hurried = statement.optimize is Finder.AUTO
        """Whether tuning in the background may look for a better path."""
        self._pages: dict[Signature, Page] = {}
        self._lock = new_lock()

    @property
    def path(self) -> Path:
        with self._lock:
            if self._path is None:
                with self.request.device.active():
                    self._path = self.drafter.find_path()
            return self._path

    def page_for(self, signature: Signature, capturing: bool, shortcut: Hashable = None) -> Page:
        with self._lock:
            page = self._pages.get(signature)
            if page is None:
                _refuse_capture(capturing)
                page = self._add(signature)
            elif page.calls_until_tuning < 0 and not capturing:
                logger.info("%s has run long enough to be worth tuning", self._expression)
                page.calls_until_tuning = math.inf
                with suppress(RuntimeError):  # Pools take no work once the main thread has ended.
                    # One thread, so that tunings do not spoil each other's timings.
                    self.promotion = thread_pool("tuner", 1).submit(self._promote, page)
            if shortcut is not None:
                if len(self.shortcuts) >= _SHORTCUTS_KEPT:
                    self.shortcuts.clear()
                self.shortcuts[shortcut] = page
            self.last_used = page
            return page

    def _promote(self, page: Page) -> None:
        """Runs on the tuner's thread, while calls carry on with the first plan. `close` waits for it."""
        try:
            self._activity.call(self._tune, page)
        except ClosedError:
            pass
        except TensorOpsError as error:
            logger.warning("%s could not be tuned: %s", self._expression, error)

    def _tune(self, page: Page) -> None:
        def is_wanted() -> bool:
            in_use = self._pages.get(page.signature) is page and not self._activity.closed
            return in_use and threading.main_thread().is_alive()

        if not is_wanted():
            return
        self.request.device.prepare_thread()
        with self.request.device.active():
            path = self.drafter.find_path(timed=True) if self.path_is_hurried else self._path
        if is_wanted():
            plan = self._plan(page.signature, timed=True, path=path)
            with self._lock:
                if is_wanted():  # `load_plan` may have replaced every plan meanwhile, and its path must stay.
                    page.plan, self._path, self.path_is_hurried = plan, path, False

    def economise(self, page: Page) -> bool:
        """Called when a plan's workspace is not free. Replace it with a leaner one, if there is one."""
        options = replace(self.request.options, workspace=Workspace.MIN, autotune=Autotune.NONE)
        if options.deterministic:
            return False
        self.drafter.forget_free_memory()
        draft = self.drafter.draft(page.signature, page.plan.schedule.path)
        with self.request.device.active():
            lean = observed(self._expression, lambda: make_plan(draft, replace(self.request, options=options), False))
        if lean.executable.workspace_bytes >= page.plan.executable.workspace_bytes:
            return False
        logger.warning("%s takes a plan with less workspace, as memory is short", self._expression)
        page.plan, page.calls_until_tuning = lean, math.inf
        return True

    def restart(self, path: Path, decisions: Sequence[Decision], capturing: bool) -> Page:
        """Drop every plan for one that follows `path` and, where they apply, `decisions`."""
        _refuse_capture(capturing)
        with self._lock:
            signature, optimize = self._statement.signature, self._statement.optimize
            path = self.path if optimize is None else path
            plan = self._plan(signature, self._statement.options.autotune is Autotune.MEASURE, decisions, path)
            self.clear()
            self._path, self.path_is_hurried = path, False
            self._pages[signature] = self.first = self.last_used = page = Page(signature, plan)
            return page

    def clear(self) -> None:
        with self._lock:
            self.shortcuts.clear()
            self._pages.clear()
            self.first = self.last_used = None

    def _add(self, signature: Signature) -> Page:
        autotune, first = self._statement.options.autotune, self.first
        if first is None:
            plan = self._plan(signature, timed=autotune is Autotune.MEASURE)
        elif self._strides(signature) == self._strides(first.signature):
            plan = self._plan(signature, timed=False, given=first.plan.decisions)
        else:
            logger.info("%s is planned again for other strides: %s", self._expression, self._strides(signature))
            plan = self._plan(signature, timed=autotune is Autotune.MEASURE and signature == self._statement.signature)
        if first is not None and _alignments(signature) != _alignments(first.signature):
            logger.info("%s is planned again for another alignment", self._expression)
        page = self._pages[signature] = Page(signature, plan)
        if autotune is Autotune.INCREMENTAL:
            page.calls_until_tuning = _calls_worth_tuning(plan, self._statement.options.tune_seconds)
        self.first = first or page
        if len(self._pages) > _LAYOUTS_KEPT:
            del self._pages[list(self._pages)[1]]
            self.shortcuts.clear()
        return page

    def _strides(self, signature: Signature) -> list[tuple[int, ...]]:
        return [layout.strides for layout in (*signature.inputs[: len(self._statement.variables)], signature.result)]

    def _plan(
        self, signature: Signature, timed: bool, given: Sequence[Decision] = (), path: Path | None = None
    ) -> Plan:
        def make() -> Plan:
            draft = self.drafter.draft(signature, path or self.path)
            with self.request.device.active():
                return make_plan(draft, self.request, timed, given)

        try:
            return observed(self._expression, make)
        except OutOfMemoryError:
            self.drafter.forget_free_memory()  # There may be more at the next attempt.
            raise


def _refuse_capture(capturing: bool) -> None:
    if capturing:
        raise DeviceError("planning cannot be captured in a CUDA graph: call bind() before the capture")


def _alignments(signature: Signature) -> int:
    return min(layout.alignment for layout in (*signature.inputs, signature.result))


def _calls_worth_tuning(plan: Plan, tune_seconds: float) -> float:
    """How many calls cost as much time as tuning would."""
    costs = {choice.problem: choice.tuning_seconds for _, choice in plan.steps if choice.tuning_seconds < math.inf}
    if not costs:
        return math.inf
    seconds = sum(choice.seconds for _, choice in plan.steps) * plan.schedule.slicing.count
    return min(sum(costs.values()), tune_seconds) / seconds
