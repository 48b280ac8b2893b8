"""Where tiles are read from and written to: memory, temporary files and datasets, all addressed by byte offsets."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorops.base.dtypes import BYTE
from tensorops.base.forking import cached_property
from tensorops.base.layout import Layout, slowest_first, span
from tensorops.base.sizes import ceil_div, format_size
from tensorops.engines.cpu.threads import share_out
from tensorops.runtime import datasets
from tensorops.runtime.arrays import host_view
from tensorops.runtime.device import Block

_COPYING_THREADS = min(16, ceil_div(3 * (os.cpu_count() or 1), 4))
"""Some cores stay free, as the thread that starts the uploads must not wait for one."""
_BYTES_IN_A_PART, _LEAST_BYTES_IN_A_PART = 2**22, 2**17


class MemorySource:
    """Memory on any device. It is allocated when it is first used, and freed with this object."""

    def __init__(self, allocate: Callable[[], Block], is_file: bool = False, array: Any = None) -> None:
        self._allocate, self.is_file, self.array = allocate, is_file, array

    @cached_property
    def block(self) -> Block:
        return self._allocate()

    def chunks(self, offset: int, layout: Layout, is_written: bool) -> tuple[int, ...]:
        return ()

    def read(self, offset: int, layout: Layout, target: np.ndarray) -> None:
        _copy(target, host_view(self.block.pointer + offset, *layout[:3]))

    def write(self, offset: int, layout: Layout, source: np.ndarray) -> None:
        _copy(host_view(self.block.pointer + offset, *layout[:3]), source)


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """One thread alone copies at a fraction of the rate of a GPU's link. Many parts keep all of them busy to the end.

    Even a small tile is shared out if it is written across a large array, since page faults may dominate.
    """
    low, high = np.lib.array_utils.byte_bounds(target)
    for_faults = min(_COPYING_THREADS, (high - low) // _BYTES_IN_A_PART, target.nbytes // _LEAST_BYTES_IN_A_PART)
    if (left := (count := max(target.nbytes // _BYTES_IN_A_PART, for_faults))) < 2:
        np.copyto(target, source)
        return
    cuts = [[slice(None)]] * target.ndim
    for axis in slowest_first(source.strides):
        extent = source.shape[axis]
        parts = min(extent, left)
        cuts[axis] = [slice(extent * n // parts, extent * (n + 1) // parts) for n in range(parts)]
        left = ceil_div(left, parts)

    def copy_part(part: tuple[slice, ...], _: int) -> Iterator[None]:
        np.copyto(target[part], source[part])
        yield

    share_out(itertools.product(*cuts), copy_part, min(count, _COPYING_THREADS))


def temporary_file(nbytes: int) -> Block:
    """The memory map of a file without a name."""
    try:
        with tempfile.TemporaryFile() as file:
            if reserve := getattr(os, "posix_fallocate", None):  # A page that finds the disk full ends the process.
                reserve(file.fileno(), 0, nbytes)
            array = np.memmap(file, BYTE, "w+", shape=nbytes)
    except OSError as error:
        raise datasets.ArrayFileError(
            f"an intermediate needs a file of {format_size(nbytes)} in {tempfile.gettempdir()}: {error}"
        ) from error
    return Block(array.ctypes.data, array)


class DatasetSource:
    """An HDF5 dataset or a Zarr array. Offsets and strides are those that a copy of it in C order would have."""

    is_file = True

    def __init__(self, array: Any) -> None:
        self.array, self.layout = array, datasets.dataset_layout(array)

    def selection(self, offset: int, layout: Layout) -> tuple[tuple[slice, ...], dict[int, int]] | None:
        """The slices that hold a view, and the view's axis along each that moves. None if no slices give that view."""
        shape, strides, dtype = self.layout[:3]
        starts = [offset // stride % max(extent, 1) for extent, stride in zip(shape, strides, strict=True)]
        slices, axes = [slice(start, start + 1, 1) for start in starts], {}
        for axis, (extent, stride) in enumerate(zip(*layout[:2], strict=True)):
            if extent > 1:
                own = next((n for n, step in enumerate(strides) if step <= abs(stride) and shape[n] > 1), None)
                if own is None or own in axes or stride % strides[own]:
                    return None
                low, high = sorted((starts[own], starts[own] + (extent - 1) * stride // strides[own]))
                if low < 0 or high >= shape[own]:
                    return None
                slices[own], axes[own] = slice(low, high + 1, abs(stride) // strides[own]), axis
        return (tuple(slices), dict(sorted(axes.items()))) if layout.dtype == dtype else None

    def chunks(self, offset: int, layout: Layout, is_written: bool) -> tuple[int, ...]:
        """How many of a view's indices a chunk spans along each axis. It is empty if there are no chunks."""
        # Zarr reads single chunks of a shard, but writes the whole shard.
        chunks = (is_written and getattr(self.array, "shards", None)) or self.array.chunks
        found = self.selection(offset, layout)
        if not (chunks and found):
            return ()
        lengths = {axis: ceil_div(chunks[own], found[0][own].step) for own, axis in found[1].items()}
        return tuple(lengths.get(axis, 1) for axis in range(len(layout.shape)))

    def read(self, offset: int, layout: Layout, target: np.ndarray) -> None:
        slices, arranged = self._arranged(offset, layout, target)
        datasets.read_into(arranged, self.array, slices)

    def write(self, offset: int, layout: Layout, source: np.ndarray) -> None:
        slices, arranged = self._arranged(offset, layout, source)
        datasets.write_from(arranged, self.array, slices)

    def _arranged(self, offset: int, layout: Layout, tile: np.ndarray) -> tuple[tuple[slice, ...], np.ndarray]:
        """The slices, and a view of the tile that has the dataset's own axes."""
        found = self.selection(offset, layout)
        assert found is not None
        slices, axes = found
        backward = tuple(axis for axis, stride in enumerate(layout.strides) if stride < 0)
        forward = np.flip(tile, backward) if backward else tile
        ordered = forward.transpose(*axes.values(), *(n for n in range(tile.ndim) if n not in axes.values()))
        return slices, ordered.reshape([len(range(one.start, one.stop, one.step)) for one in slices], copy=False)


class OffsetSource:
    """Each element is its own offset. With the steps of a flat index as strides, that is the index of a tile."""

    is_file, array = False, None

    def read(self, offset: int, layout: Layout, target: np.ndarray) -> None:
        target[...] = offset


class SourceView(NamedTuple):
    """A tensor in a source."""

    layout: Layout
    source: MemorySource | DatasetSource
    offset: int = 0

    def overlaps(self, other: "SourceView") -> bool:
        """Both must be the caller's arrays."""
        one, two = self.source, other.source
        if one.is_file and two.is_file and datasets.may_share_a_file(one.array, two.array):
            return True
        if not (isinstance(one, MemorySource) and isinstance(two, MemorySource)):
            return False
        (low, high), (start, end) = (span(*x.layout[:2], x.layout.dtype.itemsize) for x in (self, other))
        distance = two.block.pointer + other.offset - one.block.pointer - self.offset
        return low < distance + end and distance + start < high

    def coincides(self, other: "SourceView") -> bool:
        """Whether elements of the two can share their storage only at equal indices."""
        one, two = self.source, other.source
        if (self.layout, self.offset) != (other.layout, other.offset):
            return False
        if isinstance(one, DatasetSource) and isinstance(two, DatasetSource):
            return one.layout == two.layout and not any(map(datasets.is_virtual, (one.array, two.array)))
        return (
            isinstance(one, MemorySource) and isinstance(two, MemorySource) and one.block.pointer == two.block.pointer
        )
