"""The operation behind a function's call that takes a generic plan."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorops.api.lifecycle import Operation
from tensorops.api.runnable import UNSCALED, Runnable
from tensorops.api.scalars import ScalarChecks
from tensorops.base.layout import Layout, packed_layout, packed_strides
from tensorops.engines.generic.cpu import NumpyProgram
from tensorops.plans.generic_call import GenericCall
from tensorops.plans.observing import NvtxRanges, wants_nvtx
from tensorops.plans.pattern import Pattern
from tensorops.plans.size_class import SizeClass, Template, size_class_of
from tensorops.plans.storage import StorageOrder, packed_storage, storage_of
from tensorops.runtime.activity import Activity
from tensorops.runtime.arrays import Call

_BACKWARD_PASSES_KEPT = 4


class Prototype:
    """An operation of a function, kept as the model of those with other expressions and shapes."""

    def __init__(self, operation: Operation, call: Call, keywords: Mapping[str, Any]) -> None:
        """The `keywords` build an exact operation later, so nobody may change their values."""
        self.keywords = {**keywords, **vars(operation._spec.options)}  # A backward pass may run under other defaults.
        self.template = Template(operation._spec, call.layouts, operation._sums_ellipsis)
        self.scalar_checks: ScalarChecks = operation._scalar_checks
        self.is_column_major = operation._is_column_major
        self.has_nvtx_ranges = wants_nvtx()
        self.activity = Activity()
        """These operations are never closed, so they can share one."""


class Family:
    """The calls of a function that differ only in their extents. They share a size class and a layout of the result."""

    def __init__(self, prototype: Prototype, size_class: SizeClass, column_major: bool) -> None:
        self.prototype, self.size_class = prototype, size_class
        self._order = range(len(size_class.pattern.output))[:: -1 if column_major else 1]

    @classmethod
    def of(
        cls, prototype: Prototype, pattern: Pattern, call: Call, storages: tuple[StorageOrder, ...]
    ) -> "Family | None":
        """Return None if the call takes no generic plan, or if its shapes do not agree."""
        template, column_major = prototype.template, prototype.is_column_major(call.layouts[: prototype.template.count])
        if (extents := pattern.extents(call.layouts[: template.count])) is None:
            return None
        if any([storage.rank != len(pattern.output) for storage in storages[template.count :]]):  # noqa: C419
            return None
        if not call.has_result:
            axes = [axis for axis, mode in enumerate(pattern.output) if extents[mode] > 1][:: -1 if column_major else 1]
            storages += (
                packed_storage(template.spec.typed.result_dtype, template.device.name, len(pattern.output), axes),
            )
        size_class = size_class_of(template, pattern, storages)
        return cls(prototype, size_class, column_major) if size_class else None

    def bind(self, call: Call) -> GenericCall | None:
        """Return None if the call's shapes do not agree."""
        size_class, layouts = self.size_class, call.layouts
        template, pattern = size_class.template, size_class.pattern
        if (extents := pattern.extents(layouts[: template.count])) is None:
            return None
        shape = tuple(map(extents.__getitem__, pattern.output))
        for fields in layouts[template.count :]:
            if fields[0] != shape:
                return None
        if not call.has_result:
            dtype = size_class.arguments[-1].dtype
            layouts += (Layout(shape, packed_strides(shape, dtype.itemsize, self._order), dtype, template.device.name),)
        return GenericCall(size_class, extents, layouts)


class GenericOperation(Runnable):
    """It is made in microseconds, since it has no spec and plans nothing.

    A call that a generic plan cannot serve goes to the ordinary operation, which `exact` looks up or builds.
    """

    __slots__ = (
        "_activity",
        "_backward_calls",
        "_device",
        "_generic",
        "_result",
        "_scalar_checks",
        "exact",
        "template",
    )

    def __init__(self, prototype: Prototype, generic: GenericCall, exact: Callable[[], Operation]) -> None:
        self.template, self._generic, self.exact = prototype.template, generic, exact
        self._device, self._activity = prototype.template.device, prototype.activity
        self._scalar_checks, self._result = prototype.scalar_checks, generic.layouts[-1]  # type: ignore[assignment]
        self._backward_calls: dict[Any, GenericCall] = {}

    def _run(self, call: Call, stream: Any, blocking: bool = False) -> Any:
        generic, template = self._generic, self.template
        # A zero scalar must hide NaNs, and an `out` that overlaps an input must be written last.
        if 0 in call.scalars or call.has_files or (call.has_result and call.overlaps_result((template.count,))):
            return self._run_exactly(call, stream, blocking)
        generic.calls_until_review -= 1
        if generic.calls_until_review < 0 and not self._device.is_capturing(call, stream):
            generic.review()
        executable: Any = generic.executable
        try:
            if type(executable) is NumpyProgram and call.is_plain_numpy and stream is None:
                result = call.arrays[-1] if call.has_result else self._new_array()
                executable.run([*call.arrays] if call.has_result else [*call.arrays, result], call.scalars)
                return result
            self._device.run(executable, call, stream, blocking or template.blocking, self._activity)
        except MemoryError:  # An exact plan can make do with less, or else says what is short.
            return self._run_exactly(call, stream, blocking)
        return call.arrays[-1]

    def _run_exactly(self, call: Call, stream: Any, blocking: bool) -> Any:
        exact = self.exact()
        if self._device.is_capturing(call, stream):  # The calls before the capture may all have taken the generic plan.
            with self._device.active(), self._device.despite_captures():
                exact._plans.plan_for(exact._signature_of(call), capturing=False)
        return exact._run(call, stream, blocking)

    def _new_array(self) -> np.ndarray:
        shape, strides, dtype, _, _, _ = self._result
        return np.ndarray(shape, dtype, None, 0, strides)

    def repeat(self, operands: Sequence[np.ndarray]) -> np.ndarray | None:
        """Run a call that has only its NumPy operands, or return None if it needs more of what `_run` does."""
        generic = self._generic
        executable = generic.executable
        if generic.calls_until_review < 1 or type(executable) is not NumpyProgram:
            return None
        generic.calls_until_review -= 1
        try:
            executable.run([*operands, result := self._new_array()], UNSCALED)
        except MemoryError:
            return None
        return result

    def gradients(self, tensors: Sequence[Any], alpha: Any, wanted: tuple[int, ...]) -> list[Any] | None:
        """Do what `BackwardPlans.run` does, or return None if that takes an exact plan."""
        call = Call(tensors)
        generic: Any = self._backward_calls.get((call.layouts, wanted)) or self._backward_call(call, wanted)
        if generic is None:
            return None
        generic.calls_until_review -= 1
        if generic.calls_until_review < 0 and not self._device.is_capturing(call, None):
            generic.review()
        call.scalars = (alpha,)
        try:
            results = call.allocate_results(generic.layouts[len(tensors) :])
            self._device.run(generic.executable, call, None, self.template.blocking, self._activity)
        except MemoryError:
            return None
        return results

    def _backward_call(self, call: Call, wanted: tuple[int, ...]) -> GenericCall | None:
        forward, template = self._generic, self.template
        # Autograd does not notice if a tensor's `data` has been swapped, and a gradient may be a lazy conjugate.
        expected = (*forward.layouts[: template.count], forward.layouts[-1])
        for (shape, _, dtype, device, _, pending), known in zip(call.layouts, expected, strict=True):
            if (shape, dtype, device) != (known[0], known[2], known[3]) or pending not in ((), ("conj",)):
                return None
        size_class = size_class_of(template, forward.size_class.pattern, tuple(map(storage_of, call.layouts)), wanted)
        if size_class is None:
            return None
        sizes = dict(zip(size_class.pattern.modes, forward.extents, strict=True))
        results = [packed_layout([sizes[m] for m in x.modes], x.dtype, self._device.name) for x in size_class.gradients]
        generic = GenericCall(size_class, forward.extents, (*call.layouts, *results))
        if generic.executable is None:
            return None
        if not generic.is_provisional:
            if len(self._backward_calls) >= _BACKWARD_PASSES_KEPT:
                self._backward_calls.clear()
            self._backward_calls[call.layouts, wanted] = generic
        return generic


class ProfiledOperation(GenericOperation):
    """A generic operation under TENSOROPS_NVTX."""

    __slots__ = ("_ranges",)

    def __init__(self, ranges: NvtxRanges, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ranges = ranges

    def _run(self, call: Call, stream: Any, blocking: bool = False) -> Any:
        return self._ranges.launching(partial(super()._run, call, stream, blocking))

    def gradients(self, tensors: Sequence[Any], alpha: Any, wanted: tuple[int, ...]) -> list[Any] | None:
        return self._ranges.launching(partial(super().gradients, tensors, alpha, wanted))
