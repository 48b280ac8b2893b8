"""Computing a contraction's bare sum part by part, here or on an executor's workers."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from tensorops.network import executors
from tensorops.network.outline import outline
from tensorops.network.parts import Collector, Part, Parts, ranges_of
from tensorops.network.paths import Finder
from tensorops.network.plan import Plan
from tensorops.network.schedule import Form
from tensorops.network.tree import Path
from tensorops.network.workers import Job, Recipe
from tensorops.operations.copies import copies_on, copy_all
from tensorops.operations.drafter import Drafter
from tensorops.operations.statement import Statement
from tensorops.problem import dtypes
from tensorops.problem.forking import cached_property, import_module
from tensorops.problem.layout import HOST, Layout, packed_layout
from tensorops.problem.options import Autotune, Engine
from tensorops.problem.spec import RawTensor
from tensorops.runtime.device import Device

Layouts = tuple[Layout, ...]


def progress_bar(slices: int, shown: bool = True) -> Any:
    return import_module("tqdm.auto").tqdm(total=slices, unit="slice", disable=not shown)


class InParts:
    def __init__(self, statement: Statement, drafter: Drafter, device: Device) -> None:
        self._statement, self._drafter, self._device = statement, drafter, device
        self._plans: dict[Form, tuple[object, Recipe, Plan]] = {}
        self.slices = 0
        """Of the last call."""

    def sum(self, operands: Sequence[RawTensor], path: Path, form: Form, executor: Any, progress: bool) -> Part:
        if self._statement.constants and self._statement.optimize is Finder.AUTO:
            path = self._path_without_constants
        if executor is None:
            recipe, parts = self._here(operands, path, form)
        else:
            recipe, parts = self._elsewhere(operands, path, form, executor)
        collector = Collector(recipe.task, recipe.slicing)
        self.slices = recipe.slicing.count
        with progress_bar(self.slices, progress) as bar, closing(parts):
            for numbers, part in parts:
                collector.add(numbers, part)
                bar.update(len(numbers))
        return collector.whole()

    @cached_property
    def _path_without_constants(self) -> Path:
        return self._drafter.find_path(timed=True, folds=False)

    def _recipe(self, layouts: Layouts, path: Path, form: Form) -> Recipe:
        task, options, limit = self._statement.task, self._statement.options, self._drafter.memory_limit
        # Labels need not be picklable; and these plans are not promoted later.
        task = replace(task, equation=replace(task.equation, labels=tuple(range(len(task.equation.labels)))))
        options = replace(options, autotune=Autotune.NONE) if options.autotune is Autotune.INCREMENTAL else options
        recipe = Recipe(task, options, form, path, {}, limit)
        fitted = outline(recipe.source(layouts, self._device), path, limit, self._drafter.sliced)
        return replace(recipe, lengths=fitted.schedule.slicing.lengths)

    def _here(self, operands: Sequence[RawTensor], path: Path, form: Form) -> tuple[Recipe, Parts]:
        device = self._device
        elsewhere = [n for n, operand in enumerate(operands) if device.name not in (HOST, operand.layout.device)]
        uploads = copies_on(device, {n: operands[n] for n in elsewhere})
        operands = [uploads.tensors.get(n, operand) for n, operand in enumerate(operands)]
        key = (layouts := tuple(operand.layout for operand in operands), path)
        known, recipe, plan = self._plans.get(form, (None, None, None))
        if known != key or not (recipe and plan):
            recipe = self._recipe(layouts, path, form)
            plan = recipe.plan(layouts, device)
            self._plans[form] = (key, recipe, plan)

        def parts(_keep_alive: object = uploads) -> Parts:
            runner = recipe.runner(plan, device, [operand.pointer for operand in operands])
            yield from ((numbers, runner.sum(numbers)) for numbers in ranges_of(recipe.slicing))

        return recipe, parts()

    def _elsewhere(self, operands: Sequence[RawTensor], path: Path, form: Form, executor: Any) -> tuple[Recipe, Parts]:
        statement, device = self._statement, self._device
        recipe = self._recipe(tuple(_packed(operand.layout, device.name) for operand in operands), path, form)
        arrays = [np.empty(operand.layout.shape, dtypes.native(operand.layout.dtype)) for operand in operands]
        copy_all(zip(operands, arrays, strict=True), device.name)
        too_wide = dtypes.real_part(statement.task.dtype).itemsize > dtypes.FLOAT64.itemsize
        pinned = statement.options.device == HOST or statement.options.engine is Engine.CPU or too_wide
        job = Job(recipe, arrays, needs_gpu=device.name != HOST or (False if pinned else None))
        return recipe, executors.spread(job, ranges_of(recipe.slicing), executor)


def _packed(layout: Layout, device: str) -> Layout:
    return packed_layout(layout.shape, dtypes.native(layout.dtype), device)
