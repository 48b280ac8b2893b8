"""The last stage of the functions' cache: a generic plan bound to one exact signature, until that proves hot."""

import math
import time
from collections.abc import Sequence

from tensorops.base.layout import HOST
from tensorops.compiler.generic_plan import GenericPlan, Unplanned
from tensorops.engines.decision import DeclinedError
from tensorops.plans import hot_calls
from tensorops.plans.size_class import Anchor, SizeClass
from tensorops.problem.generic import Sizes
from tensorops.runtime.arrays import LayoutFields
from tensorops.runtime.executable import Executable

_FIRST_REVIEW, _MOST_BETWEEN_REVIEWS, _SECONDS_BETWEEN_REVIEWS = 4, 128, 0.02
_LONGEST_SECONDS, _MOST_AVOIDABLE_SECONDS = 1.0, 0.02
"""A call that would take longer, or lose more than this, gets an exact plan at once."""
_HOST_PLANNING_SECONDS = 3e-3
"""The CPU compiles nothing, so there it is enough to lose what planning a node takes."""
_SMALL_SECONDS = 20e-6
_SMALL_BYTES, _MOST_BYTES, _SHARE_OF_MEMORY = 2**28, 2**31, 1 / 32
"""Generic plans never slice or tile, so the temporary and the new tensors of a call must be small beside the device."""
_HOT_SECONDS, _HOT_CLASS_SECONDS = 0.4, 0.8
"""Tuning starts once it might have saved this much, which is about what it costs."""
_STEADY_SECONDS, _STEADY_HOT_SECONDS = 0.5, 0.01
"""A program that has shown no new signature for a while is in a loop and likely to stay there, so less will do."""
_LEAST_GAIN = 0.1
"""Estimates are rough, so tuning may save this share of a call even if its estimate is at the floor."""


class GenericCall:
    """Counts its calls in `calls_until_review`, which the caller lowers. It calls `review` when that is negative."""

    __slots__ = (
        "__weakref__",
        "_heat",
        "_interval",
        "_plan",
        "calls_until_review",
        "executable",
        "extents",
        "is_provisional",
        "layouts",
        "size_class",
    )

    _last_new = 0.0
    """When any thread last met a new signature."""

    def __init__(self, size_class: SizeClass, extents: tuple[int, ...], layouts: Sequence[LayoutFields]) -> None:
        """`layouts` are those of the class's arguments."""
        self.size_class, self.extents, self.layouts = size_class, extents, layouts
        self.executable: Executable | None = None
        """None if only an exact plan will do."""
        self.calls_until_review: float = _FIRST_REVIEW
        self._plan: GenericPlan | Unplanned | None = None
        self._interval, self._heat, GenericCall._last_new = _FIRST_REVIEW, 0.0, time.monotonic()
        sizes = self.sizes()
        self._follow(size_class.anchor_for(extents, sizes, 1), sizes, 1)

    def sizes(self) -> Sizes:
        return Sizes(self.size_class.pattern.modes, self.extents, self.size_class.terms, self.layouts)

    def _follow(self, anchor: Anchor, sizes: Sizes, calls: int) -> float:
        """Take the anchor's plan, and count these `calls` towards its tuning. Return what tuning might save a call."""
        self.is_provisional = bool(anchor.awaited)
        """Whether a kernel is being compiled that will change the plan, so that this call is not worth keeping."""
        if (plan := anchor.plan) is None:
            return 0
        seconds = plan.seconds(sizes)
        if plan is not self._plan:
            try:
                self._bind(plan, sizes, seconds)
            except DeclinedError:
                return self._follow(self.size_class.plan_anew(self.extents, sizes), sizes, calls)
        if seconds < plan.overhead or self.executable is None:
            return 0  # The host is the limit, and an exact plan's launches cost it as much.
        gain = seconds * max(_LEAST_GAIN, 1 - plan.efficiency / self.size_class.template.gain_over_blas)
        anchor.heat += calls * gain
        if anchor.heat > _HOT_CLASS_SECONDS:
            anchor.heat = -math.inf
            hot_calls.tune_class(self.size_class, anchor, sizes)
        return gain

    def _bind(self, plan: GenericPlan | Unplanned, sizes: Sizes, seconds: float) -> None:
        """Bind the plan, unless the call is too large for a generic one."""
        slot_bytes = plan.slot_bytes(sizes)
        if seconds > _SMALL_SECONDS:
            nbytes = sum(slot_bytes) + sum([sizes[output.modes] * output.dtype.itemsize for output in plan.outputs])
            memory = self.size_class.template.device.total_memory if nbytes > _SMALL_BYTES else math.inf
            if nbytes >= min(_MOST_BYTES, _SHARE_OF_MEMORY * memory) or seconds > _LONGEST_SECONDS:
                return
            on_host = self.size_class.template.device.name == HOST
            allowed = _HOST_PLANNING_SECONDS * len(plan.nodes) if on_host else _MOST_AVOIDABLE_SECONDS
            if seconds * (1 - plan.efficiency) > allowed:
                return
        self.executable, self._plan = plan.bind(sizes, slot_bytes), plan

    def review(self) -> None:
        """Take a better plan of the class if there is one by now, and have the signature tuned if it is hot."""
        calls, sizes, template = self._interval, self.sizes(), self.size_class.template
        self.calls_until_review = calls  # Other threads need not do the same meanwhile.
        gain = self._follow(self.size_class.anchor_for(self.extents, sizes, calls), sizes, calls)
        self._heat += calls * gain
        is_steady = template.device.name != HOST and time.monotonic() - GenericCall._last_new > _STEADY_SECONDS
        if self._heat > (_STEADY_HOT_SECONDS if is_steady else _HOT_SECONDS):
            self.calls_until_review = math.inf
            hot_calls.specialise(self)
        else:
            most = min(2 * calls, _MOST_BETWEEN_REVIEWS, math.ceil(_SECONDS_BETWEEN_REVIEWS / max(gain, 1e-9)))
            self.calls_until_review = self._interval = most
