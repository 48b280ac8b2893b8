"""Programs whose shapes keep changing. First calls count, so each run has a new process and an empty cache folder."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bench import devices
from bench.programs import common, dmrg, processes, ragged, tebd

PEERS = {"cpu": ["opt_einsum", "numpy"], "cuda": ["opt_einsum", "torch"]}
ROUNDS = {"cpu": 3, "cuda": 1}
SECONDS_FOR_REPEATS = 20
"""No further round starts after this long."""


@dataclass(frozen=True)
class Workload:
    run: Callable
    dtype: str
    tolerance: float
    sizes: dict[str, tuple[int, ...]]
    """The arguments of `run` after `xp` and `einsum`, for each device and for a tiny run."""


WORKLOADS = {
    "dmrg": Workload(dmrg.run, "float64", 1e-9, {"cuda": (40, 200, 5), "cpu": (22, 56, 5), "tiny": (10, 32, 4)}),
    "tebd": Workload(tebd.run, "complex128", 1e-7, {"cuda": (20, 128, 30), "cpu": (16, 48, 30), "tiny": (6, 8, 6)}),
    "ragged": Workload(
        ragged.run,
        "float32",
        1e-4,
        {"cuda": (250, 16, 256, 8, 64), "cpu": (250, 8, 96, 4, 16), "tiny": (6, 3, 12, 2, 4)},
    ),
}


def run(name: str, device: str) -> list[dict]:
    workload, contenders = WORKLOADS[name], ["tensorops", *PEERS[device]]
    job = {"name": name, "device": device, "size": workload.sizes[device]}
    if device == "cuda":  # This fills CuPy's own kernel cache, so that no contender pays for it.
        tiny = job | {"size": workload.sizes["tiny"], "library": "opt_einsum", "each_call": False}
        processes.run_each(prepare, [tiny])
    # Waiting for each call keeps the host from running ahead of the GPU, so there the whole run is timed separately.
    modes = [True, False] if device == "cuda" else [True]
    jobs = [job | {"library": library, "each_call": mode} for mode in modes for library in contenders]
    runs, deadline = [], time.monotonic() + SECONDS_FOR_REPEATS
    for _ in range(ROUNDS[device]):
        runs += processes.run_each(prepare, jobs)
        if time.monotonic() > deadline:
            break

    def best(figure: str, each_call: bool) -> dict[str, float]:
        timed = [run for run in runs if run["each_call"] == each_call]
        return {library: min(run[figure] for run in timed if run["library"] == library) for library in contenders}

    seconds = {"in einsum": best("einsum", True), "whole run": best("whole", modes[-1])}
    ours, peer = runs[:2]
    return [
        {
            "report": f"{ours['calls']} calls, {ours['shapes']} shapes{common.table(seconds, 's')}",
            "calls": ours["calls"],
            "shapes": ours["shapes"],
            "seconds": seconds,
            "speed": {title: common.speed(each) for title, each in seconds.items()},
            **common.verdict(
                (common.relative_error(run["answer"], peer["answer"]) for run in runs), workload.tolerance
            ),
        }
    ]


def prepare(name: str, device: str, size: list[int], library: str, each_call: bool) -> Callable[[], dict]:
    """Load the libraries, with their BLAS and SVD, and give the run to time."""
    workload, xp, synchronize = WORKLOADS[name], devices.arrays_for(device), common.synchronizer(device)
    contender = common.contender(library, device, search="optimal")
    square = xp.asarray(np.random.default_rng(0).random((32, 32)).astype(workload.dtype))
    xp.linalg.svd(square @ square, full_matrices=False)
    native = contender.to_native(square)
    contender.from_native(native @ native)  # PyTorch has a cuBLAS handle of its own.
    synchronize()
    samples, shapes = [], set()

    def timed_einsum(expression: str, *operands: Any) -> Any:
        result, seconds = contender.timed(synchronize, expression, *operands)
        samples.append(seconds)
        shapes.add((expression, *[x.shape for x in operands]))
        return result

    def measure() -> dict:
        program = partial(workload.run, xp, timed_einsum if each_call else contender, *size)
        answer, whole = common.timed(synchronize, program)
        figures = {"whole": whole, "einsum": sum(samples), "calls": len(samples), "shapes": len(shapes)}
        return {"library": library, "each_call": each_call, "answer": answer, **figures}

    return measure
