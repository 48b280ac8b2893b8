"""Letting CuPy's own functions work on any library's GPU memory, on any stream."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import cupy

from tensorops.base.errors import DeviceError
from tensorops.base.layout import Layout, span
from tensorops.runtime.arrays import Library, gpu_library
from tensorops.runtime.cuda import streams
from tensorops.runtime.cuda.gpu import Gpu


def view(gpu: Gpu, pointer: int, layout: Layout, owner: object) -> Any:
    low, high = span(layout.shape, layout.strides, layout.dtype.itemsize)
    memory = cupy.cuda.UnownedMemory(pointer + low, high - low, owner, gpu.index)
    return cupy.ndarray(layout.shape, layout.dtype, cupy.cuda.MemoryPointer(memory, -low), layout.strides)


@contextmanager
def on_stream(
    gpu: Gpu, libraries: Sequence[Library], stream: Any, owners: Iterable[tuple[object, int]]
) -> Iterator[None]:
    """Make one stream current in all `libraries`, and order it after the work on their own streams.

    That stream is `stream`, or else the first library's current one. Each (owner, bytes) is kept alive until the work
    queued inside the block has ended.
    """
    with gpu.active(), ExitStack() as current:
        producers = [library.current_stream(gpu.index) for library in libraries]
        target = producers[0] if stream is None else streams.stream_handle(stream)
        if streams.is_capturing(target):
            raise DeviceError("indexing and decompositions cannot be captured in a CUDA graph")
        for producer in set(producers):
            streams.order_after(target, producer)
        for library in dict.fromkeys([*libraries, gpu_library()]):
            if library.current_stream(gpu.index) != target:
                current.enter_context(library.using_stream(target, gpu.index))
        try:
            yield
        finally:
            if any(library.is_immutable for library in libraries):
                streams.Event(target).wait()
            elif {target, *producers} != {streams.DEFAULT}:
                gpu.in_flight.keep(owners, target)
