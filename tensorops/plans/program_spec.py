"""A traced function with its options, and the checks of each call against it."""

import functools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tensorops.base.dtypes import native
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.forking import cached_property
from tensorops.base.layout import ANYWHERE, Layout, check_writable, packed_layout, span
from tensorops.base.options import Options, Precision
from tensorops.base.sizes import Share
from tensorops.compiler.programs.differentiate import is_differentiable
from tensorops.compiler.programs.scalars import SCALAR_BYTES
from tensorops.compiler.target import CallSignature
from tensorops.ir.computation import Computation, Node, Value
from tensorops.ir.modes import ModeTable
from tensorops.ir.stored_text import computation_digest
from tensorops.plans.operation_spec import placed
from tensorops.runtime.arrays import Call


class NamedValue(NamedTuple):
    """An input or an output, with the layout of its array. The value lacks the axes of extent 1."""

    value: Value
    name: str
    layout: Layout


class Naming(NamedTuple):
    """The user's own words, for `explain`."""

    values: Mapping[Value, str]
    labels: Mapping[int, Counter[str]]
    """For each extent, how often a mode of it had each label."""


@dataclass(frozen=True)
class ProgramSpec:
    """It stands where an operation has its `OperationSpec`. The computation's inputs start with the scalars."""

    expression: str
    """The function's name."""
    traced: Computation
    table: ModeTable
    scalars: tuple[NamedValue, ...]
    arrays: tuple[NamedValue, ...]
    results: tuple[NamedValue, ...]
    """The empty ones come first."""
    positions: tuple[int, ...]
    """For each array that the function returns, its place among the `results`."""
    device: str
    options: Options
    memory_limit: Share | int | None
    naming: Naming
    as_written: Sequence[tuple[Node, int]]
    """Every node that the function has asked for, and how often."""

    finder = None
    """No search for a path is put off until the program is tuned."""

    def __post_init__(self) -> None:
        if (required := self.options.required_engine) and not required.serves(self.device):
            raise InvalidValueError(f"the {required} engine does not run on {self.device}")
        self.signature  # noqa: B018 - checks the devices now.

    @property
    def variables(self) -> range:
        """The positions among a signature's inputs whose strides may differ between calls."""
        return range(len(self.scalars) + len(self.arrays) + len(self.results) - 1)

    @property
    def returned(self) -> list[NamedValue]:
        return [self.results[position] for position in self.positions]

    def on(self, device: str, options: Options) -> "ProgramSpec":
        """The same program for arrays on any device, to be run on this one."""
        arrays = tuple([one._replace(layout=one.layout._replace(device=ANYWHERE)) for one in self.arrays])
        return replace(self, arrays=arrays, device=device, options=options)

    @cached_property
    def values_read(self) -> set[Value]:
        return {operand.value for node in self.traced.nodes for operand in node.operands}

    @cached_property
    def new_results(self) -> Sequence[Layout]:
        return [result.layout._replace(device=self.device) for result in self.results]

    @cached_property
    def signature(self) -> CallSignature:
        return self.signature_of([array.layout for array in self.arrays], None)

    @cached_property
    def sources(self) -> list[int]:
        """For each array returned, a bit for each that gets a gradient from it. Empty arrays leave no trace."""
        if any(0 in one.layout.shape for one in (*self.arrays, *self.results)):
            return [-1] * len(self.results)
        bits = {array.value: 1 << position for position, array in enumerate(self.arrays)}
        for node in self.traced.nodes:
            if is_differentiable(node):
                bits[node.result] = functools.reduce(operator.or_, [bits.get(x.value, 0) for x in node.operands], 0)
        return [bits.get(result.value, 0) for result in self.returned]

    def signature_of(
        self, inputs: Sequence[Layout], outs: Sequence[Layout] | None, overlapping: bool = False
    ) -> CallSignature:
        """Check a call's layouts. All the results but the last count among the signature's inputs."""
        for layout in outs or ():
            check_writable(layout)
        layouts = [packed_layout((), x.value.dtype, self.device)._replace(alignment=SCALAR_BYTES) for x in self.scalars]
        for (value, own_name, expected), layout in zip(
            (*self.arrays, *self.results), (*inputs, *(outs or self.new_results)), strict=True
        ):
            name = f"out{own_name.removeprefix('result')}" if value in self.traced.output_set else own_name
            if layout.shape != expected.shape:
                raise InvalidValueError(f"{name} has shape {layout.shape}, but the program is for {expected.shape}")
            if native(layout.dtype) != value.dtype:
                raise InvalidTypeError(f"{name} is {layout.dtype}, but the program is for {value.dtype}")
            layouts.append(squeezed(placed(layout, name, self.device, self.options)))
        return CallSignature(tuple(layouts[:-1]), layouts[-1], overlapping)

    def overlaps(self, call: Call) -> bool:
        """Whether writing a result could spoil an input or another result. Then all are written last, in order."""
        ranges = []
        for position, ((shape, strides, dtype, *_), pointer) in enumerate(
            zip(call.layouts, call.pointers, strict=True)
        ):
            low, high = span(shape, strides, dtype.itemsize)
            if low < high and (position >= len(self.arrays) or self.arrays[position].value in self.values_read):
                ranges.append((pointer + low, pointer + high, position >= len(self.arrays)))
        end_of_any = end_of_results = 0
        for start, end, is_result in sorted(ranges):
            if start < (end_of_any if is_result else end_of_results):
                return True
            end_of_any, end_of_results = max(end_of_any, end), max(end_of_results, end * is_result)
        return False

    def identity(self) -> dict[str, Any]:
        """What makes two programs the same one, in the fields of a plan file."""
        return {
            "operation": "Program",
            "input_modes": [],
            "output_modes": [],
            "shapes": [list(array.layout.shape) for array in self.arrays],
            "dtypes": [array.value.dtype.name for array in self.arrays],
            "result_dtype": ", ".join(result.value.dtype.name for result in self.results),
            "function": computation_digest(self.traced, self.table.extents),
            "factoring": "forbidden" if self.options.precision is Precision.STRICT else "allowed",
        }


def empty_first(returned: Sequence[NamedValue]) -> tuple[tuple[NamedValue, ...], tuple[int, ...]]:
    """A spec's `results` and `positions`."""
    order = sorted(range(len(returned)), key=lambda n: 0 not in returned[n].layout.shape)
    return tuple([returned[n] for n in order]), tuple(sorted(range(len(order)), key=order.__getitem__))


def squeezed(layout: Layout) -> Layout:
    """Without the axes of extent 1."""
    if 1 not in layout.shape:
        return layout
    axes = [axis for axis, extent in enumerate(layout.shape) if extent != 1]
    return layout._replace(shape=tuple(layout.shape[n] for n in axes), strides=tuple(layout.strides[n] for n in axes))
