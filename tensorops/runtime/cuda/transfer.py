"""Running a call on a GPU when some of its arrays are on the host."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from cupy.cuda import runtime

from tensorops.base.layout import Layout, span
from tensorops.runtime.arrays import NUMPY, Call, Library, allocate, allocate_workspace, host_view
from tensorops.runtime.cuda.gpu import Gpu
from tensorops.runtime.cuda.streams import Event


def run_with_transfers(gpu: Gpu, call: Call, stream: Any, run: Callable[[Call, Any], object]) -> Any:
    """Upload the host inputs, `run` the call, and return the result, downloaded if it belongs on the host."""
    layouts = [Layout(*fields) for fields in call.layouts]
    result = layouts[-1] if call.has_result else call.result_layout
    on_gpu = [layout.device == gpu.name for layout in layouts]
    gpu_call = copy.copy(call)
    gpu_call.library = pool = call.library_on(gpu.name)
    with gpu.active():
        target = gpu.stream_for(call, stream)
        with pool.using_stream(target, gpu.index):
            tensors = [
                (array, pointer, layout) if there else _upload(pool, pointer, layout, gpu.name, target)
                for array, pointer, layout, there in zip(call.arrays, call.pointers, layouts, on_gpu, strict=True)
                if there or not (call.has_result and layout is result)
            ]
            if result.device != gpu.name:
                moved = result.repacked(gpu.name)
                tensors.append((*allocate_workspace(pool, moved.nbytes, gpu.name), moved))
                gpu_call.has_result = True
        arrays, pointers, fields = zip(*tensors, strict=True)
        gpu_call.arrays, gpu_call.pointers, gpu_call.layouts = list(arrays), list(pointers), fields
        run(gpu_call, target)
        if result.device == gpu.name:
            # Keep the host arrays alive, because an upload from pinned memory may not have begun yet.
            gpu.in_flight.keep(
                ((storage, 0) for storage, there in zip(call.storages(), on_gpu, strict=True) if not there), target
            )
            return gpu_call.arrays[-1]
        call.allocate_result()
        _download(gpu_call.pointers[-1], moved, call.pointers[-1], result, target)
        return call.arrays[-1]


def _size(layout: Layout) -> int:
    return span(layout.shape, layout.strides, layout.dtype.itemsize)[1]


def _view(pointer: int, layout: Layout) -> np.ndarray:
    return host_view(pointer, layout.stored_shape, layout.strides, layout.dtype)


def _same_storage(one: Layout, other: Layout) -> bool:
    return (one.strides, one.dtype) == (other.strides, other.dtype)


def _upload(pool: Library, pointer: int, layout: Layout, device: str, stream: int) -> tuple[Any, int, Layout]:
    moved = layout.repacked(device)
    nbytes = _size(moved)
    buffer, address = allocate_workspace(pool, nbytes, device)
    if nbytes:
        if not _same_storage(moved, layout):
            _staging, packed = allocate_workspace(NUMPY, nbytes, layout.device)
            np.copyto(_view(packed, moved), _view(pointer, layout))
            pointer = packed
        # A copy from pageable memory returns once the bytes are staged, so the source may then be freed.
        runtime.memcpyAsync(address, pointer, nbytes, runtime.memcpyHostToDevice, stream)
    return buffer, address, moved


def _download(source: int, moved: Layout, target: int, layout: Layout, stream: int) -> None:
    if not moved.nbytes:
        return
    direct = _same_storage(moved, layout)
    _staging, packed = (None, target) if direct else allocate(NUMPY, moved._replace(device=layout.device), "result")
    runtime.memcpyAsync(packed, source, moved.nbytes, runtime.memcpyDeviceToHost, stream)
    Event(stream).wait()
    if not direct:
        np.copyto(_view(target, layout), _view(packed, moved))
