"""A program's plans. Where a contraction has its path, a program has the choices of its factorisation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.base.errors import OutOfMemoryError
from tensorops.base.forking import cached_property
from tensorops.base.options import Autotune
from tensorops.compiler.pipeline import Plan, plan_for
from tensorops.compiler.programs.factorisation import StaleChoicesError
from tensorops.compiler.programs.pipeline import Equations, factored, program_schedule
from tensorops.compiler.programs.scalars import WithScalars, bytes_for_scalars
from tensorops.compiler.target import CallSignature, Target
from tensorops.engines.cpu_costs import SMALLEST_THREADED_GEMM
from tensorops.engines.decision import Request
from tensorops.paths import exhaustive
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.optimize import Finder
from tensorops.paths.search import find_path
from tensorops.paths.slicing import Slicing, SlicingEstimate
from tensorops.paths.tree import Network, Path, Tree
from tensorops.plans.cache import PlanCache
from tensorops.plans.equations import program_subject
from tensorops.plans.explanation import Subject
from tensorops.plans.path_choice import memory_limit_for, search_budget
from tensorops.plans.program_spec import ProgramSpec
from tensorops.runtime.device import Device
from tensorops.tuning.store import SavedDecision

_PROHIBITIVE_SLICE_SECONDS = 1e3
"""At this cost for a slice, the quickest path is the one with the fewest."""


class FactorisationChooser:
    """Decides one program's memory limit and factorisation, as a `PathChooser` does for a contraction."""

    def __init__(self, spec: ProgramSpec, device: Device) -> None:
        self._spec, self._device = spec, device
        self._last: Equations | None = None
        self._search_needs_slices = self._avoids_slices = False
        types = [node.result.dtype for node in spec.traced.nodes if dtypes.is_inexact(node.result.dtype)]
        self.dtype = max(dict.fromkeys(types), key=types.count, default=dtypes.FLOAT64)
        self.cost_model = PathCostModel.of(device, self.dtype)

    @cached_property
    def memory_limit(self) -> float:
        spec = self._spec
        return memory_limit_for(spec.memory_limit, spec.options, self._device, spec.new_results)

    def forget_free_memory(self) -> None:
        vars(self).pop("memory_limit", None)

    def find_path(self) -> Path:
        return self.equations(None).choices

    def equations(self, choices: Path | None) -> Equations:
        """Follow the choices, or search if there are none."""
        spec, last = self._spec, self._last
        if last is None or last.choices != choices:
            self._last = last = factored(
                spec.traced, spec.table, self._device, spec.options.precision, self.path_of, choices
            )
        return last

    def path_of(self, network: Network, dtype: DType) -> Path:
        options, cost_model = self._spec.options, PathCostModel.of(self._device, dtype)
        if len(network.terms) <= exhaustive.MOST_OPERANDS:
            return exhaustive.quickest_path(network, cost_model)
        budget = search_budget(options, hurried=options.autotune is Autotune.INCREMENTAL)
        if self._avoids_slices:
            cost_model = cost_model._replace(slice=_PROHIBITIVE_SLICE_SECONDS)
            budget = replace(budget, extended_seconds=0)
        path = find_path(network, Finder.AUTO, cost_model, self.memory_limit, budget, None)
        whole = SlicingEstimate(Tree(network, path), Slicing(network), cost_model)
        self._search_needs_slices |= whole.peak > self.memory_limit
        return path

    def leaner_path(self) -> Path | None:
        """Search once more, for the fewest slices. A program cannot always make the cuts that a contraction would."""
        if self._avoids_slices or not self._search_needs_slices:
            return None
        self._avoids_slices = True
        return self.find_path()


class ProgramPlans(PlanCache):
    _spec: Any

    @cached_property
    def paths(self) -> FactorisationChooser:  # type: ignore[override]
        return FactorisationChooser(self._spec, self._device)

    def checked_path(self, steps: Sequence[Sequence[int]]) -> Path:
        choices = tuple(map(tuple, steps))
        try:
            if self.paths.equations(choices).choices == choices:
                return choices
        except StaleChoicesError:
            pass
        raise ValueError("its factorisation does not fit the function")

    def subject_of(self, plan: Plan) -> Subject:
        return program_subject(self._spec, self.paths.equations(plan.path), plan, self.paths.dtype)

    def _compile(
        self, signature: CallSignature, path: Path, request: Request, timed: bool, given: Sequence[SavedDecision]
    ) -> Plan:
        spec, equations = self._spec, self.paths.equations(path)
        limit = self.paths.memory_limit - bytes_for_scalars(len(spec.scalars))
        constants = self.constants.layouts if self.constants else {}
        target = Target(tuple(equations.table.extents), signature, spec.options, self.paths.cost_model, constants)
        try:
            schedule = program_schedule(equations, target, self._device, limit)
        except OutOfMemoryError:
            if path != self._path or (leaner := self.paths.leaner_path()) is None:
                raise
            self._path = leaner
            return self._compile(signature, leaner, request, timed, ())
        staged = sum(step.inputs[0].buffer.nbytes for step in schedule.unstaging)
        products = [step.problem for step in schedule.steps if len(step.problem.summed_factors) == 2]
        request = replace(request, among_products=any(one.flops >= 2 * SMALLEST_THREADED_GEMM for one in products))
        request = replace(request, races_libraries=spec.memory_limit is None)  # Timing takes memory of its own.
        plan = plan_for(schedule, path, limit - staged, request, self.constants, timed, given)
        return (
            replace(plan, executable=WithScalars(plan.executable, len(spec.scalars), request)) if spec.scalars else plan
        )
