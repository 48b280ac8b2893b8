"""Computing a contraction's bare sum part by part, here or on an executor's workers."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from tensorops.api.copies import copies_on, copy_all
from tensorops.base import dtypes
from tensorops.base.forking import cached_property, import_module
from tensorops.base.layout import HOST, Layout, packed_layout
from tensorops.base.options import Autotune, Engine
from tensorops.base.spec import RawTensor
from tensorops.compiler.outline import outline
from tensorops.compiler.plan import Plan
from tensorops.compiler.schedule import Form
from tensorops.distributed import executors
from tensorops.distributed.parts import Collector, Part, Parts, ranges_of
from tensorops.distributed.workers import RemoteJob, RemoteSpec
from tensorops.paths.optimize import Finder
from tensorops.paths.tree import Path
from tensorops.plans.drafter import Drafter
from tensorops.plans.operation_spec import OperationSpec
from tensorops.runtime.device import Device

Layouts = tuple[Layout, ...]


def progress_bar(slices: int, shown: bool = True) -> Any:
    return import_module("tqdm.auto").tqdm(total=slices, unit="slice", disable=not shown)


class InParts:
    def __init__(self, spec: OperationSpec, drafter: Drafter, device: Device) -> None:
        self._spec, self._drafter, self._device = spec, drafter, device
        self._plans: dict[Form, tuple[object, RemoteSpec, Plan]] = {}
        self.slices = 0
        """Of the last call."""

    def sum(self, operands: Sequence[RawTensor], path: Path, form: Form, executor: Any, progress: bool) -> Part:
        if self._spec.constants and self._spec.optimize is Finder.AUTO:
            path = self._path_without_constants
        if executor is None:
            remote, parts = self._here(operands, path, form)
        else:
            remote, parts = self._elsewhere(operands, path, form, executor)
        collector = Collector(remote.task, remote.slicing)
        self.slices = remote.slicing.count
        with progress_bar(self.slices, progress) as bar, closing(parts):
            for numbers, part in parts:
                collector.add(numbers, part)
                bar.update(len(numbers))
        return collector.whole()

    @cached_property
    def _path_without_constants(self) -> Path:
        return self._drafter.find_path(timed=True, folds=False)

    def _remote(self, layouts: Layouts, path: Path, form: Form) -> RemoteSpec:
        task, options, limit = self._spec.task, self._spec.options, self._drafter.memory_limit
        # Labels need not be picklable; and these plans are not promoted later.
        task = replace(task, equation=replace(task.equation, labels=tuple(range(len(task.equation.labels)))))
        options = replace(options, autotune=Autotune.NONE) if options.autotune is Autotune.INCREMENTAL else options
        remote = RemoteSpec(task, options, form, path, {}, limit)
        fitted = outline(remote.source(layouts, self._device), path, limit, self._drafter.sliced)
        return replace(remote, lengths=fitted.schedule.slicing.lengths)

    def _here(self, operands: Sequence[RawTensor], path: Path, form: Form) -> tuple[RemoteSpec, Parts]:
        device = self._device
        elsewhere = [n for n, operand in enumerate(operands) if device.name not in (HOST, operand.layout.device)]
        uploads = copies_on(device, {n: operands[n] for n in elsewhere})
        operands = [uploads.tensors.get(n, operand) for n, operand in enumerate(operands)]
        key = (layouts := tuple(operand.layout for operand in operands), path)
        known, remote, plan = self._plans.get(form, (None, None, None))
        if known != key or not (remote and plan):
            remote = self._remote(layouts, path, form)
            plan = remote.plan(layouts, device)
            self._plans[form] = (key, remote, plan)

        def parts(_keep_alive: object = uploads) -> Parts:
            runner = remote.runner(plan, device, [operand.pointer for operand in operands])
            yield from ((numbers, runner.sum(numbers)) for numbers in ranges_of(remote.slicing))

        return remote, parts()

    def _elsewhere(
        self, operands: Sequence[RawTensor], path: Path, form: Form, executor: Any
    ) -> tuple[RemoteSpec, Parts]:
        spec, device = self._spec, self._device
        remote = self._remote(tuple(_packed(operand.layout, device.name) for operand in operands), path, form)
        arrays = [np.empty(operand.layout.shape, dtypes.native(operand.layout.dtype)) for operand in operands]
        copy_all(zip(operands, arrays, strict=True), device.name)
        too_wide = dtypes.real_part(spec.task.dtype).itemsize > dtypes.FLOAT64.itemsize
        pinned = spec.options.device == HOST or spec.options.engine is Engine.CPU or too_wide
        job = RemoteJob(remote, arrays, needs_gpu=device.name != HOST or (False if pinned else None))
        return remote, executors.spread(job, ranges_of(remote.slicing), executor)


def _packed(layout: Layout, device: str) -> Layout:
    return packed_layout(layout.shape, dtypes.native(layout.dtype), device)
