"""How an array is stored, without its extents. Arrays that are stored alike can share a generic plan."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tensorops.base.dtypes import DType
from tensorops.problem.generic import GAP, GenericTensor
from tensorops.runtime.arrays import LayoutFields

_INDEX_LIMIT = 2**31
_A_GAP = -1

Storage = tuple[Any, ...]
"""The dtype, the device, the pending operators, the rank, whether it is nested, and the order of the axes.

The order runs from the slowest axis to the fastest, leaves out those of extent 1, and has `_A_GAP` where
`GenericTensor` has a `GAP`. It is None for an array that is empty, misaligned, or too large for 32-bit offsets.
"""


@lru_cache(maxsize=1024)
def storage_of(layout: LayoutFields) -> Storage:
    shape, strides, dtype, device, alignment, pending = layout
    itemsize = reach = dtype.itemsize
    order, is_nested = [], True
    axes = sorted(zip(map(abs, strides), strides, shape, range(len(shape)), strict=False))
    for _, stride, extent, axis in axes:
        if extent > 1:
            if stride != reach:
                order.append(_A_GAP)
                is_nested, alignment = is_nested and stride > reach, alignment if stride % itemsize == 0 else 0
            order.append(axis)
            reach = stride * extent
    if not is_nested:
        reach = sum([stride * extent for stride, _, extent, _ in axes])
    is_served = 0 not in shape and alignment >= min(itemsize, 16) and reach < _INDEX_LIMIT * itemsize
    return dtype, device, pending, len(shape), is_nested, tuple(order[::-1]) if is_served else None


def packed_storage(dtype: DType, device: str, rank: int, axes: Sequence[int]) -> Storage:
    return dtype, device, (), rank, True, tuple(axes)


def generic_tensor(number: int, term: str, storage: Storage) -> GenericTensor:
    """The tensor of an array whose axes have the modes in `term`."""
    dtype, _, pending, _, is_nested, axes = storage
    order = "".join(map((term + GAP).__getitem__, axes))
    modes = order.replace(GAP, "")
    if not is_nested or len(set(modes)) < len(modes):  # A diagonal has a stride of its own along each mode.
        modes = "".join(dict.fromkeys(modes))
        return GenericTensor(number, modes, "".join([mode + GAP for mode in modes]), dtype, bool(pending), False)
    return GenericTensor(number, modes, order, dtype, bool(pending))
