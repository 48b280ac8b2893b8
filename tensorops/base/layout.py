"""Where a tensor's elements lie in memory."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorops.base.dtypes import DType, native
from tensorops.base.errors import InvalidValueError

HOST = "cpu"
ANYWHERE = "any"
"""The device of lists and scalars, which go to whichever device the other operands are on."""

FULL_ALIGNMENT = 256


class Layout(NamedTuple):
    """Everything about an array that a plan depends on. Strides are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    device: str
    alignment: int = FULL_ALIGNMENT
    pending: tuple[str, ...] = ()
    """Unary operators that the array's library has yet to apply, such as PyTorch's lazy conjugate."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape with each broadcast axis cut to its one stored element."""
        return tuple(n if stride else min(n, 1) for n, stride in zip(self.shape, self.strides, strict=True))

    def repacked(self, device: str) -> "Layout":
        """The same shape and order of axes, without gaps. Broadcast axes still take no room."""
        packed = packed_strides(self.stored_shape, self.dtype.itemsize, slowest_first(self.strides))
        strides = tuple(new if old else 0 for new, old in zip(packed, self.strides, strict=True))
        return Layout(self.shape, strides, native(self.dtype), device, pending=self.pending)


def packed_layout(shape: Sequence[int], dtype: DType, device: str, order: Sequence[int] | None = None) -> Layout:
    return Layout(tuple(shape), packed_strides(shape, dtype.itemsize, order), dtype, device)


def packed_strides(shape: Sequence[int], itemsize: int, order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides without gaps. `order` lists axes from slowest to fastest; those left out get stride 0."""
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def is_packed(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether there are no gaps, with the first axis the fastest."""
    for extent, stride in zip(shape, strides, strict=True):
        if extent > 1:
            if stride != itemsize:
                return False
            itemsize *= extent
    return True


def reshaped_strides(shape: Sequence[int], strides: Sequence[int], new_shape: Sequence[int]) -> tuple[int, ...] | None:
    """The strides of the same elements in another shape, or None if that takes a copy. No extent may be 0 or 1."""
    axes, found, left, stride = list(zip(shape, strides, strict=True)), [], 1, 0
    for extent in reversed(new_shape):
        while left % extent:
            length, step = axes.pop()
            if left > 1 and step != stride * left:
                return None
            left, stride = left * length, stride if left > 1 else step
        found.append(stride)
        left, stride = left // extent, stride * extent
    return tuple(found[::-1])


def slowest_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def alignment_of(pointer: int) -> int:
    """A pointer's alignment, in few enough classes that offset views share their plans."""
    return min(pointer & -pointer, 16) if pointer % FULL_ALIGNMENT else FULL_ALIGNMENT


@lru_cache(maxsize=4096)
def span(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """The bytes that a view touches, as a half-open range around its pointer."""
    if 0 in shape:
        return 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + itemsize


def is_nested(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether each axis steps over all the faster ones, as in any slice or transpose of a packed array."""
    reach = itemsize
    for stride, extent in sorted((abs(s), e) for s, e in zip(strides, shape, strict=True) if e > 1):
        if stride < reach:
            return False
        reach += stride * (extent - 1)
    return True


def overlaps_itself(layout: Layout) -> bool:
    if 0 in layout.shape or is_nested(layout.shape, layout.strides, layout.dtype.itemsize):
        return False
    # Two indices with the same address first differ on some axis, so test each axis. The view is never read.
    view = as_strided(np.empty(1, layout.dtype), layout.shape, layout.strides)
    slabs = (view[(0,) * axis] for axis in range(view.ndim))
    return any(np.shares_memory(slab[:1], slab[1:]) for slab in slabs)


def check_writable(out: Layout) -> None:
    if out.pending:
        raise InvalidValueError(f"out is a lazy {out.pending[0]} view, which cannot be written")
    if overlaps_itself(out):
        raise InvalidValueError(f"out overlaps itself: its shape is {out.shape} and its strides {out.strides} bytes")


def parse_device(device: object) -> str:
    """Read "cpu", "cuda" or "cuda:N", or an object that prints as one, such as a torch.device."""
    name = re.sub(r"\s", "", str(device)).lower()
    if name == HOST:
        return HOST
    if match := re.fullmatch(r"cuda(?::(\d+))?", name):
        return f"cuda:{int(match[1] or 0)}"
    raise InvalidValueError(f"device={device!r} is not 'cpu' or 'cuda:N'")
