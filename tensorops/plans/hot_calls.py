"""Tuning the generic plans that prove hot. It runs on the tuner's thread, while the calls go on."""

import threading
import time
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Protocol

from tensorops.base.errors import TensorOpsError
from tensorops.base.forking import thread_pool
from tensorops.base.layout import HOST, span
from tensorops.base.printing import printable_logger
from tensorops.compiler.generic_plan import GenericPlan
from tensorops.engines.decision import DeclinedError
from tensorops.plans.cache import PlanCache
from tensorops.plans.size_class import Anchor, SizeClass
from tensorops.problem.generic import Sizes
from tensorops.runtime.activity import Activity
from tensorops.runtime.executable import Executable
from tensorops.tuning import timing

logger = printable_logger(__name__)

_RANKS_TIMED = 4
_SLOWEST_TIMED = 3.0
"""A plan is not timed if its estimate is more than this many times that of the plan in use."""


class HotCall(Protocol):
    size_class: SizeClass
    extents: tuple[int, ...]
    executable: Executable | None

    def sizes(self) -> Sizes: ...


def _submit(size_class: SizeClass, work: Callable[[], None]) -> Future[None] | None:
    def tune() -> None:
        device = size_class.template.device
        try:
            if threading.main_thread().is_alive():
                device.prepare_thread()
                with device.active():
                    work()
        except TensorOpsError as error:
            logger.warning("%s could not be tuned: %s", size_class.pattern, error)

    with suppress(RuntimeError):  # Pools take no work once the main thread has ended.
        if size_class.template.spec.options.tune_seconds > 0:
            return thread_pool("tuner", 1).submit(tune)
    return None


def specialise(call: HotCall) -> None:
    """Give one signature the exact plan that `autotune="measure"` would, unless the cache has dropped it by then."""
    logger.info("%s has run long enough to be worth tuning", call.size_class.pattern)
    _submit(call.size_class, partial(_specialise, weakref.ref(call)))


def _specialise(reference: Callable[[], HotCall | None]) -> None:
    if (call := reference()) is None or call.executable is None:
        return
    device = call.size_class.template.device
    spec, signature = call.size_class.exact(call.extents, call.sizes().layouts)
    plan = PlanCache(spec, device, Activity()).tuned_plan(signature)
    if plan.schedule.loop:  # Memory is short. A sliced backward pass also has other outputs.
        return
    if device.name == HOST:  # An exact plan costs more for each call, and timing here may have been disturbed.
        call.executable = timing.Race([call.executable, plan.executable], partial(_adopt, reference))
    else:
        call.executable = plan.executable


def _adopt(reference: Callable[[], HotCall | None], winner: Executable) -> None:
    if call := reference():
        call.executable = winner


def tune_class(size_class: SizeClass, anchor: Anchor, sizes: Sizes) -> None:
    """Time the generic decisions at one shape, for all the shapes that borrow the anchor's plan."""
    logger.info("shapes of %s have together run long enough to be worth tuning", size_class.pattern)
    _submit(size_class, partial(_tune_class, size_class, anchor, sizes))


def _tune_class(size_class: SizeClass, anchor: Anchor, sizes: Sizes) -> None:
    """Try the next best options of each node in turn, and keep those that make the whole plan quicker."""
    template, best, ranks = size_class.template, anchor.plan, dict[int, int]()
    assert isinstance(best, GenericPlan)
    nodes, deadline = best.nodes, time.monotonic() + template.spec.options.tune_seconds
    tensors = [(dtype, span(shape, strides, dtype.itemsize)) for shape, strides, dtype, *_ in sizes.layouts]
    longest = _SLOWEST_TIMED * (best.seconds(sizes) + best.overhead)

    def variant(ranks: Mapping[int, int]) -> GenericPlan | None:
        with suppress(DeclinedError):
            plan = GenericPlan(nodes, size_class.arguments, sizes, template.request, [], ranks)
            return plan if plan.seconds(sizes) + plan.overhead <= longest else None
        return None

    with template.device.test_bed(tensors) as bed:
        for position in range(len(nodes)):
            if time.monotonic() > deadline or not threading.main_thread().is_alive():
                break
            choices = [ranks | {position: rank} for rank in range(_RANKS_TIMED)]
            plans = [(best, ranks), *((plan, choice) for choice in choices if (plan := variant(choice)))]
            executables = [plan.bind(sizes, plan.slot_bytes(sizes)) for plan, _ in plans]
            scalars = (1,) * (1 + size_class.has_addend)
            best, ranks = plans[timing.quickest(executables, bed, scalars, deadline - time.monotonic())]
    anchor.plan = best
