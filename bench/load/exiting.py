"""A program that ends with work in flight, and closes nothing."""

import asyncio
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np

import tensorops as to
from bench.load.rig import Rig, require

_PATIENCE_SECONDS = 120
_LAST_WORDS = "the late thread's result is exact"


def check(rig: Rig) -> str:
    program = f"from {__name__} import leave_work_in_flight; kept = leave_work_in_flight({rig.device!r})"
    ended = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=_PATIENCE_SECONDS,
        check=False,
    )
    require((ended.returncode, ended.stdout.strip(), ended.stderr) == (0, _LAST_WORDS, ""), f"it ended with {ended}")
    return "status 0 and nothing on stderr, with queued calls, abandoned awaits, tuning and a thread in flight"


def leave_work_in_flight(device: str) -> object:
    """Returns what the interpreter is left to tear down."""
    rig = Rig(device)
    large, small = rig.put([np.ones((4096, 4096) if rig.on_gpu else (512, 512)), np.ones((24, 24))])
    stream = rig.xp.cuda.Stream(non_blocking=True) if rig.on_gpu else None
    operation = to.Contraction("ij,jk", large, large, autotune="incremental", tune_seconds=60)
    bound = operation.bind(large, large, stream=stream)

    def outlive_the_main_thread() -> None:
        threading.main_thread().join()
        result = to.einsum("ij,kj,kl->li", small, small, small, autotune="measure", tune_seconds=0.05)
        rig.compare(result, np.full((24, 24), 24.0**2), "the late thread's result")
        print(_LAST_WORDS)
        for _ in range(20):
            bound()
            operation.execute(large, large, stream=stream)

    async def abandon_awaits() -> None:
        calls = [asyncio.create_task(operation.execute_async(large, large)) for _ in range(8)]
        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)

    threading.Thread(target=outlive_the_main_thread).start()
    asyncio.run(abandon_awaits())
    for _ in range(3):  # The second call starts the tuning.
        to.einsum("ij,kj->ik", large, large, tune_seconds=1e-6)
    return operation, bound
