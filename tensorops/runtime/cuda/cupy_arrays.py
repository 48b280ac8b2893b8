"""CuPy's arrays, allocator and current stream."""

import math
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import cupy

from tensorops.base.layout import FULL_ALIGNMENT, Layout, alignment_of
from tensorops.runtime.arrays import LayoutFields, Library

_device_name = cache("cuda:{}".format)


class _ForeignStream(NamedTuple):
    """Presents a raw stream handle to CuPy through the `__cuda_stream__` protocol."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class _CuPy(Library):
    """The adapter for CuPy arrays."""

    name = "CuPy"

    def describe(self, array: Any) -> tuple[LayoutFields, int]:
        data = array.data
        pointer = data.ptr
        alignment = alignment_of(pointer) if pointer % FULL_ALIGNMENT else FULL_ALIGNMENT
        return (array.shape, array.strides, array.dtype, _device_name(data.device_id), alignment, ()), pointer

    def empty(self, layout: Layout) -> tuple[Any, int]:
        shape, strides, dtype, _, _, _ = layout
        memory = cupy.cuda.alloc(math.prod(shape) * dtype.itemsize)
        return cupy.ndarray(shape, dtype, memory, strides), memory.ptr

    def scratch(self, nbytes: int, device: str) -> tuple[object, int]:
        memory = cupy.cuda.alloc(nbytes)
        return memory, memory.ptr

    def cached_bytes(self, device: int) -> int:
        nbytes: int = cupy.get_default_memory_pool().free_bytes()
        return nbytes

    def release_cached(self, device: int) -> None:
        cupy.get_default_memory_pool().free_all_blocks()

    def current_stream(self, device: int) -> int:
        handle: int = cupy.cuda.get_current_stream(device).ptr
        return handle

    def using_stream(self, stream: int, device: int) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = (
            cupy.cuda.Stream.from_external(_ForeignStream(stream)) if stream else cupy.cuda.Stream.null
        )
        return context


LIBRARY = _CuPy()
