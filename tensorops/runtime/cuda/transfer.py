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
    """Upload the host inputs, `run` the call, and download the results that belong on the host. Return the last."""
    layouts, count = [Layout(*fields) for fields in call.layouts], len(call.result_layouts)
    first = len(layouts) - count * call.has_result
    results = layouts[first:] or call.result_layouts
    moved = {first + n: result.repacked(gpu.name) for n, result in enumerate(results) if result.device != gpu.name}
    gpu_call = copy.copy(call)
    gpu_call.library = pool = call.library_on(gpu.name)
    with gpu.active():
        target = gpu.stream_for(call, stream)
        tensors = dict(enumerate(zip(call.arrays, call.pointers, layouts, strict=True)))
        uploads = [position for position in range(first) if layouts[position].device != gpu.name]
        with pool.using_stream(target, gpu.index):
            tensors |= {n: _upload(pool, call.pointers[n], layouts[n], gpu.name, target) for n in uploads}
            tensors |= {n: (*allocate_workspace(pool, one.nbytes, gpu.name), one) for n, one in moved.items()}
        gpu_call.arrays = [array for array, _, _ in tensors.values()]
        gpu_call.pointers = [pointer for _, pointer, _ in tensors.values()]
        gpu_call.layouts, gpu_call.has_result = tuple(own for *_, own in tensors.values()), len(tensors) > first
        run(gpu_call, target)
        if moved:
            call.allocate_result()
            for position, layout in moved.items():
                _download(
                    gpu_call.pointers[position], layout, call.pointers[position], results[position - first], target
                )
        else:
            # Keep the host arrays alive, because an upload from pinned memory may not have begun yet.
            gpu.in_flight.keep([(storage, 0) for n, storage in enumerate(call.storages()) if n in uploads], target)
            call.arrays = call.arrays[:first] + gpu_call.arrays[first:]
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
