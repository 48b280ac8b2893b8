"""A `Schedule`: the problems of one call in order, and the buffers that they read and write. It is plain data."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from tensorops.base.dtypes import DType
from tensorops.base.layout import Layout
from tensorops.paths.slicing import Slicing
from tensorops.problem.blocks import BlockProblem
from tensorops.problem.problem import Problem, make_problem
from tensorops.scalar.formula import Formula, Reduce, Scale, as_product
from tensorops.scalar.semirings import with_infinities_kept


class Storage(Enum):
    """Whose memory a buffer is, and so how long it lives."""

    ARGUMENT = auto()
    """One of the call's arrays."""
    CONSTANT = auto()
    """The operation's copy of a constant operand."""
    FOLDED = auto()
    """A result that follows from constants alone. It is computed once, and lives as long as the plan."""
    RESERVED = auto()
    """A part of the workspace that lasts for the whole call."""
    FACTOR = auto()
    """One number by which a tensor was scaled. These lie side by side in the workspace, after the reserved buffers."""
    TEMPORARY = auto()
    """A part of the arena. It lasts from its first use in a stage to its last, and then other buffers take it."""


class Buffer(NamedTuple):
    storage: Storage
    number: int
    nbytes: int = 0
    """It is 0 for the memory that a plan does not allocate."""


class TensorView(NamedTuple):
    modes: tuple[int, ...]
    layout: Layout
    buffer: Buffer
    offset: int = 0
    """Where its first element lies in the buffer, in bytes."""


@dataclass(frozen=True, eq=False)
class Step:
    """One problem, with the tensors that it reads and writes."""

    problem: Problem
    inputs: tuple[TensorView, ...]
    output: TensorView
    takes_scalars: bool
    """Whether it is given the call's scalars."""
    scalars: tuple[complex, ...] = ()
    """What it is given otherwise. If this is empty, they are all 1."""

    @property
    def is_plain(self) -> bool:
        """Whether it scales nothing and takes its buffers from their starts, so that it can share a launch."""
        if isinstance(self.problem, BlockProblem):
            return False
        return not self.scalars and not any(view.offset for view in (*self.inputs, self.output))


@dataclass(frozen=True, eq=False, kw_only=True)
class LoopStep(Step):
    """A schedule with a loop, as one step of a program. Its `problem` is that of the loop's last step."""

    schedule: "Schedule"


class Group(NamedTuple):
    """Tiny steps that share one launch."""

    steps: tuple[Step, ...]


Stage = tuple[Step, ...]
"""Steps that run in order and share the arena."""


class LoopBody(NamedTuple):
    """What runs for the slices of one shape."""

    steps: Stage
    start: Stage = ()
    """Copies the first slice's result to the running total, if several slices add up."""
    add: Stage = ()
    """Adds any later slice's result to the running total."""
    finish: Stage = ()
    """Applies the epilogue to the total, after the last slice of one part of the result."""
    gathers: Stage = ()
    """Copies the slices of small operands to fixed places, so that the steps have the same pointers in every slice."""
    depths: Mapping[Step, int] = {}
    """How many loops each step and gather lies within. It runs when one of those moves on. The default is all."""

    def nest(self, loops: int) -> list[tuple[int, Stage]]:
        """The gathers and the steps as stages, each with its depth, from the outermost loop in."""
        stages = defaultdict[tuple[int, int], list[Step]](list)
        for turn, steps in enumerate((self.gathers, self.steps)):
            for step in steps:
                stages[self.depths.get(step, loops), turn].append(step)
        return [(depth, tuple(stages[depth, turn])) for depth, turn in sorted(stages)]


@dataclass(frozen=True)
class Loop:
    """A run over slices. The last range of a mode may be shorter, so slices can have several shapes."""

    slicing: Slicing
    bodies: Mapping[tuple[int, ...], LoopBody]
    moves: tuple[tuple[Buffer, int, int], ...]
    """Each (buffer, mode, stride) says how far a pointer moves for one index along a sliced mode."""
    total: TensorView | None
    """Where slices are added up. If None, they go to the outputs, which a backward pass must first fill with zeros."""

    def runs(self) -> dict[Step, int]:
        """How often each step and gather runs in a call."""
        slicing = self.slicing
        stages = ((shape, *pair) for shape, body in self.bodies.items() for pair in body.nest(len(slicing.lengths)))
        return {
            step: runs for shape, depth, stage in stages for runs in [slicing.runs_of(shape, depth)] for step in stage
        }


@dataclass(frozen=True)
class Schedule:
    buffers: tuple[Buffer, ...]
    """All but the temporary ones, in the order of `Storage`. A running plan has one pointer for each."""
    outputs: tuple[TensorView, ...]
    folding: Stage
    """Computes the folded buffers, once."""
    common: Stage
    """Runs once in each call, before the loop if there is one."""
    loop: Loop | None = None
    unstaging: Stage = ()
    """If `out` overlaps an input, the other stages write to the workspace in its place, and this copies that to it."""
    rounds_products: bool = False
    """As for the `Computation`."""

    def buffers_in(self, storage: Storage) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.storage is storage]

    @property
    def slices(self) -> int:
        return self.loop.slicing.count if self.loop else 1

    @property
    def stages(self) -> Iterator[Stage]:
        yield from (self.folding, self.common)
        if loop := self.loop:
            for body in loop.bodies.values():
                yield from (stage for _, stage in body.nest(len(loop.slicing.lengths)))
                yield from (body.start, body.add, body.finish)
        yield self.unstaging

    @property
    def steps(self) -> list[Step]:
        """Those whose decisions a plan file holds, in its order, with the steps of each inner loop in its place."""
        bodies = self.loop.bodies.values() if self.loop else ()
        in_loop = (stage for body in bodies for stage in (body.steps, body.start, body.add, body.finish))
        steps = (step for stage in (self.folding, self.common, *in_loop, self.unstaging) for step in stage)
        return [one for step in steps for one in (step.schedule.steps if isinstance(step, LoopStep) else [step])]

    @property
    def inner_loops(self) -> list["Schedule"]:
        return [step.schedule for step in self.common if isinstance(step, LoopStep)]

    @property
    def flops(self) -> int:
        """Those of one call, without adding up the slices."""
        flops = sum((step.schedule if isinstance(step, LoopStep) else step.problem).flops for step in self.common)
        return flops + sum(step.problem.flops * runs for step, runs in (self.loop.runs() if self.loop else {}).items())


def count_reads(steps: Iterable[Step]) -> Counter[Buffer]:
    """A forward pass reads each intermediate once, and a backward pass may do so more often."""
    return Counter(view.buffer for step in steps for view in step.inputs)


def make_step(
    inputs: Sequence[TensorView], output: TensorView, formula: Formula, dtype: DType, takes_scalars: bool = True
) -> Step:
    views = (*inputs, output)
    if isinstance(formula, Reduce) and as_product(scaled := Scale(0, (formula,))):
        formula, takes_scalars = scaled, False  # The engines know a product only with a scalar in front.
    elif as_product(formula) is None:
        return Step(_problem([view[:2] for view in views], formula, dtype), tuple(inputs), output, takes_scalars)
    # A product's formula names no mode. With the modes numbered afresh, equal steps of a network share one problem.
    numbers: dict[int, int] = {}
    tensors = tuple((tuple(numbers.setdefault(m, len(numbers)) for m in view.modes), view.layout) for view in views)
    return Step(_shared_problem(tensors, formula, dtype), tuple(inputs), output, takes_scalars)


def _problem(tensors: Sequence[tuple[tuple[int, ...], Layout]], formula: Formula, dtype: DType) -> Problem:
    extents: dict[int, int] = {}  # A mode along which all of these tensors broadcast has extent 1 here.
    for modes, layout in tensors:
        for mode, extent in zip(modes, layout.shape, strict=True):
            if extents.get(mode, 1) == 1:
                extents[mode] = extent
    *inputs, output = (layout.dtype for _, layout in tensors)
    return make_problem(extents, tensors[:-1], tensors[-1], with_infinities_kept(formula, inputs, dtype, output), dtype)


_shared_problem = lru_cache(maxsize=256)(_problem)
