"""A traced program as an operation on flat lists of arrays and scalars."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, cast

import numpy as np

from tensorops.api.copies import copies_on
from tensorops.api.lifecycle import Arguments, Operation
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.layout import ANYWHERE, HOST, Layout
from tensorops.base.spec import RawTensor, TensorSpec
from tensorops.compiler.programs.scalars import words_of
from tensorops.compiler.target import CallSignature
from tensorops.plans.program_plans import ProgramPlans
from tensorops.plans.program_spec import ProgramSpec, squeezed
from tensorops.runtime.arrays import NUMPY, Call, Library, as_operand, checked_out, gpu_library
from tensorops.runtime.datasets import is_mapped


class ProgramCall(Call):
    """Its last arrays are the results, once those exist."""

    __slots__ = ("result_layouts",)

    result_layouts: Sequence[Layout]

    def __init__(self, arrays: Sequence[Any], outs: Sequence[Any] | None) -> None:
        *others, last = outs or [None]
        super().__init__([*arrays, *map(checked_out, others)], last)
        for out in others:
            self.has_files |= type(out) is not np.ndarray and is_mapped(out)

    def allocate_result(self) -> None:
        if not self.has_result:
            self.allocate_results(self.result_layouts)

    @property
    def results(self) -> list[Any]:
        return self.arrays[-len(self.result_layouts) :]


class FlatProgram(Operation):
    """`Program` adds the structure of the arguments and of the result. A program of gradients needs none."""

    _spec: ProgramSpec  # type: ignore[assignment]
    _library: Library | None = None
    """Whose arrays the results are, if a call brings none."""

    def __init__(self, spec: ProgramSpec) -> None:
        self._open(cast(Any, spec), ProgramPlans)
        self._types = [scalar.value.dtype for scalar in spec.scalars]

    def __repr__(self) -> str:
        results = ", ".join(f"{layout.dtype}{list(layout.shape)}" for layout in self._spec.new_results[:4])
        more, state = ", ..." * (len(self._spec.results) > 4), ", closed" * self._activity.closed
        return f"<{type(self).__name__} {self._expression!r} -> {results}{more} on {self._device.name}{state}>"

    def _copy_constants(self, arrays: Mapping[int, Any]) -> None:
        names, tensors = {value.number: name for value, name in self._spec.naming.values.items()}, {}
        arrays = {number: as_operand(array, number) for number, array in arrays.items()}
        for number, array in arrays.items():
            if isinstance(array, TensorSpec):
                raise InvalidTypeError(f"{names[number]} is a constant, so it must be an array and not a TensorSpec")
            if getattr(array, "requires_grad", False):
                raise InvalidTypeError(f"{names[number]} requires a gradient, which a constant cannot get; detach it")
            call = Call([array], array if isinstance(array, RawTensor) else None)
            if (device := call.layouts[0][3]) not in (HOST, ANYWHERE, self._device.name):
                raise InvalidValueError(f"{names[number]} is on {device}, but the program is on {self._device.name}")
            self._device.await_inputs(call, None)
            tensors[number] = RawTensor(squeezed(Layout(*call.layouts[0])), call.pointers[0])
            if device == self._device.name and not (self._library or call.library.is_special):
                self._library = call.library
        self._plans.constants = copies_on(self._device, tensors) if tensors else None

    def _identity(self) -> dict[str, Any]:
        return self._spec.identity()

    def _new_call(self, arrays: Sequence[Any], scalars: Sequence[Any], outs: Sequence[Any] | None) -> ProgramCall:
        in_order = outs and [out for _, out in sorted(zip(self._spec.positions, outs, strict=True), key=itemgetter(0))]
        call = ProgramCall(arrays, in_order)
        call.scalars = words_of(scalars, self._types) if scalars else ()
        call.result_layouts = self._spec.new_results
        if not call.arrays:
            call.library = self._library or (NUMPY if self._device.name == HOST else gpu_library())
        return call

    def _execute_directly(self, arguments: Arguments, out: Any, stream: Any) -> Sequence[Any]:
        """`out` and the list that is returned are both in the order in which the function returns its arrays."""
        call = self._new_call(*arguments, out)
        self._run(call, stream)
        return self._in_order(call)

    def _in_order(self, call: ProgramCall) -> list[Any]:
        results = call.results
        return [results[position] for position in self._spec.positions]

    def _signature_of(self, call: Call) -> CallSignature:
        layouts, count = [Layout(*fields) for fields in call.layouts], len(self._spec.arrays)
        overlapping = call.has_result and not call.has_files and self._spec.overlaps(call)
        return self._spec.signature_of(layouts[:count], layouts[count:], overlapping)

    def _needs_transfers(self, call: Call) -> bool:
        assert isinstance(call, ProgramCall)
        self._signature_of(call)
        there = [fields[3] == self._device.name for fields in call.layouts]
        if not call.has_result:
            if there and not any(there):
                call.result_layouts = [layout._replace(device=HOST) for layout in call.result_layouts]
            for layout in call.result_layouts:
                self._check_fits(layout)
        return self._device.name != HOST and not all(there)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._plans.constants = None
