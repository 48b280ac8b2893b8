"""Operands that do not fit: in files on the CPU, and on the host for a GPU. Each case is `ijcd,abcd->ijab`."""

import math
import tempfile
import threading
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import tensorops as to

EXPRESSION = "ijcd,abcd->ijab"
FILE_BYTES, HOST_BYTES, GPU_LIMIT = 2**30, 8 * 160**4, 2**30
TURNS = 5


def operands(nbytes: int, occupied: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both operands, and the result. The large one is an outer product, so the result is cheap to know."""
    n, random = round((nbytes / 8) ** 0.25), np.random.default_rng(0)
    left, right, t = random.random((n, n)), random.random((n, n)), random.random((occupied, occupied, n, n))
    return t, np.multiply.outer(left, right), np.multiply.outer(np.tensordot(t, right), left)


def seconds(*calls: Callable[[], object]) -> list[float]:
    """The best time of each. They take turns, so that a busy machine slows them alike."""
    best = [math.inf] * len(calls)
    for _ in range(TURNS):
        for n, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[n] = min(best[n], time.perf_counter() - start)
    return best


def peak_growth(call: Callable[[], object], used: Callable[[], int]) -> int:
    """Sampled every millisecond."""
    ended, samples = threading.Event(), [used()]

    def sample() -> None:
        while not ended.wait(0.001):
            samples.append(used())

    (thread := threading.Thread(target=sample)).start()
    try:
        call()
    finally:
        ended.set()
        thread.join()
    return max(samples) - samples[0]


def private_bytes() -> int:
    """Without the pages of mapped files, where the system tells those apart."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def reported(name: str, ours: float, baseline: float, peak: int, limit: int, wrong: bool, **parts: float) -> dict:
    details = ", ".join(f"{part} {1e3 * value:.0f}" for part, value in parts.items())
    print(
        f"=> {name:22} {1e3 * ours:6.0f} ms, {ours / baseline:.2f}x the baseline ({details} ms); "
        f"peak {peak / 2**20:.0f} MiB, limit {limit / 2**20:.0f} MiB{' WRONG' * wrong}"
    )
    return {"name": name, "seconds": ours, "baseline": baseline, "peak": peak, "limit": limit, "wrong": wrong} | parts


def from_files(nbytes: int, folder: Path) -> list[dict]:
    """The baseline reads the file into one array that is already in memory, and then multiplies with NumPy."""
    import h5py

    _, v, _ = operands(nbytes, 1)
    v.tofile(folder / "raw")
    cases, limit = [], v.nbytes // 8
    with h5py.File(folder / "v.h5", "w") as file:
        mapped, chunks = np.memmap(folder / "raw", v.dtype, "r", shape=v.shape), (1, len(v) // 4, *v.shape[2:])
        files = {"memmap": (mapped, partial(np.copyto, v, mapped))}
        for name, shape in ("HDF5", None), ("chunked HDF5", chunks):
            dataset = file.create_dataset(name, data=v, chunks=shape)
            files[name] = dataset, partial(dataset.read_direct, v)
        for occupied in 2, 10:
            t, _, expected = operands(nbytes, occupied)
            for name, (array, read) in files.items():
                call = partial(to.contract, EXPRESSION, t, array, memory_limit=limit)
                peak, wrong = peak_growth(call, private_bytes), not np.allclose(call(), expected)
                ours, reading, computing = seconds(call, read, partial(np.tensordot, t, v, ((2, 3), (2, 3))))
                parts = {"reading": reading, "computing": computing}
                cases.append(
                    reported(f"{name}, i=j={occupied}", ours, reading + computing, peak, limit, wrong, **parts)
                )
    return cases


def cutensor_mg(t: np.ndarray, v: np.ndarray, expected: np.ndarray) -> dict:
    """cuTENSORMg on the same host arrays, with the workspace that it recommends."""
    import cupy
    from cuda.pathfinder import load_nvidia_dynamic_lib

    out, pool = np.empty(expected.shape), cupy.get_default_memory_pool()
    try:
        for library in "cutensor", "cutensorMg":  # CuPy does not find them in their wheel.
            load_nvidia_dynamic_lib(library)
        from cupyx.cutensor import contractionMg

        def call() -> None:
            contractionMg(1.0, t, "ijcd", v, "abcd", 0.0, out, "ijab", devices=[0])
            cupy.cuda.runtime.deviceSynchronize()

        pool.free_all_blocks()
        held, (best,) = pool.total_bytes(), seconds(call)
        if not np.allclose(out, expected):
            raise ArithmeticError("its result is wrong")
        found = {"seconds": best, "peak": pool.total_bytes() - held}
    except Exception as error:  # A peer's failure is a finding, and must not end the run.
        found = {"failed": f"{type(error).__name__}: {error}"}
    print(f"   cuTENSORMg: {found}")
    return found


def from_the_host(name: str, nbytes: int, limit: int) -> dict:
    """The baseline is the slowest of staging, the pinned copy and the resident run, each scaled up from a part."""
    import cupy

    t, v, expected = operands(nbytes, 20)
    part = v[: max(1, len(v) * limit // v.nbytes)]
    pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(part.nbytes), v.dtype, part.size).reshape(part.shape)
    there, small = cupy.asarray(part), cupy.asarray(t)
    call = partial(to.contract, EXPRESSION, t, v, device="cuda:0", memory_limit=limit)
    with ThreadPoolExecutor(16) as pool:
        pieces = [np.array_split(array.reshape(-1), 16) for array in (pinned, part)]
        ours, *times = seconds(
            call,
            lambda: list(pool.map(np.copyto, *pieces)),
            lambda: (there.set(pinned), cupy.cuda.runtime.deviceSynchronize()),
            partial(to.contract, EXPRESSION, small, there, blocking=True),
        )
    parts = {key: len(v) / len(part) * x for key, x in zip(("staging", "copy", "resident"), times, strict=True)}
    wrong = not np.allclose(call(), expected)
    cupy.cuda.runtime.deviceSynchronize()  # Until then, the driver's pool keeps the last call's memory.
    cupy.get_default_memory_pool().free_all_blocks()
    peak = peak_growth(call, lambda: -cupy.cuda.runtime.memGetInfo()[0])
    row = reported(name, ours, max(parts.values()), peak, limit, wrong, **parts)
    return row | ({"cutensor_mg": cutensor_mg(t, v, expected)} if nbytes <= HOST_BYTES else {})


def run(arguments: Namespace) -> list[dict]:
    print(f"\n{EXPRESSION} in float64")
    if arguments.device == "cpu":
        with tempfile.TemporaryDirectory() as folder:
            return from_files(arguments.shrink or FILE_BYTES, Path(folder))
    import cupy

    beyond = int(1.1 * cupy.cuda.runtime.memGetInfo()[1])
    fits_the_host = beyond < 0.8 * psutil.virtual_memory().available
    name, nbytes = ("larger than the GPU", beyond) if fits_the_host else ("10x the limit", 10 * GPU_LIMIT)
    return [from_the_host("5.2 GB", HOST_BYTES, GPU_LIMIT), from_the_host(name, nbytes, GPU_LIMIT)]
