"""What planning produces and a device runs."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np

from tensorops.base.dtypes import DType

Scalar = int | float | complex
Launch = Callable[[], object]
Scalars = tuple[Scalar, ...]

MANY_LAUNCHES = 24
"""With at least this many launches, a graph pays off at once, and its branches are worth running side by side."""


class Executable(Protocol):
    """A planned computation. It holds no data, and any thread may use it."""

    @property
    def workspace_bytes(self) -> int: ...

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        """Fix the arguments of a call. `pointers` are those of the inputs and then of the output."""


class Composite(Executable, Protocol):
    """An executable made of parts, which can also be launched one at a time."""

    def part_launcher(
        self, number: int, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int
    ) -> Launch: ...


class HostAddress(int):
    """The address of a host array. It keeps that array alive."""

    owner: object

    @classmethod
    def of(cls, array: np.ndarray) -> "HostAddress":
        address = cls(array.ctypes.data)
        address.owner = array
        return address


@lru_cache(maxsize=1024)
def scalar_addresses(scalars: Scalars, dtype: DType) -> tuple[HostAddress, ...]:
    """Store the scalars consecutively in host memory, and return the address of each."""
    array = scalar_array(scalars, dtype)
    return tuple(HostAddress.of(array[n:]) for n in range(len(scalars)))


def scalar_array(scalars: Scalars, dtype: DType) -> np.ndarray:
    if dtype.kind in "iu":
        return np.array([scalar % 2**64 for scalar in scalars], np.uint64).astype(dtype)  # type: ignore[operator]
    with np.errstate(over="ignore"):
        return np.array(scalars, dtype)
