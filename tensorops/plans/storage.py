"""How an array is stored, without its extents. Arrays that are stored alike can share a generic plan."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tensorops.base.dtypes import DType
from tensorops.problem.generic import GAP, GenericTensor
from tensorops.runtime.arrays import LayoutFields

_INDEX_LIMIT = 2**31
_A_GAP = -1


class StorageOrder(NamedTuple):
    dtype: DType
    device: str
    pending: tuple[str, ...]
    rank: int
    is_nested: bool
    axes: tuple[int, ...] | None
    """From the slowest to the fastest, less those of extent 1, and with `_A_GAP` where `GenericTensor` has a `GAP`.

    None for an array that is empty, misaligned, or too large for 32-bit offsets.
    """


@lru_cache(maxsize=1024)
def storage_of(layout: LayoutFields) -> StorageOrder:
    shape, strides, dtype, device, alignment, pending = layout
    itemsize = reach = dtype.itemsize
    order, is_nested, is_aligned = [], True, alignment >= min(itemsize, 16) > 0
    axes = sorted(zip(map(abs, strides), strides, shape, range(len(shape)), strict=False))
    for _, stride, extent, axis in axes:
        if extent > 1:
            if stride != reach:
                order.append(_A_GAP)
                is_nested = is_nested and stride > reach
                is_aligned = is_aligned and stride % itemsize == 0
            order.append(axis)
            reach = stride * extent
    if not is_nested:
        reach = sum([stride * extent for stride, _, extent, _ in axes])
    is_served = is_aligned and 0 not in shape and reach < _INDEX_LIMIT * itemsize
    return StorageOrder(dtype, device, pending, len(shape), is_nested, tuple(order[::-1]) if is_served else None)


def packed_storage(dtype: DType, device: str, rank: int, axes: Sequence[int]) -> StorageOrder:
    return StorageOrder(dtype, device, (), rank, True, tuple(axes))


def generic_tensor(number: int, term: str, storage: StorageOrder) -> GenericTensor:
    """The tensor of an array whose axes have the modes in `term`."""
    dtype, _, pending, _, is_nested, axes = storage
    order = "".join(map((term + GAP).__getitem__, axes or ()))
    modes = order.replace(GAP, "")
    if not is_nested or len(set(modes)) < len(modes):  # A diagonal has a stride of its own along each mode.
        modes = "".join(dict.fromkeys(modes))
        return GenericTensor(number, modes, "".join([mode + GAP for mode in modes]), dtype, bool(pending), False)
    return GenericTensor(number, modes, order, dtype, bool(pending))
