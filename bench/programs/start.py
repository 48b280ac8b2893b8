"""The wait for a first result: importing tensorops and one einsum, in a new process with warm disk caches."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bench import devices
from bench.programs import common, processes, shapes

BOND = {"cpu": 32, "cuda": 128}
PEER = {"cpu": "numpy", "cuda": "cupy"}
ROUNDS = {"cpu": 3, "cuda": 1}


def run(device: str) -> list[dict]:
    contenders = ["tensorops", PEER[device]]
    jobs = [{"device": device, "expression": e, "library": name} for e in shapes.EXPRESSIONS for name in contenders]
    with TemporaryDirectory() as folder:
        processes.run_each(prepare, jobs, folder)  # This round only fills the disk caches.
        runs = [run for _ in range(ROUNDS[device]) for run in processes.run_each(prepare, jobs, folder)]
    rows = []
    for expression in shapes.EXPRESSIONS:
        its_runs = [run for run in runs if run["expression"] == expression]
        seconds = {name: min(run["seconds"] for run in its_runs if run["library"] == name) for name in contenders}
        report = f"{expression:23}{common.columns(seconds, 'ms')}"
        verdict = common.verdict((run["error"] for run in its_runs), 1e-12)
        rows.append({"report": report, "expression": expression, "seconds": seconds, **verdict})
    return rows


def prepare(device: str, expression: str, library: str) -> Callable[[], dict]:
    """Import the array library and make the operands, and give the rest to time."""
    xp, synchronize = devices.arrays_for(device), common.synchronizer(device)
    on_host = shapes.operands(expression, [BOND[device]] * 4, np.random.default_rng(0))
    arrays = [xp.asarray(x) for x in on_host]
    if "tensorops" in sys.modules:
        raise RuntimeError("tensorops was imported before the clock started")
    # An installed package has bytecode. A checkout may have none, and Python may have been told to write none.
    sys.pycache_prefix, sys.dont_write_bytecode = str(Path(os.environ["TENSOROPS_CACHE_DIR"], "bytecode")), False

    def import_and_call() -> Any:
        return common.contender(library, device)(expression, *arrays)

    def measure() -> dict:
        result, seconds = common.timed(synchronize, import_and_call)
        error = common.relative_error(result, common.contender("numpy", "cpu")(expression, *on_host))
        return {"expression": expression, "library": library, "seconds": seconds, "error": error}

    return measure
