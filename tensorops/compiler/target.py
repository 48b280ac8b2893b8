"""What a computation is compiled for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from tensorops.base.layout import Layout
from tensorops.base.options import Options
from tensorops.ir.computation import Computation
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.slicing import Slicing


class ResultForm(Enum):
    WHOLE = auto()
    PARTIAL_SUMS = auto()
    """The plan leaves the sum of any range of slices in its workspace, and the caller adds those up."""
    SCALED_PARTIAL_SUMS = auto()
    """The same for one slice at a time, with every tensor scaled so that it stays within its dtype's range."""
    LEAN_SCALED_PARTIAL_SUMS = auto()
    """The same with few copies: an operand is read in place, and the intermediate that it meets is scaled for both."""

    @property
    def is_scaled(self) -> bool:
        return self in (ResultForm.SCALED_PARTIAL_SUMS, ResultForm.LEAN_SCALED_PARTIAL_SUMS)


class CallSignature(NamedTuple):
    """All that a plan depends on in a call."""

    inputs: tuple[Layout, ...]
    """The operands that are not constants, and then C if the call has one."""
    result: Layout
    overlapping: bool = False
    """Whether the result shares memory with an input, so that it must be written last."""
    form: ResultForm = ResultForm.WHOLE
    wanted: tuple[int, ...] = ()
    """In a backward pass, the operands whose gradients it writes. `result` is then the gradient that it reads."""


@dataclass(frozen=True)
class Target:
    extents: tuple[int, ...]
    """For each mode."""
    signature: CallSignature
    options: Options
    cost_model: PathCostModel
    constants: Mapping[int, Layout] = field(default_factory=dict)
    """The layouts of the constant inputs, by their numbers."""
    is_generic: bool = False
    """Whether the plan will serve other extents too. It then chooses the intermediates' layouts with its decisions."""

    def needs_loop(self, slicing: Slicing) -> bool:
        """A result in parts comes from a loop even if there is only one slice."""
        return bool(slicing.lengths) or self.signature.form is not ResultForm.WHOLE

    def layouts_of(self, computation: Computation) -> dict[int, Layout]:
        """The layouts of a forward computation's inputs and output, by their numbers."""
        given = zip(computation.arguments, (*self.signature.inputs, self.signature.result), strict=True)
        return {**self.constants, **{value.number: layout for value, layout in given}}
