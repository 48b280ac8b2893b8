"""Showing plans in the log and in a profiler. This is set up at planning, so it costs a call nothing when off."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tensorops.base.printing import printable_logger
from tensorops.base.sizes import format_size
from tensorops.compiler.pipeline import Plan
from tensorops.runtime.device import import_gpu_module
from tensorops.runtime.executable import Executable, Launch, Scalars

logger = printable_logger(__name__)

Result = TypeVar("Result")

_OFF = ("", "0", "false", "no", "off")


def observed(expression: str, make_plan: Callable[[], Plan]) -> Plan:
    """Make a plan and log it. Under TENSOROPS_NVTX, the planning and each launch are NVTX ranges."""
    start, name = time.perf_counter(), f"{expression!r:.120}"
    if os.environ.get("TENSOROPS_NVTX", "").strip().lower() in _OFF:
        plan = make_plan()
    else:
        plan = _in_range(f"tensorops plan {name}", make_plan)
        plan = replace(plan, executable=_NvtxExecutable(f"tensorops {name}", plan.executable))
    seconds, workspace = time.perf_counter() - start, format_size(plan.executable.workspace_bytes)
    logger.info("%s is planned in %.3f s: %d step(s), %s of workspace", name, seconds, len(plan.steps), workspace)
    for number, (_, choice) in enumerate(plan.steps):
        logger.debug("%s, step %d: %s (%s), chosen by %s", name, number, *choice.decision, choice.basis)
    return plan


def _in_range(name: str, work: Callable[[], Result]) -> Result:
    nvtx = import_gpu_module("cupy.cuda.nvtx")
    nvtx.RangePush(name)
    try:
        return work()
    finally:
        nvtx.RangePop()


class _NvtxExecutable:
    """An executable whose launches are wrapped in an NVTX range."""

    def __init__(self, name: str, inner: Executable) -> None:
        self._name, self._inner, self.workspace_bytes = name, inner, inner.workspace_bytes

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        return partial(_in_range, self._name, self._inner.launcher(pointers, scalars, workspace, stream))
