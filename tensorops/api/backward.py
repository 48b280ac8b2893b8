"""Planning and running a contraction's backward pass, as one network with a result for each gradient."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tensorops.api.lifecycle import Operation
from tensorops.base.errors import InvalidValueError, OutOfMemoryError
from tensorops.base.layout import Layout
from tensorops.compiler import pipeline
from tensorops.compiler.pipeline import Plan
from tensorops.ir.computation import Computation
from tensorops.paths.slicing import Slicing
from tensorops.plans.cache import CachedPlan, PlanCache
from tensorops.runtime.activity import Activity
from tensorops.runtime.arrays import Call

_SELECTIONS_KEPT = 16

Zero = Callable[[list[Any]], object]
"""Fills arrays with zeros on their library's current stream."""


class BackwardPlans:
    """The plans of a contraction's backward pass. They share its path and constants, and may outlive it."""

    def __init__(self, operation: Operation) -> None:
        self._spec, self._device = operation._spec, operation._device
        self._activity = operation._activity.backward = operation._activity.backward or Activity()
        self.path, self.constants = operation._plans.path, operation._plans.constants
        self._path_is_hurried = operation._plans.path_is_hurried
        self._caches: dict[tuple[int, ...], PlanCache] = {}

    def run(self, tensors: Sequence[Any], alpha: Any, wanted: tuple[int, ...], zero: Zero) -> list[Any]:
        """The gradients of the `wanted` operands. `tensors` are those of the call, and then the result's gradient."""
        return self._activity.call(self._run, tensors, alpha, wanted, zero)

    def _run(self, tensors: Sequence[Any], alpha: Any, wanted: tuple[int, ...], zero: Zero) -> list[Any]:
        plans, call = self._caches.get(wanted) or self._new_cache(wanted), Call(tensors)
        cached = plans.shortcuts.get(call.layouts)
        if cached is None or cached.calls_until_tuning < 0:
            cached = self._plan_for(plans, call, wanted)
        cached.calls_until_tuning -= 1
        try:
            return self._launch(cached.plan, call, alpha, zero)
        except OutOfMemoryError:
            if not (call.has_result and plans.replan_with_less_memory(cached)):
                raise
        call = Call(tensors)  # Dropping the old call frees the first attempt's gradients.
        return self._launch(cached.plan, call, alpha, zero)

    def computation(self, wanted: tuple[int, ...]) -> Computation:
        """The same backward pass without slices or folded constants, for a caller that runs its nodes one by one."""
        plans = self._caches.get(wanted) or self._new_cache(wanted)
        forward, target = plans.computation_for(self._spec.signature._replace(wanted=wanted))
        # The cost models need extents above zero, and the nodes do not depend on them.
        target = replace(target, extents=tuple(extent or 2 for extent in target.extents))
        tree = pipeline.tree_of(forward, target, self.path)
        return pipeline.rewrite(forward, target, tree, Slicing(tree.network))

    def _new_cache(self, wanted: tuple[int, ...]) -> PlanCache:
        if len(self._caches) >= _SELECTIONS_KEPT:
            self._caches.clear()
        plans = PlanCache(self._spec, self._device, self._activity, self.path)
        plans.constants, plans.path_is_hurried = self.constants, self._path_is_hurried
        return self._caches.setdefault(wanted, plans)

    def _plan_for(self, plans: PlanCache, call: Call, wanted: tuple[int, ...]) -> CachedPlan:
        """Check the shapes again, since autograd does not notice if a tensor's `data` has been swapped."""
        spec, (*inputs, gradient) = self._spec, (Layout(*fields) for fields in call.layouts)
        if gradient.shape != (shape := spec.result_shape):
            raise InvalidValueError(f"the gradient has shape {gradient.shape}, but the result has shape {shape}")
        checked = spec.signature_of(inputs, None)
        signature = checked._replace(result=spec.placed(gradient, "the gradient"), wanted=wanted)
        return plans.plan_for(signature, self._device.is_capturing(call, None), call.layouts)

    def _launch(self, plan: Plan, call: Call, alpha: Any, zero: Zero) -> list[Any]:
        schedule = plan.schedule
        call.scalars = (alpha,)
        gradients = call.allocate_results([view.layout for view in schedule.outputs])
        if schedule.loop:
            zero(gradients)
        self._device.run(plan.executable, call, None, self._spec.options.blocking, self._activity)
        return gradients
