"""Contractions on the CPU while other processes want five times as many cores as there are."""

import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np

import tensorops as to
from bench.load.rig import Rig, require, whole_numbers
from tensorops.runtime.device import get_device

_CASES = [("abc,bd->adc", 100), ("abc,bd->adc", 160), ("abc,acd->abd", 100), ("abcd,be->aecd", 40)]
_PROCESSES_PER_THREAD, _ROUNDS, _MOST_SLOWDOWN = 5, 15, 1.5


def check(_rig: Rig) -> str:
    with ExitStack() as stack:
        for _ in range(_PROCESSES_PER_THREAD * get_device("cpu").threads):
            # Each spins for as long as this process lives.
            spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill)
        times = {case: _median_seconds(*case) for case in _CASES}
    report = "; ".join(
        f"{expr} at {extent}: {ours * 1e3:.0f} ms, NumPy {theirs * 1e3:.0f}"
        for (expr, extent), (ours, theirs) in times.items()
    )
    require(all(ours <= _MOST_SLOWDOWN * theirs for ours, theirs in times.values()), report)
    return report


def _median_seconds(expr: str, extent: int) -> tuple[float, float]:
    """Ours and NumPy's, taken in turns."""
    rng = np.random.default_rng(0)
    operands = [whole_numbers(rng, (extent,) * len(term), "float64") for term in expr.partition("->")[0].split(",")]
    ours, theirs = [], []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        result = to.einsum(expr, *operands)
        middle = time.perf_counter()
        expected = np.ascontiguousarray(np.einsum(expr, *operands, optimize=True))
        ours.append(middle - start)
        theirs.append(time.perf_counter() - middle)
        require(np.array_equal(result, expected), f"{expr} is wrong")
    return statistics.median(ours), statistics.median(theirs)
