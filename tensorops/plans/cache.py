"""The plans of one operation: the first, which is tuned, and a few for other layouts."""

import math
import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace

from tensorops.base.errors import ClosedError, DeviceError, OutOfMemoryError, TensorOpsError
from tensorops.base.forking import cached_property, new_lock, thread_pool
from tensorops.base.options import Autotune, Workspace
from tensorops.base.printing import printable_logger
from tensorops.compiler.constants import Constants
from tensorops.compiler.pipeline import Plan, compile_plan
from tensorops.compiler.target import CallSignature, Target
from tensorops.engines.decision import Request
from tensorops.ir.computation import Computation
from tensorops.paths.optimize import Finder, checked_path
from tensorops.paths.tree import Path
from tensorops.plans.explanation import Subject, contraction_subject
from tensorops.plans.observing import observed
from tensorops.plans.operation_spec import OperationSpec
from tensorops.plans.path_choice import PathChooser
from tensorops.runtime.activity import Activity
from tensorops.runtime.device import Device
from tensorops.tuning.planner import workspace_limit
from tensorops.tuning.store import SavedDecision

logger = printable_logger(__name__)

_LAYOUTS_KEPT = 8
_SHORTCUTS_KEPT = 64


@dataclass(slots=True)
class CachedPlan:
    """A plan, the signature that it serves, and the number of calls left before it is tuned."""

    signature: CallSignature
    plan: Plan
    calls_until_tuning: float = math.inf


class PlanCache:
    """Compiles a plan for each `CallSignature`, and replaces it once it has run long enough to be worth tuning."""

    def __init__(self, spec: OperationSpec, device: Device, activity: Activity, path: Path | None = None) -> None:
        self.constants: Constants | None = None
        self.shortcuts: dict[Hashable, CachedPlan] = {}
        """The plans, keyed by the raw layouts of calls that passed the checks. Calls read this without the lock."""
        self.first: CachedPlan | None = None
        self.last_used: CachedPlan | None = None
        self.promotion: Future[None] | None = None
        self._spec, self._expression, self._device = spec, spec.expression, device
        self._activity, self._path = activity, path
        self.path_is_hurried = spec.finder is Finder.AUTO
        """Whether tuning in the background may look for a better path."""
        self._by_signature: dict[CallSignature, CachedPlan] = {}
        self._lock = new_lock()

    @cached_property
    def request(self) -> Request:
        """It is made late, since an operation that is only the model for generic plans need not ask about memory."""
        return Request(self._device, self._spec.options, workspace_limit(self._spec.options, self._device))

    @cached_property
    def paths(self) -> PathChooser:
        return PathChooser(self._spec, self.request)

    @property
    def path(self) -> Path:
        with self._lock:
            if self._path is None:
                with self.request.device.active():
                    self._path = self.paths.find_path()
            return self._path

    def start_from(self, path: Path | None) -> None:
        """Take a path that has been searched already, unless there is one."""
        with self._lock:
            self._path = self._path or path

    def plan_for(self, signature: CallSignature, capturing: bool, shortcut: Hashable = None) -> CachedPlan:
        with self._lock:
            cached = self._by_signature.get(signature)
            if cached is None:
                _refuse_capture(capturing)
                cached = self._add(signature)
            elif cached.calls_until_tuning < 0 and not capturing:
                logger.info("%s has run long enough to be worth tuning", self._expression)
                cached.calls_until_tuning = math.inf
                with suppress(RuntimeError):  # Pools take no work once the main thread has ended.
                    # One thread, so that tunings do not spoil each other's timings.
                    self.promotion = thread_pool("tuner", 1).submit(self._promote, cached)
            if shortcut is not None:
                if len(self.shortcuts) >= _SHORTCUTS_KEPT:
                    self.shortcuts.clear()
                self.shortcuts[shortcut] = cached
            self.last_used = cached
            return cached

    def _promote(self, cached: CachedPlan) -> None:
        """Tune `cached` on the tuner's thread, while calls carry on with its current plan. `close` waits for this."""
        try:
            self._activity.call(self._tune, cached)
        except ClosedError:
            pass
        except TensorOpsError as error:
            logger.warning("%s could not be tuned: %s", self._expression, error)

    def _tune(self, cached: CachedPlan) -> None:
        def is_wanted() -> bool:
            in_use = self._by_signature.get(cached.signature) is cached and not self._activity.closed
            return in_use and threading.main_thread().is_alive()

        if not is_wanted():
            return
        self.request.device.prepare_thread()
        with self.request.device.active():
            path = self.paths.find_path(timed=True) if self.path_is_hurried else self._path
        if is_wanted():
            plan = self._plan(
                cached.signature, timed=True, path=path, request=replace(self.request, in_background=True)
            )
            with self._lock:
                if is_wanted():  # `load_plan` may have replaced every plan meanwhile, and its path must stay.
                    cached.plan, self._path, self.path_is_hurried = plan, path, False

    def tuned_plan(self, signature: CallSignature) -> Plan:
        """Search and time in the background, for a caller that keeps the plan itself."""
        request = replace(self.request, in_background=True)
        return self._plan(signature, timed=True, path=self.paths.find_path(timed=True), request=request)

    def replan_with_less_memory(self, cached: CachedPlan) -> bool:
        """Replace a plan whose workspace does not fit with a leaner one, and return whether there was one."""
        options = replace(self.request.options, workspace=Workspace.MIN, autotune=Autotune.NONE)
        if options.deterministic:
            return False
        self.paths.forget_free_memory()
        lean = self._plan(
            cached.signature, False, path=cached.plan.path, request=replace(self.request, options=options)
        )
        if lean.executable.workspace_bytes >= cached.plan.executable.workspace_bytes:
            return False
        logger.warning("%s takes a plan with less workspace, as memory is short", self._expression)
        cached.plan, cached.calls_until_tuning = lean, math.inf
        return True

    def checked_path(self, steps: Sequence[Sequence[int]]) -> Path:
        """Check the path of a plan file, or raise ValueError."""
        spec, whole = self._spec, tuple(range(len(self._spec.operands)))
        # One step of all the operands stays whole, as that is how a map may run.
        if list(map(tuple, steps)) == [whole] and spec.optimize is None:
            return (whole,)
        path = checked_path(steps, len(whole))
        return (whole,) if spec.optimize is None and spec.finder is None else path

    def subject_of(self, plan: Plan) -> Subject:
        return contraction_subject(self._spec, plan)

    def restart(self, path: Path, decisions: Sequence[SavedDecision], capturing: bool) -> CachedPlan:
        """Replace all the plans with one that follows `path` and, where they apply, `decisions`."""
        _refuse_capture(capturing)
        with self._lock:
            signature = self._spec.signature
            plan = self._plan(signature, self._spec.options.autotune is Autotune.MEASURE, decisions, path)
            self.clear()
            self._path, self.path_is_hurried = path, False
            self._by_signature[signature] = self.first = self.last_used = cached = CachedPlan(signature, plan)
            return cached

    def clear(self) -> None:
        with self._lock:
            self.shortcuts.clear()
            self._by_signature.clear()
            self.first = self.last_used = None

    def _add(self, signature: CallSignature) -> CachedPlan:
        autotune, first = self._spec.options.autotune, self.first
        if first is None:
            plan = self._plan(signature, timed=autotune is Autotune.MEASURE)
        elif self._strides(signature) == self._strides(first.signature):
            plan = self._plan(signature, timed=False, given=first.plan.decisions)
        else:
            logger.info("%s is planned again for other strides: %s", self._expression, self._strides(signature))
            plan = self._plan(signature, timed=autotune is Autotune.MEASURE and signature == self._spec.signature)
        if first is not None and _alignments(signature) != _alignments(first.signature):
            logger.info("%s is planned again for another alignment", self._expression)
        cached = self._by_signature[signature] = CachedPlan(signature, plan)
        if autotune is Autotune.INCREMENTAL:
            cached.calls_until_tuning = _calls_worth_tuning(plan, self._spec.options.tune_seconds)
        self.first = first or cached
        if len(self._by_signature) > _LAYOUTS_KEPT:
            del self._by_signature[list(self._by_signature)[1]]
            self.shortcuts.clear()
        return cached

    def computation_for(self, signature: CallSignature) -> tuple[Computation, Target]:
        """What the compiler is given for a call."""
        spec, constants = self._spec, self.constants.layouts if self.constants else {}
        computation = spec.computation(
            addend=signature.inputs[-1] if len(signature.inputs) > len(spec.variables) else None
        )
        return computation, Target(spec.equation.extents, signature, spec.options, self.paths.cost_model, constants)

    def _strides(self, signature: CallSignature) -> list[tuple[int, ...]]:
        return [layout.strides for layout in (*signature.inputs[: len(self._spec.variables)], signature.result)]

    def _plan(
        self,
        signature: CallSignature,
        timed: bool,
        given: Sequence[SavedDecision] = (),
        path: Path | None = None,
        request: Request | None = None,
    ) -> Plan:
        def make() -> Plan:
            return self._compile(signature, path or self.path, request or self.request, timed, given)

        try:
            return observed(self._expression, make)
        except OutOfMemoryError:
            self.paths.forget_free_memory()  # There may be more at the next attempt.
            raise

    def _compile(
        self, signature: CallSignature, path: Path, request: Request, timed: bool, given: Sequence[SavedDecision]
    ) -> Plan:
        return compile_plan(
            *self.computation_for(signature),
            path,
            self.paths.memory_limit,
            request,
            sliced=self.paths.sliced,
            constants=self.constants,
            timed=timed,
            given=given,
        )


def _refuse_capture(capturing: bool) -> None:
    if capturing:
        raise DeviceError("planning cannot be captured in a CUDA graph: call bind() before the capture")


def _alignments(signature: CallSignature) -> int:
    return min(layout.alignment for layout in (*signature.inputs, signature.result))


def _calls_worth_tuning(plan: Plan, tune_seconds: float) -> float:
    """How many calls cost as much time as tuning would."""
    costs = {
        selection.problem: selection.tuning_seconds
        for _, selection in plan.steps
        if selection.tuning_seconds < math.inf
    }
    if not costs:
        return math.inf
    seconds = sum(selection.seconds for _, selection in plan.steps) * plan.schedule.slices
    return min(sum(costs.values()), tune_seconds) / seconds
