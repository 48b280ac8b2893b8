"""What an operation's constructor was told, checked; and checking each call against it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorops.base import dtypes
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.forking import cached_property
from tensorops.base.layout import (
    ANYWHERE,
    HOST,
    Layout,
    check_writable,
    packed_layout,
    slowest_first,
    span,
)
from tensorops.base.options import Options
from tensorops.base.sizes import Share
from tensorops.compiler.schedule import CallSignature
from tensorops.ir.task import Task
from tensorops.paths.optimize import Optimize
from tensorops.runtime.arrays import Call


@dataclass(frozen=True)
class OperationSpec:
    expression: str
    parameters: Mapping[str, Any]
    """The operation's own arguments, as a plan file records them."""
    task: Task
    options: Options
    operands: tuple[Layout, ...]
    out: Layout | None
    column_major: bool = False
    names: tuple[str, ...] = ()
    """What errors call the operands, if not by their positions here."""
    optimize: Optimize | None = None
    """None for the operations that are always one step."""
    memory_limit: Share | int | None = None
    constants: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        required = self.options.required_engine
        if required and not required.serves(self.device):
            raise InvalidValueError(f"the {required} engine does not run on {self.device}")
        self.signature  # noqa: B018 - checks `out` and the devices now.

    @cached_property
    def variables(self) -> list[int]:
        """The positions of the operands that each call brings."""
        return sorted(set(range(len(self.operands))).difference(self.constants))

    @cached_property
    def device(self) -> str:
        """Where the work is done."""
        placed = [layout.device for layout in (*self.operands, self.out) if layout and layout.device != ANYWHERE]
        return self.options.device or next(iter(placed), HOST)

    @cached_property
    def result(self) -> Layout:
        """The result of a call without `out`: packed, with its axes in the order of the constructor's `out`."""
        order = list(range(len(self.task.result_shape)))[:: -1 if self.column_major else 1]
        order = slowest_first(self.out.strides) if self.out else order
        return packed_layout(self.task.result_shape, self.task.result_dtype, self.device, order)

    @cached_property
    def signature(self) -> CallSignature:
        return self.signature_of([self.operands[position] for position in self.variables], self.out)

    def signature_of(self, inputs: Sequence[Layout], out: Layout | None, overlapping: bool = False) -> CallSignature:
        """Check a call's layouts, and give them as the device will see them."""
        task = self.task
        names = self.names or [*(f"operand {position}" for position in self.variables), "c"]
        for name, position, layout in zip(names, self.variables, inputs, strict=False):
            shape, dtype = task.shapes[position], task.dtypes[position]
            if layout.shape != shape:
                raise InvalidValueError(f"{name} has shape {layout.shape}, but the operation is for {shape}")
            if dtypes.native(layout.dtype) != dtype:
                raise InvalidTypeError(f"{name} is {layout.dtype}, but the operation is for {dtype}")
        if out is not None:
            self._check_out(out)
        for addend in inputs[len(self.variables) :]:
            self._check_addend(addend)
        placed = tuple(map(self.placed, inputs, names))
        return CallSignature(placed, self.placed(out or self.result, "out"), overlapping)

    def _check_out(self, out: Layout) -> None:
        task = self.task
        if out.shape != task.result_shape:
            raise InvalidValueError(f"out has shape {out.shape}, but the result has shape {task.result_shape}")
        if dtypes.native(out.dtype) != task.result_dtype:
            raise InvalidTypeError(f"out is {out.dtype}, but the operation's result is {task.result_dtype}")
        check_writable(out)

    def _check_addend(self, addend: Layout) -> None:
        task, dtype = self.task, dtypes.parse_dtype(addend.dtype, "the dtype of c")
        shape = task.result_shape
        if len(addend.shape) != len(shape) or any(
            own not in (1, n) for own, n in zip(addend.shape, shape, strict=True)
        ):
            raise InvalidValueError(f"c has shape {addend.shape}, but the result has shape {shape}")
        if not (dtypes.can_cast(dtype, task.dtype) and dtypes.keeps_kind(dtype, task.result_dtype)):
            narrowest = task.result_dtype if dtypes.keeps_kind(task.result_dtype, task.dtype) else task.dtype
            raise InvalidTypeError(f"c is {dtype}, which does not fit the operation's {narrowest}")

    def placed(self, layout: Layout, name: str) -> Layout:
        if layout.device != self.device:
            if layout.device != ANYWHERE and not (layout.device == HOST and self.options.device):
                remedy = "; device='cuda:N' sends host arrays to a GPU" if HOST in (layout.device, self.device) else ""
                raise InvalidValueError(f"{name} is on {layout.device}, but the operation is on {self.device}{remedy}")
            layout = layout._replace(device=HOST) if self.device == HOST else layout.repacked(self.device)
        # The stride of an axis of extent 1 means nothing, and must not cause another plan.
        strides = tuple(
            stride if extent > 1 else 0 for extent, stride in zip(layout.shape, layout.strides, strict=True)
        )
        return layout._replace(strides=strides)

    def _ends_with_c(self, input_count: int) -> bool:
        return input_count > len(self.variables) if self.constants else self.task.ends_with_c(input_count)

    def overlaps(self, call: Call) -> bool:
        """Whether writing the call's result could spoil an input. C may be the result itself."""
        *inputs, (result, pointer) = zip(call.layouts, call.pointers, strict=True)
        if self.task.in_place:
            inputs = [one for n, one in enumerate(inputs) if n not in self.task.in_place or one != (result, pointer)]
        elif inputs[-1:] == [(result, pointer)] and self._ends_with_c(len(inputs)):
            inputs.pop()
        low, high = span(result[0], result[1], result[2].itemsize)
        for (shape, strides, dtype, _, _, _), address in inputs:
            start, end = span(shape, strides, dtype.itemsize)
            if address + start < pointer + high and pointer + low < address + end:
                return True
        return False
