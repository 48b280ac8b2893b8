"""Computing a contraction's bare sum part by part, here or on an executor's workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from tensorops.api.checkpoint import Checkpoint
from tensorops.api.copies import copies_on, copy_all
from tensorops.api.progress import ProgressBar
from tensorops.base import dtypes
from tensorops.base.forking import cached_property
from tensorops.base.layout import HOST, Layout, packed_layout
from tensorops.base.options import Autotune, Engine
from tensorops.base.spec import RawTensor
from tensorops.compiler.pipeline import Plan
from tensorops.compiler.target import ResultForm
from tensorops.compiler.tiles.sources import temporary_file
from tensorops.distributed import executors
from tensorops.distributed.parts import Collector, Part, PartRunner, Parts, ranges_of
from tensorops.distributed.workers import RemoteJob, RemoteSpec
from tensorops.paths.optimize import Finder
from tensorops.paths.slicing import Slicing
from tensorops.paths.tree import Network, Path
from tensorops.plans.cache import PlanCache
from tensorops.plans.operation_spec import OperationSpec
from tensorops.plans.path_choice import memory_limit_for
from tensorops.runtime import datasets
from tensorops.runtime.arrays import Call, described
from tensorops.runtime.device import Device, get_device

Layouts = tuple[Layout, ...]


class InParts:
    def __init__(self, spec: OperationSpec, plans: PlanCache, device: Device) -> None:
        self._spec, self._plans, self._device = spec, plans, device
        self._fitted: dict[ResultForm, tuple[object, RemoteSpec, Callable[[], Plan]]] = {}
        self.slices = 0
        """The number of slices in the last call."""

    def sum(self, call: Call, form: ResultForm, executor: Any, progress: bool, checkpoint: Checkpoint | None) -> Part:
        operands, _keep_alive = self._operands(call)
        saved = checkpoint.load(operands, partial(self._uncut, form)) if checkpoint else None
        if saved and saved.collector.sum.done == saved.remote.slicing.count:
            self.slices = saved.remote.slicing.count
            with ProgressBar(self.slices, progress, self.slices, saved.rate):
                return saved.collector.whole()
        device = self._device
        # The path and the default memory limit are settled before any upload takes memory.
        uncut = saved.remote if saved else self._uncut(form, self._path(), self._plans.paths.memory_limit)
        if executor is None:
            away = [n for n, operand in enumerate(operands) if device.name not in (HOST, operand.layout.device)]
            uploads = copies_on(device, {n: operands[n] for n in away})
            operands = [uploads.tensors.get(n, operand) for n, operand in enumerate(operands)]
        layouts = tuple(x.layout if executor is None else _packed(x.layout, device.name) for x in operands)
        remote, plan = (uncut, cache(partial(uncut.plan, layouts, device))) if saved else self._fit(uncut, layouts)
        if checkpoint:  # Workers follow these too, so that every run and every worker rounds alike.
            remote = replace(remote, decisions=plan().decisions)
        collector = saved.collector if saved else Collector(remote.contraction, remote.slicing)
        ranges, self.slices = ranges_of(remote.slicing, remote.range_length, collector.sum.done), remote.slicing.count
        if executor is None:
            parts = self._here(remote, plan(), operands, ranges)
        else:
            parts = executors.spread(self._job(remote, operands), ranges, executor)
        with (
            ProgressBar(remote.slicing.count, progress, collector.sum.done, saved.rate if saved else None) as bar,
            closing(parts),
            checkpoint.saving(remote, collector) if checkpoint else nullcontext(),
        ):
            for finished in parts:
                if finished:
                    collector.add(*finished)
                    bar.update(len(finished[0]))
                    del finished  # Its memory is free before more is computed.
                if checkpoint:
                    checkpoint.save_if_due(remote, collector.sum)
        return collector.whole()

    def _operands(self, call: Call) -> tuple[list[RawTensor], object]:
        """All of them, the constants too, and what holds their memory."""
        spec, constants = self._spec, self._plans.constants
        arrays = call.arrays[: len(spec.variables)]
        if call.has_files:  # A slice needs addresses, so datasets that do not fit are copied to memory maps.
            sizes = {n: Layout(*call.layouts[n]).nbytes for n, x in enumerate(arrays) if datasets.is_dataset(x)}
            fit = sum(sizes.values()) <= memory_limit_for(spec.memory_limit, spec.options, get_device(HOST), ()) / 2
            for n, nbytes in sizes.items():
                arrays[n] = datasets.loaded(arrays[n], None if fit else temporary_file(nbytes).owner)
        tensors = {
            position: RawTensor(Layout(*fields), described(array)[1])
            for position, fields, array in zip(spec.variables, call.layouts, arrays, strict=False)
        }
        tensors |= constants.tensors if constants else {}
        return [tensors[position] for position in range(len(tensors))], arrays

    def _path(self) -> Path:
        is_searched = self._spec.constants and self._spec.optimize is Finder.AUTO
        return self._path_without_constants if is_searched else self._plans.path

    @cached_property
    def _path_without_constants(self) -> Path:
        with self._device.active():
            return self._plans.paths.find_path(timed=True, folds=False)

    def _uncut(self, form: ResultForm, path: Path, limit: float) -> RemoteSpec:
        spec, options = self._spec, self._spec.options
        if options.autotune is Autotune.INCREMENTAL:  # Nothing would tune these plans later.
            options = replace(options, autotune=Autotune.NONE)
        computation, extents = spec.computation(with_constants=False), spec.equation.extents
        return RemoteSpec(computation, extents, options, form, path, limit, Slicing(Network.of(computation, extents)))

    def _fit(self, uncut: RemoteSpec, layouts: Layouts) -> tuple[RemoteSpec, Callable[[], Plan]]:
        """Choose the slices. The plan is made on demand, as an executor's workers make their own."""
        known, key = self._fitted.get(uncut.form), (layouts, uncut.path, uncut.memory_limit)
        if known is None or known[0] != key:
            remote = uncut.fitted(layouts, self._device, self._plans.paths.sliced)
            known = self._fitted[uncut.form] = key, remote, cache(partial(remote.plan, layouts, self._device))
        return known[1:]

    def _here(self, remote: RemoteSpec, plan: Plan, operands: Sequence[RawTensor], ranges: Iterator[range]) -> Parts:
        runner = PartRunner(remote.contraction, plan.executable, self._device, [x.pointer for x in operands])
        for numbers in ranges:
            yield numbers, runner.sum(numbers)

    def _job(self, remote: RemoteSpec, operands: Sequence[RawTensor]) -> RemoteJob:
        spec, device = self._spec, self._device
        arrays = [np.empty(operand.layout.shape, dtypes.native(operand.layout.dtype)) for operand in operands]
        copy_all(zip(operands, arrays, strict=True), device.name)
        too_wide = dtypes.real_part(spec.typed.dtype).itemsize > dtypes.FLOAT64.itemsize
        pinned = spec.options.device == HOST or spec.options.engine is Engine.CPU or too_wide
        return RemoteJob(remote, arrays, needs_gpu=device.name != HOST or (False if pinned else None))


def _packed(layout: Layout, device: str) -> Layout:
    return packed_layout(layout.shape, dtypes.native(layout.dtype), device)
