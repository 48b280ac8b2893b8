"""A call with arrays that its device cannot address. Those that fit go there whole, and the others in tiles."""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tensorops.base.bounded_cache import BoundedCache
from tensorops.base.errors import InvalidValueError, OutOfMemoryError
from tensorops.base.forking import import_module
from tensorops.base.layout import HOST
from tensorops.paths.tree import Path
from tensorops.plans.path_choice import memory_limit_for
from tensorops.runtime import datasets
from tensorops.runtime.arrays import Call, described
from tensorops.runtime.device import import_gpu_module

_UNCOUNTED_BYTES = 2**20
"""Host arrays of this size go to a GPU at once, whatever the limit, as planning tiles would cost far more."""
_LARGEST_WHOLE_FILES = 2**25
_LEAST_ROOM, _ROOM_FOR_ANY_CALL, _MOST_ROOMS = 2**12, 2**24, 64
_PLANS_KEPT = 1024


def run(operation: Any, call: Call, stream: Any, blocking: bool) -> Any:
    """Run a call that has been checked, and return its last result."""
    device, spec = operation._device, operation._spec
    new = () if call.has_result else call.result_layouts
    away = 0 if device.name == HOST else sum([_size(x) for x in (*call.layouts, *new) if x[3] != device.name])
    if away <= _UNCOUNTED_BYTES and not call.has_files:
        return _run_whole(operation, call, stream, blocking, math.inf, 0)
    files = {n: x for n, x in enumerate(call.arrays) if datasets.is_dataset(x) or datasets.is_mapped(x)}
    in_files = sum(_size(call.layouts[n]) for n in files)
    limit = memory_limit_for(spec.memory_limit, spec.options, device, [x for x in new if x.device == device.name])
    # A limit far below the arrays' size would leave millions of tiles.
    room = max(limit, _LEAST_ROOM, min(_ROOM_FOR_ANY_CALL, max(away, in_files) // _MOST_ROOMS))
    outs = range(len(call.arrays) - len(call.result_layouts) * call.has_result, len(call.arrays))
    is_aliased = any(datasets.may_share_a_file(files[n], files[m]) for n in outs if n in files for m in files if m < n)
    if is_aliased or away > max(room / 2, _UNCOUNTED_BYTES) or in_files > min(room / 2, _LARGEST_WHOLE_FILES):
        # The free memory varies, and must not make new plans for each call.
        room = room if spec.memory_limit is not None else 1 << (room.bit_length() - 1)
        if import_module("tensorops.api.tiled_calls").run(operation, call, stream, room, _kept(operation)):
            return call.arrays[-1]
        if is_aliased:
            raise InvalidValueError("out shares its file with an operand, and this call cannot be cut into tiles")
    bound = math.inf if spec.memory_limit is None else limit
    if not call.has_files:
        return _run_whole(operation, call, stream, blocking, bound, away)

    inner, unmapped = copy.copy(call), {n: x for n, x in files.items() if not datasets.is_mapped(x)}
    inner.has_files, inner.arrays = False, list(call.arrays)
    for n, dataset in unmapped.items():
        layout = datasets.dataset_layout(dataset)
        is_replaced = n in outs and call.layouts[n] == layout  # A diagonal leaves the other elements as they are.
        inner.arrays[n] = np.empty(layout.shape, layout.dtype) if is_replaced else datasets.loaded(dataset)
    inner.pointers = [described(array)[1] for array in inner.arrays]
    _run_whole(operation, inner, stream, blocking, bound, away or sum(inner.arrays[n].nbytes for n in unmapped))
    for n in outs:
        if n in unmapped and (result := inner.arrays[n]).size:
            datasets.write_from(result, unmapped[n], (slice(None),) * result.ndim)
    call.arrays = call.arrays + inner.arrays[len(call.arrays) :]
    return call.arrays[-1]


def _size(fields: Sequence[Any]) -> int:
    shape, strides, dtype, *_ = fields
    return int(dtype.itemsize * math.prod([n for n, stride in zip(shape, strides, strict=True) if stride or not n]))


def _kept(operation: Any) -> BoundedCache[Any]:
    """The operation's plans for tiles, and its copies with lower limits."""
    if operation._tile_plans is None:
        operation._tile_plans = BoundedCache(_PLANS_KEPT)
    return operation._tile_plans


def _run_whole(operation: Any, call: Call, stream: Any, blocking: bool, limit: float, copied: int) -> Any:
    """The `copied` bytes count against the limit, unless no plan fits beside them."""

    def run_there(call: Call, stream: Any) -> Any:
        chosen = operation
        if copied <= limit / 2 < math.inf:
            plan = operation._plan_for(call, stream).plan
            if plan.executable.workspace_bytes + copied > limit:
                with suppress(OutOfMemoryError):
                    leaner = _with_limit(operation, int(limit) - copied, plan.path)
                    leaner._plan_for(call, stream)
                    chosen = leaner
        return chosen._run(call, stream, blocking)

    if operation._device.name == HOST:
        return run_there(call, stream)
    transfer = import_gpu_module("tensorops.runtime.cuda.transfer")
    return transfer.run_with_transfers(operation._device, call, stream, run_there)


def _with_limit(operation: Any, limit: int, path: Path) -> Any:
    """The same operation under another limit. Closing the operation waits for this one too."""
    if (other := _kept(operation).get(limit)) is None:
        other = copy.copy(operation)
        other._spec, other._activity = replace(operation._spec, memory_limit=limit), operation._activity
        other._plans = type(operation._plans)(other._spec, other._device, other._activity, path)
        other._plans.constants = operation._plans.constants
    return _kept(operation).add(limit, other)
