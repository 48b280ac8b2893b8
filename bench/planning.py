"""How long planning takes: cold, and from the store. Each phase has a new process, with its libraries loaded."""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tensorops as to
from bench import suites

EVERY = 8


def _seconds(device: str, autotune: str, cache: Path) -> dict[str, float]:
    os.environ["TENSOROPS_CACHE_DIR"] = str(cache)
    square = to.TensorSpec((300, 300), "float32", device=device)
    to.Contraction("ij,jk", square, square, autotune="measure").plan()
    seconds = {}
    for case in (suites.load("tccg", ["*"]) + suites.load("irregular", ["*"]))[::EVERY]:
        specs = [to.TensorSpec(shape, "float32", device=device) for shape in case.shapes[:-1]]
        start = time.perf_counter()
        with to.Contraction(case.expr, *specs, autotune=autotune) as operation:
            operation.plan()
            seconds[case.name] = time.perf_counter() - start
    return seconds


def run(device: str) -> dict[str, dict[str, float]]:
    root, figures = Path(os.environ["TENSOROPS_CACHE_DIR"]), {}
    print(f"\nseconds to plan every {EVERY}th case of tccg and irregular, float32")
    for title, autotune in [
        ("none, cold", "none"),
        ("measure, cold", "measure"),
        ("measure, from the store", "measure"),
    ]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            figures[title] = process.submit(_seconds, device, autotune, root / autotune).result()
        times = figures[title].values()
        print(f"=> {title}: median {statistics.median(times):.3f}, longest {max(times):.3f}")
    return figures
