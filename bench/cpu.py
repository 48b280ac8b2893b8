"""Data, peers, ceilings and a stopwatch on the CPU. Every contender allocates its result."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from bench.suites import Case
from tensorops.runtime.device import get_device

ROUNDS = 8


def environment() -> dict[str, str]:
    return {"device": get_device("cpu").model, "numpy": np.__version__}


def operands(case: Case, dtype: str, decades: float = 0) -> list[np.ndarray]:
    """Normal random numbers, each times a power of ten from a range of so many decades."""
    rng = np.random.default_rng(0)
    parts = [1, 1j] if "complex" in dtype else [1]
    arrays = [sum(part * rng.standard_normal(shape) for part in parts) for shape in case.shapes[:-1]]
    return [(x * 10 ** (decades * (rng.random(x.shape) - 0.5)) if decades else x).astype(dtype) for x in arrays]


def reference(case: Case, arrays: list[np.ndarray]) -> np.ndarray:
    return np.einsum(case.expr, *(array.astype(np.result_type(array, float)) for array in arrays), optimize=True)


def error(result: np.ndarray, expected: np.ndarray) -> float:
    if not result.flags.c_contiguous or result.shape != expected.shape:
        return float("inf")
    return float(np.linalg.norm((result - expected).ravel()) / np.linalg.norm(expected.ravel()))


def our_call(operation, arrays: list[np.ndarray], case: Case) -> Callable:
    return partial(operation.execute, *arrays)


def numpy_einsum(case: Case, arrays: list[np.ndarray]) -> Callable:
    def call() -> np.ndarray:
        result = np.einsum(case.expr, *arrays, optimize=True)
        return np.array(result, order="C", copy=np.may_share_memory(result, arrays[0]) or None)

    return call


PEERS = {"numpy": numpy_einsum}


def seconds(call: Callable) -> float:
    """The best of the calls that fit in 0.15 s, two at least: BLAS threads spin for a while after any work."""
    samples: list[float] = []
    while len(samples) < 2 or sum(samples) < 0.15:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return min(samples)


def ceilings(dtype: str) -> tuple[float, float]:
    """Bytes a second in a copy, and multiply-adds a second in a large GEMM."""
    source, target = np.ones(2**23), np.ones(2**23)
    square = np.ones((1000, 1000), np.result_type(dtype, "float32"))
    return 2 * source.nbytes / seconds(partial(np.copyto, target, source)), 1e9 / seconds(lambda: square @ square)
