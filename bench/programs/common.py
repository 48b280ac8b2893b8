"""The contenders, the stopwatch and the check that the cases share. tensorops is imported only when it contends."""

import importlib
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from bench import devices

NO_SIZE_CAP = 2**40
"""By default NumPy allows no intermediate above the largest operand's size, and runs one slow loop instead."""


def unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Contender:
    """An einsum, with the conversions between the device's arrays and those that it takes."""

    einsum: Callable
    to_native: Callable = unchanged
    from_native: Callable = unchanged

    def __call__(self, expression: str, *operands: Any) -> Any:
        return self.from_native(self.einsum(expression, *map(self.to_native, operands)))

    def timed(self, synchronize: Callable, expression: str, *operands: Any) -> tuple[Any, float]:
        """The conversions stay outside the clock, since a program written for that library would have none."""
        result, seconds = timed(synchronize, self.einsum, expression, *map(self.to_native, operands))
        return self.from_native(result), seconds


def contender(name: str, device: str, search: str = "greedy") -> Contender:
    """`search` is the path search of NumPy and CuPy."""
    xp, module = devices.arrays_for(device), importlib.import_module(name)
    if name == "tensorops":
        return Contender(module.einsum)
    if name == "opt_einsum":
        planned = cache(module.contract_expression)
        return Contender(lambda expression, *arrays: planned(expression, *[x.shape for x in arrays])(*arrays))
    if name == "torch":
        module.backends.cuda.matmul.allow_tf32 = False
        return Contender(module.einsum, module.from_dlpack, xp.from_dlpack)
    return Contender(partial(module.einsum, optimize=(search, NO_SIZE_CAP)))


def synchronizer(device: str) -> Callable[[], None]:
    """Waits for the default stream, which CuPy and PyTorch share, and not for tuning on other streams."""
    return devices.arrays_for(device).cuda.Stream.null.synchronize if device == "cuda" else lambda: None


def timed(synchronize: Callable, call: Callable, *arguments: Any) -> tuple[Any, float]:
    synchronize()
    start = time.perf_counter()
    result = call(*arguments)
    synchronize()
    return result, time.perf_counter() - start


def on_host(array: Any) -> np.ndarray:
    return array.get() if hasattr(array, "get") else np.asarray(array)


def relative_error(result: Any, expected: Any) -> float:
    """Infinite for a wrong shape or a NaN, so that the largest of several errors cannot hide either."""
    result, expected = on_host(result), on_host(expected)
    if result.shape != expected.shape:
        return float("inf")
    error = float(np.sqrt(np.sum(abs(result - expected) ** 2) / np.sum(abs(expected) ** 2)))
    return float("inf") if np.isnan(error) else error


def verdict(errors: Iterable[float], tolerance: float) -> dict:
    error = max(errors)
    return {"error": error, "wrong": not error < tolerance}


def speed(seconds: dict[str, float]) -> float:
    """Ours over the best peer's."""
    return min(each for name, each in seconds.items() if name != "tensorops") / seconds["tensorops"]


def columns(seconds: dict[str, float], unit: str) -> str:
    scale, digits = {"s": (1, 3), "ms": (1e3, 2), "us": (1e6, 1)}[unit]
    return "  ".join(f"{name} {each * scale:.{digits}f} {unit}" for name, each in seconds.items())


def table(seconds: dict[str, dict[str, float]], unit: str) -> str:
    """A line for each measurement, with each contender's time and our speed."""
    return "".join(f"\n  {title:12}{columns(each, unit)}  | {speed(each):.2f}x" for title, each in seconds.items())
