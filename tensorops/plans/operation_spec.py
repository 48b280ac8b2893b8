"""The checked arguments of an operation's constructor, and the checks of each call against them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorops.base.dtypes import DType, can_cast, keeps_kind, native, parse_dtype
from tensorops.base.equation import Equation
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.forking import cached_property
from tensorops.base.layout import (
    ANYWHERE,
    HOST,
    Layout,
    check_writable,
    packed_layout,
    slowest_first,
)
from tensorops.base.options import Options, Workspace
from tensorops.base.sizes import Share
from tensorops.compiler.build import build
from tensorops.compiler.simplify import simplify
from tensorops.compiler.target import CallSignature
from tensorops.ir.computation import Computation, Einsum
from tensorops.ir.notation import Subscripts
from tensorops.paths.optimize import Finder, Optimize
from tensorops.runtime.arrays import Call
from tensorops.scalar.formula import find_reduce
from tensorops.scalar.inference import TypedFormula
from tensorops.scalar.operators import Operator

MOST_RESULT_MODES = 64


@dataclass(frozen=True)
class OperationSpec:
    """What an operation computes, on which layouts and with which options. It holds no data and no plan."""

    expression: str
    as_given: tuple[str | Subscripts, Mapping[str, Any]]
    """The constructor's expression, and its own keywords as they were read. They build the operation again."""
    parameters: Mapping[str, Any]
    """The operation's own arguments, as a plan file records them."""
    equation: Equation
    typed: TypedFormula
    options: Options
    operands: tuple[Layout, ...]
    out: Layout | None
    column_major: bool = False
    names: tuple[str, ...] = ()
    """The operands' names in error messages. If this is empty, they are named by position."""
    optimize: Optimize | None = None
    """None for the operations that are always one step."""
    memory_limit: Share | int | None = None
    constants: tuple[int, ...] = ()
    in_place: frozenset[int] = frozenset()
    """The operands that may be the result itself."""

    def __post_init__(self) -> None:
        self._check_modes()
        required = self.options.required_engine
        if required and not required.serves(self.device):
            raise InvalidValueError(f"the {required} engine does not run on {self.device}")
        self.signature  # noqa: B018 - checks `out` and the devices now.

    def _check_modes(self) -> None:
        equation, reduce = self.equation, find_reduce(self.typed.formula)
        if (rank := len(equation.output)) > MOST_RESULT_MODES:
            raise InvalidValueError(f"the result has {rank} modes, but arrays hold {MOST_RESULT_MODES} at most")
        for mode in equation.reduced:
            label = equation.labels[mode]
            if reduce is None:
                raise InvalidValueError(
                    f"mode {label!r} is missing from the result, and this operation sums nothing; a map takes reduce="
                )
            if equation.extents[mode] == 0 and reduce.identity is None:
                name = reduce.operator if isinstance(reduce.operator, Operator) else "reduction"
                raise InvalidValueError(f"mode {label!r} has extent 0, and the {name} of nothing is undefined")

    def computation(self, addend: Layout | None = None, with_constants: bool = True) -> Computation:
        """Build what a call computes. Without `with_constants`, the constant operands count as ordinary ones."""
        inputs = (*self.operands, addend) if addend else self.operands
        return build(self.equation, self.typed, inputs, self.constants if with_constants else ())

    @cached_property
    def finder(self) -> Optimize | None:
        """What gives the path, or None if there is only one step.

        A map that is a contraction has a path unless its workspace is limited, because it takes no `memory_limit`.
        """
        may_take_memory = self.options.workspace in (Workspace.DEFAULT, Workspace.MAX)
        if self.optimize is None and len(self.operands) > 2 and may_take_memory:
            node = simplify(self.computation()).nodes[0]
            return Finder.AUTO if isinstance(node, Einsum) and node.product else None
        return self.optimize

    @cached_property
    def dtypes(self) -> tuple[DType, ...]:
        return tuple(native(layout.dtype) for layout in self.operands)

    @cached_property
    def result_shape(self) -> tuple[int, ...]:
        return self.equation.shape_of(self.equation.output)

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
        order = list(range(len(self.result_shape)))[:: -1 if self.column_major else 1]
        order = slowest_first(self.out.strides) if self.out else order
        return packed_layout(self.result_shape, self.typed.result_dtype, self.device, order)

    @property
    def new_results(self) -> Sequence[Layout]:
        """What a call is expected to allocate."""
        return () if self.out else (self.result,)

    @cached_property
    def signature(self) -> CallSignature:
        return self.signature_of([self.operands[position] for position in self.variables], self.out)

    def signature_of(self, inputs: Sequence[Layout], out: Layout | None, overlapping: bool = False) -> CallSignature:
        """Check a call's layouts, and return them as the device will see them."""
        names = self.names or [*(f"operand {position}" for position in self.variables), "c"]
        for name, position, layout in zip(names, self.variables, inputs, strict=False):
            shape, dtype = self.operands[position].shape, self.dtypes[position]
            if layout.shape != shape:
                raise InvalidValueError(f"{name} has shape {layout.shape}, but the operation is for {shape}")
            if native(layout.dtype) != dtype:
                raise InvalidTypeError(f"{name} is {layout.dtype}, but the operation is for {dtype}")
        if out is not None:
            self._check_out(out)
        for addend in inputs[len(self.variables) :]:
            self._check_addend(addend)
        placed = tuple(map(self.placed, inputs, names))
        return CallSignature(placed, self.placed(out or self.result, "out"), overlapping)

    def _check_out(self, out: Layout) -> None:
        typed = self.typed
        if out.shape != self.result_shape:
            raise InvalidValueError(f"out has shape {out.shape}, but the result has shape {self.result_shape}")
        if native(out.dtype) != typed.result_dtype:
            raise InvalidTypeError(f"out is {out.dtype}, but the operation's result is {typed.result_dtype}")
        check_writable(out)

    def _check_addend(self, addend: Layout) -> None:
        typed, dtype = self.typed, parse_dtype(addend.dtype, "the dtype of c")
        shape = self.result_shape
        if len(addend.shape) != len(shape) or any(
            own not in (1, n) for own, n in zip(addend.shape, shape, strict=True)
        ):
            raise InvalidValueError(f"c has shape {addend.shape}, but the result has shape {shape}")
        if not (can_cast(dtype, typed.dtype) and keeps_kind(dtype, typed.result_dtype)):
            narrowest = typed.result_dtype if keeps_kind(typed.result_dtype, typed.dtype) else typed.dtype
            raise InvalidTypeError(f"c is {dtype}, which does not fit the operation's {narrowest}")

    def placed(self, layout: Layout, name: str) -> Layout:
        return placed(layout, name, self.device, self.options)

    def _ends_with_c(self, input_count: int) -> bool:
        """Whether a call's last input is read only at the element being written."""
        if input_count > len(self.variables) or self.constants:
            return input_count > len(self.variables)
        return input_count > 1 and self.equation.inputs[-1] == self.equation.output and not self._reduces

    @cached_property
    def _reduces(self) -> bool:
        return find_reduce(self.typed.formula) is not None

    def overlaps(self, call: Call) -> bool:
        """Whether writing the call's result could spoil an input. C may be the result itself."""
        count = len(call.arrays) - 1
        return call.overlaps_result(self.in_place or ((count - 1,) if self._ends_with_c(count) else ()))

    def may_be_result(self, input_count: int) -> Collection[int]:
        """The inputs that `overlaps` lets be the result itself."""
        return self.in_place or ((input_count - 1,) if self._ends_with_c(input_count) else ())


def placed(layout: Layout, name: str, device: str, options: Options) -> Layout:
    """An array's layout as an operation on `device` will see it."""
    if layout.device != device:
        if layout.device != ANYWHERE and not (layout.device == HOST and options.device):
            remedy = "; device='cuda:N' sends host arrays to a GPU" if HOST in (layout.device, device) else ""
            raise InvalidValueError(f"{name} is on {layout.device}, but the operation is on {device}{remedy}")
        layout = layout._replace(device=HOST) if device == HOST else layout.repacked(device)
    # The stride of an axis of extent 1 means nothing, and must not cause another plan.
    strides = tuple(stride if extent > 1 else 0 for extent, stride in zip(layout.shape, layout.strides, strict=True))
    return layout._replace(strides=strides)
