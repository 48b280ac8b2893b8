"""Showing plans in the log and in a profiler. This is set up at planning, so it costs a call nothing when off."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tensorops.base.printing import printable_logger
from tensorops.base.sizes import format_size
from tensorops.compiler.generic_plan import GenericPlan
from tensorops.compiler.pipeline import Plan
from tensorops.runtime.device import import_gpu_module
from tensorops.runtime.executable import Executable, Launch, Scalars

logger = printable_logger(__name__)

_OFF = ("", "0", "false", "no", "off")


def observed(expression: str, make_plan: Callable[[], Plan]) -> Plan:
    """Make a plan and log it. Under TENSOROPS_NVTX, the planning and each launch are NVTX ranges."""
    start, name = time.perf_counter(), _quoted(expression)
    if wants_nvtx():
        ranges = NvtxRanges(expression)
        plan = ranges.planning(make_plan)
        plan = replace(plan, executable=_NvtxExecutable(ranges, plan.executable))
    else:
        plan = make_plan()
    seconds, workspace = time.perf_counter() - start, format_size(plan.executable.workspace_bytes)
    logger.info("%s is planned in %.3f s: %d step(s), %s of workspace", name, seconds, len(plan.steps), workspace)
    for number, (_, choice) in enumerate(plan.steps):
        logger.debug("%s, step %d: %s (%s), chosen by %s", name, number, *choice.decision, choice.basis)
    return plan


def observed_generic(pattern: object, make_plan: Callable[[], GenericPlan]) -> GenericPlan:
    """Make a generic plan and log it. It serves every spelling of the `pattern`, so the call adds the NVTX ranges."""
    start, plan = time.perf_counter(), make_plan()
    seconds = time.perf_counter() - start
    logger.info("shapes of %s are planned in %.4f s: %d step(s)", pattern, seconds, len(plan.offers))
    for number, offer in enumerate(plan.offers):
        logger.debug("shapes of %s, step %d: %s, chosen by the cost model", pattern, number, offer.family)
    return plan


def _quoted(expression: str) -> str:
    return f"{expression!r:.120}"


def wants_nvtx() -> bool:
    return os.environ.get("TENSOROPS_NVTX", "").strip().lower() not in _OFF


class NvtxRanges:
    """Each of its two functions runs a piece of work in a range that is named after the expression."""

    def __init__(self, expression: str) -> None:
        self.planning = partial(_in_range, f"tensorops plan {_quoted(expression)}")
        self.launching = partial(_in_range, f"tensorops {_quoted(expression)}")


def _in_range(name: str, work: Callable[[], Any]) -> Any:
    nvtx = import_gpu_module("cupy.cuda.nvtx")
    nvtx.RangePush(name)
    try:
        return work()
    finally:
        nvtx.RangePop()


class _NvtxExecutable:
    """An executable whose launches are wrapped in an NVTX range."""

    def __init__(self, ranges: NvtxRanges, inner: Executable) -> None:
        self._ranges, self._inner, self.workspace_bytes = ranges, inner, inner.workspace_bytes

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        return partial(self._ranges.launching, self._inner.launcher(pointers, scalars, workspace, stream))
