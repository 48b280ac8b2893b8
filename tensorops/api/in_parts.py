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
from tensorops.compiler.pipeline import Plan, fitted_schedule
from tensorops.compiler.target import ResultForm
from tensorops.distributed import executors
from tensorops.distributed.parts import Collector, Part, PartRunner, Parts, ranges_of
from tensorops.distributed.workers import RemoteJob, RemoteSpec
from tensorops.paths.optimize import Finder
from tensorops.paths.tree import Path
from tensorops.plans.operation_spec import OperationSpec
from tensorops.plans.path_choice import PathChooser
from tensorops.runtime.device import Device

Layouts = tuple[Layout, ...]


def progress_bar(slices: int, shown: bool = True) -> Any:
    return import_module("tqdm.auto").tqdm(total=slices, unit="slice", disable=not shown)


class InParts:
    def __init__(self, spec: OperationSpec, paths: PathChooser, device: Device) -> None:
        self._spec, self._paths, self._device = spec, paths, device
        self._plans: dict[ResultForm, tuple[object, RemoteSpec, Plan]] = {}
        self.slices = 0
        """The number of slices in the last call."""

    def sum(self, operands: Sequence[RawTensor], path: Path, form: ResultForm, executor: Any, progress: bool) -> Part:
        if self._spec.constants and self._spec.optimize is Finder.AUTO:
            path = self._path_without_constants
        if executor is None:
            remote, parts = self._here(operands, path, form)
        else:
            remote, parts = self._elsewhere(operands, path, form, executor)
        collector = Collector(remote.contraction, remote.slicing)
        self.slices = remote.slicing.count
        with progress_bar(self.slices, progress) as bar, closing(parts):
            for numbers, part in parts:
                collector.add(numbers, part)
                bar.update(len(numbers))
        return collector.whole()

    @cached_property
    def _path_without_constants(self) -> Path:
        return self._paths.find_path(timed=True, folds=False)

    def _remote(self, layouts: Layouts, path: Path, form: ResultForm) -> RemoteSpec:
        spec, options, limit = self._spec, self._spec.options, self._paths.memory_limit
        if options.autotune is Autotune.INCREMENTAL:  # Nothing would tune these plans later.
            options = replace(options, autotune=Autotune.NONE)
        remote = RemoteSpec(spec.computation(with_constants=False), spec.equation.extents, options, form, path, limit)
        target = remote.target(layouts, self._device)
        loop = fitted_schedule(remote.computation, target, path, limit, self._paths.sliced).loop
        assert loop is not None
        return replace(remote, lengths=loop.slicing.lengths, most_kept=loop.slicing.most_kept)

    def _here(self, operands: Sequence[RawTensor], path: Path, form: ResultForm) -> tuple[RemoteSpec, Parts]:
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
            runner = PartRunner(remote.contraction, plan.executable, device, [operand.pointer for operand in operands])
            yield from ((numbers, runner.sum(numbers)) for numbers in ranges_of(remote.slicing))

        return remote, parts()

    def _elsewhere(
        self, operands: Sequence[RawTensor], path: Path, form: ResultForm, executor: Any
    ) -> tuple[RemoteSpec, Parts]:
        spec, device = self._spec, self._device
        remote = self._remote(tuple(_packed(operand.layout, device.name) for operand in operands), path, form)
        arrays = [np.empty(operand.layout.shape, dtypes.native(operand.layout.dtype)) for operand in operands]
        copy_all(zip(operands, arrays, strict=True), device.name)
        too_wide = dtypes.real_part(spec.typed.dtype).itemsize > dtypes.FLOAT64.itemsize
        pinned = spec.options.device == HOST or spec.options.engine is Engine.CPU or too_wide
        job = RemoteJob(remote, arrays, needs_gpu=device.name != HOST or (False if pinned else None))
        return remote, executors.spread(job, ranges_of(remote.slicing), executor)


def _packed(layout: Layout, device: str) -> Layout:
    return packed_layout(layout.shape, dtypes.native(layout.dtype), device)
