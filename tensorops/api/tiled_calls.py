"""Running an operation's call, or a program's, in tiles."""

import contextvars
import traceback
from collections import deque
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorops.base.bounded_cache import BoundedCache
from tensorops.base.errors import InvalidValueError, OutOfMemoryError
from tensorops.base.layout import ANYWHERE, HOST, Layout
from tensorops.base.printing import printable_logger
from tensorops.compiler.fuse import fuse
from tensorops.compiler.loops import on_slice
from tensorops.compiler.pipeline import rewrite, tree_of
from tensorops.compiler.programs.accumulate import accumulate
from tensorops.compiler.programs.inline import ElementCosts, inline
from tensorops.compiler.programs.scalars import SCALAR_BYTES
from tensorops.compiler.simplify import simplify
from tensorops.compiler.target import CallSignature, Target
from tensorops.compiler.tiles.loop import run_tiles
from tensorops.compiler.tiles.nodes import TileJob, TileScheduler
from tensorops.compiler.tiles.sources import DatasetSource, MemorySource, SourceView
from tensorops.ir.computation import Computation, Einsum, Reshape, Sum, Window
from tensorops.paths.slicing import Slicing
from tensorops.paths.tree import Path, volume
from tensorops.plans.program_spec import ProgramSpec, squeezed
from tensorops.runtime.arrays import Call, described
from tensorops.runtime.datasets import ArrayFileError, is_dataset, is_mapped
from tensorops.runtime.device import Block, import_gpu_module
from tensorops.runtime.staging import HostStaging

logger = printable_logger(__name__)

_LARGEST_INTERMEDIATE = 2
"""As a multiple of a call's arrays. A network with a larger one stays one node, and each tile is sliced."""


class _Work(NamedTuple):
    computation: Computation
    extents: Sequence[int]
    arrays: Sequence[SourceView]
    """The inputs, and then the outputs."""
    in_place: Collection[int] = ()
    path: Path = ()


def run(operation: Any, call: Call, stream: Any, room: int, kept: BoundedCache[Any]) -> bool:
    """Compute the results within `room` bytes, and wait. Return False if the call has to run whole instead."""
    device = operation._device
    operation._allocate_result(call)
    device.await_inputs(call, stream)
    arrays = [_view_of(array, Layout(*fields)) for array, fields in zip(call.arrays, call.layouts, strict=True)]
    constants = operation._plans.constants
    fixed = {n: _in_memory(x.layout, x.pointer) for n, x in constants.tensors.items()} if constants else {}
    if isinstance(operation._spec, ProgramSpec):
        work = _program(operation, call, arrays, fixed, kept)
    else:
        work = _operation(operation, arrays, fixed, room, kept)
    if not all(isinstance(node, Einsum | Sum | Window | Reshape) for node in work.computation.nodes):
        return False
    try:
        scheduler = TileScheduler(work.extents, room, operation._plans.request, kept)
        jobs = deque(scheduler.jobs(work.computation, work.arrays, work.in_place, work.path))
    except (OutOfMemoryError, InvalidValueError) as error:  # A named engine may decline a tile, but not the whole.
        if call.has_files:
            raise
        logger.warning("%s sends its host arrays whole, as its tiles cannot run: %s", operation._expression, error)
        return False
    del scheduler
    count = sum(job.plan.count for job in jobs)
    operation._notes["tiles"] = f"the last call in tiles had {count:,}, in {len(jobs):,} loop(s)"
    try:
        with device.active():
            contextvars.copy_context().run(_run_jobs, jobs, count, call, device)
    except ArrayFileError as error:  # Whoever keeps the error would keep the buffers, through its frames.
        jobs.clear()
        for one in filter(None, (error, error.__cause__)):
            traceback.clear_frames(one.__traceback__)
        raise
    return True


def _run_jobs(jobs: deque[TileJob], count: int, call: Call, device: Any) -> None:
    on_gpu, watcher = device.name != HOST, on_slice.get()
    staging = import_gpu_module("tensorops.runtime.cuda.staging").GpuStaging(device) if on_gpu else HostStaging(device)
    on_slice.set(None)  # The slices within a tile are not counted.
    while jobs:  # An intermediate is freed with the last job that reads it.
        run_tiles(*jobs.popleft(), call.scalars, device, staging, lambda: watcher and watcher(count, staging.stream))


def _view_of(array: Any, layout: Layout) -> SourceView:
    layout = layout._replace(device=HOST) if layout.device == ANYWHERE else layout
    if is_dataset(array):
        return SourceView(layout, DatasetSource(array))
    return _in_memory(layout, described(array)[1], array)


def _in_memory(layout: Layout, pointer: int, array: Any = None) -> SourceView:
    return SourceView(layout, MemorySource(partial(Block, pointer), is_mapped(array), array))


def _operation(
    operation: Any, arrays: list[SourceView], fixed: dict[int, SourceView], room: int, kept: BoundedCache[Any]
) -> _Work:
    spec, plans = operation._spec, operation._plans
    in_place = [n + len(fixed) for n in spec.may_be_result(len(arrays) - 1)]  # With constants, only C can be.
    for position in sorted(fixed):
        arrays.insert(position, fixed[position])
    *inputs, out = layouts = tuple(array.layout for array in arrays)
    extents, path = spec.equation.extents, plans.path

    def nodes() -> tuple[Computation, Path]:
        whole = spec.computation(inputs[-1] if len(inputs) > len(spec.operands) else None, with_constants=False)
        whole = simplify(whole) if all(len(step) <= 2 for step in path) else whole
        target = Target(extents, CallSignature(tuple(inputs), out), spec.options, plans.paths.cost_model)
        tree = tree_of(whole, target, path)
        largest = max((volume(tree.modes[step], extents) for step in tree.steps[:-1]), default=0)
        if largest * spec.typed.dtype.itemsize > max(room / 2, _LARGEST_INTERMEDIATE * sum(x.nbytes for x in layouts)):
            return fuse(whole), path
        return rewrite(whole, target, tree, Slicing(tree.network)), ()

    computation, own_path = kept.get(key := (layouts, path, room)) or kept.add(key, nodes())
    return _Work(computation, extents, arrays, in_place, own_path)


def _program(
    operation: Any, call: Call, arrays: list[SourceView], fixed: dict[int, SourceView], kept: BoundedCache[Any]
) -> _Work:
    spec, plans = operation._spec, operation._plans

    def nodes() -> tuple[Computation, tuple[int, ...]]:
        computation, table, _ = plans.paths.equations(plans.path)
        # An intermediate may have to go to a file, so computing it again is worth more than in memory.
        table, costs = table.copy(), ElementCosts.of(operation._device.rates, spec.device == HOST)
        costs = costs._replace(byte=8 * costs.byte)
        return inline(accumulate(computation, table, 0), table, costs), tuple(table.extents)

    computation, extents = kept.get(plans.path) or kept.add(plans.path, nodes())
    words = np.array(call.scalars, np.uint64)
    scalars = [
        _in_memory(Layout((), (), one.value.dtype, HOST), words.ctypes.data + n * SCALAR_BYTES, words)
        for n, one in enumerate(spec.scalars)
    ]
    views = [view._replace(layout=squeezed(view.layout)) for view in arrays]
    given = dict(zip([value.number for value in computation.arguments], (*scalars, *views), strict=True)) | fixed
    return _Work(computation, extents, [given[x.number] for x in (*computation.inputs, *computation.outputs)])
