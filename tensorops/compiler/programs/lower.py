"""The pass that gives a program's values their memory and its nodes their problems."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tensorops.base.dtypes import DType
from tensorops.base.layout import Layout, alignment_of, packed_layout, reshaped_strides
from tensorops.compiler.lower import Lowering
from tensorops.compiler.programs.nodes import count_readers, is_view
from tensorops.compiler.programs.placement import place
from tensorops.compiler.schedule import (
    Buffer,
    LoopBody,
    LoopStep,
    Schedule,
    Stage,
    Step,
    Storage,
    TensorView,
    make_step,
)
from tensorops.compiler.target import Target
from tensorops.ir.builder import function_of
from tensorops.ir.computation import (
    BlockProduct,
    Computation,
    Cut,
    Einsum,
    Node,
    Operand,
    Padding,
    Reshape,
    Sliced,
    Sum,
    Value,
    Window,
)
from tensorops.paths.slicing import Slicing
from tensorops.paths.tree import Network
from tensorops.problem.blocks import BlockProblem, BlockTable
from tensorops.scalar.formula import Constant, Factor, Product
from tensorops.scalar.operators import UnaryOperator

_COPY = Product((Factor(0),)).body


def lower_program(computation: Computation, layouts: Mapping[int, Layout], target: Target) -> Schedule:
    """The computation's `constants` include the results that are to be folded."""
    return _ProgramLowering(computation, layouts, target, Slicing(Network((), frozenset(), target.extents))).schedule()


class _ProgramLowering(Lowering):
    """Adds views, orders of axes, work in place and inner loops to the lowering of a contraction."""

    def __init__(
        self, computation: Computation, layouts: Mapping[int, Layout], target: Target, slicing: Slicing
    ) -> None:
        self._sums_slices = slicing.terms > 1
        # Slices that add up are first written to a part of their own, and not to the output.
        placed = replace(computation, nodes=computation.nodes[:-1]) if self._sums_slices else computation
        self._homes, self._orders = place(placed, slicing.extents, layouts, target.cost_model)
        super().__init__(computation, layouts, target, slicing)
        readers = count_readers(computation)
        self._read_once = {
            node.result for node in computation.nodes if readers[node.result.number] == 1 and not is_view(node)
        }
        self._views: dict[Value, TensorView] = {}
        """The values that lie in the memory of another, as far as the stage has come."""

    def _choose_gathers(self, nodes: Sequence[Node]) -> list[Operand]:
        """A program's values may be views of its arguments, so those are read where they lie."""
        return []

    def schedule(self) -> Schedule:
        computation, extents, loop = self._computation, self._target.extents, None
        folded = [node for node in computation.nodes if node.result.number in computation.constants]
        common = [node for node in computation.nodes if node.result.number not in computation.constants]
        folding = self._stage(folded, extents)
        if self._sums_slices:
            common, loop = self._summing_loop(common)
        elif self._slicing.lengths:
            common, loop = [], self._loop([LoopBody(self._stage(common, one)) for one in self._slice_extents()], None)
        steps = self._stage(common, extents)
        written = {step.output.buffer for step in folding}
        kept = {
            x.buffer: x.buffer._replace(storage=Storage.FOLDED)
            for step in steps
            for x in step.inputs
            if x.buffer in written
        }
        outputs = tuple(self._view(value.operand, extents) for value in computation.outputs)
        buffers = (*self._buffers.values(), *kept.values())
        return Schedule(buffers, outputs, _with_buffers(folding, kept), _with_buffers(steps, kept), loop)

    # Memory

    def _packed(self, value: Value, extents: Sequence[int]) -> Layout:
        shape = [extents[mode] for mode in value.dimensions]
        return packed_layout(shape, value.dtype, self._device, self._orders.get(value))

    def _view(self, operand: Operand, extents: Sequence[int]) -> TensorView:
        value, modes = operand
        if value in self._views:
            return self._views[value]._replace(modes=modes)
        if value not in self._homes:
            return super()._view(operand, extents)
        owner, axes = self._homes[value]
        view = self._view(owner.operand, extents)
        shape, strides = (tuple(numbers[axis] for axis in axes) for numbers in view.layout[:2])
        return view._replace(modes=modes, layout=view.layout._replace(shape=shape, strides=strides))

    def _in_place(self, node: Einsum, inputs: Sequence[TensorView], output: TensorView) -> TensorView | None:
        """The output of an elementwise function, moved to an input that nothing else reads."""
        if node.result in self._homes or output.buffer.storage is not Storage.TEMPORARY or self._slicing.lengths:
            return None
        constants, strides = self._computation.constants, dict(zip(output.modes, output.layout.strides, strict=True))
        for (value, modes), (_, layout, buffer, _) in zip(node.operands, inputs, strict=True):
            is_free = value in self._read_once and (value.number in constants) == (node.result.number in constants)
            is_alike = (layout.dtype, dict(zip(modes, layout.strides, strict=True))) == (node.result.dtype, strides)
            if is_free and is_alike and len(modes) == len(strides) and buffer.storage is Storage.TEMPORARY:
                return output._replace(buffer=buffer)
        return None

    # Steps

    def _stage(self, nodes: Iterable[Node], extents: Sequence[int], accumulates: bool = False) -> Stage:
        return tuple(step for node in nodes for step in self._steps_of(node, extents))

    def _steps_of(self, node: Node, extents: Sequence[int]) -> Sequence[Step]:
        inputs = [self._view(operand, extents) for operand in node.operands]
        output = self._view(node.result.operand, extents)
        match node:
            case Window(_, cuts):
                self._views[node.result] = part_of(inputs[0], cuts, output)
                return ()
            case Reshape(_, order):
                return self._reshaping(node.result, inputs[0], order, output)
            case Padding(_, cuts):
                zeros = make_step([output], output, Constant(0, node.result.dtype), node.result.dtype, False)
                return zeros, _copy(inputs[0], part_of(output, cuts, inputs[0]))
            case BlockProduct(_, table):
                return _block_steps(table, inputs, output, node.result.dtype)
            case Sliced():
                return (self._loop_step(node, inputs, output),)
            case Sum():
                return () if inputs[0].buffer == output.buffer else (_copy(inputs[0], output),)
        if function_of(node) and (in_place := self._in_place(node, inputs, output)):
            self._views[node.result] = output = in_place
        # Every problem has an input, so a node without one takes its own result, and does not read it.
        return (replace(make_step(inputs or [output], output, node.formula, node.dtype, False), scalars=node.scalars),)

    def _reshaping(self, result: Value, source: TensorView, order: Sequence[int], packed: TensorView) -> Sequence[Step]:
        """A view if the strides allow one, and otherwise a copy."""
        axes, layout, shape = [source.modes.index(mode) for mode in order], source.layout, packed.layout.shape
        old_shape = [layout.shape[axis] for axis in axes]
        if strides := reshaped_strides(old_shape, [layout.strides[axis] for axis in axes], shape):
            self._views[result] = source._replace(layout=layout._replace(shape=shape, strides=strides))
            return ()
        return (
            _copy(
                source, TensorView(tuple(order), packed_layout(old_shape, layout.dtype, self._device), packed.buffer)
            ),
        )

    def _loop_step(self, node: Sliced, inputs: Sequence[TensorView], output: TensorView) -> Step:
        body, target = node.body, replace(self._target, constants={})
        layouts = {value.number: view.layout for value, view in zip(body.arguments, (*inputs, output), strict=True)}
        network = Network((), frozenset(body.outputs[0].dimensions), target.extents)
        schedule = _ProgramLowering(body, layouts, target, Slicing(network, dict(node.lengths))).schedule()
        return LoopStep(schedule.steps[-1].problem, tuple(inputs), output, False, schedule=schedule)


def _block_steps(table: BlockTable, inputs: Sequence[TensorView], output: TensorView, dtype: DType) -> Sequence[Step]:
    """PyTorch may have left a conjugation or a negation of an input pending."""
    pending = [view.layout.pending for view in inputs]
    conjugated = tuple([own != ("conj" in names) for own, names in zip(table.conjugated, pending, strict=True)])
    table = table if conjugated == table.conjugated else replace(table, conjugated=conjugated)
    step = Step(
        BlockProblem.of(table, [view.layout for view in (*inputs, output)], dtype), tuple(inputs), output, False
    )
    if sum("neg" in names for names in pending) % 2:
        return step, make_step([output], output, Product((Factor(0, UnaryOperator.NEG),)).body, dtype, False)
    return (step,)


def _copy(source: TensorView, target: TensorView) -> Step:
    return make_step([source], target, _COPY, target.layout.dtype, False)


def part_of(whole: TensorView, cuts: Sequence[Cut], like: TensorView) -> TensorView:
    """The part has the modes and the shape of `like`."""
    strides = dict(zip(whole.modes, whole.layout.strides, strict=True))
    shift = sum(cut.start * strides[cut.whole] for cut in cuts)
    own = tuple(sum(cut.step * strides[cut.whole] for cut in cuts if cut.part == mode) for mode in like.modes)
    alignment = math.gcd(whole.layout.alignment, alignment_of(shift))
    layout = whole.layout._replace(shape=like.layout.shape, strides=own, alignment=alignment)
    return TensorView(like.modes, layout, whole.buffer, whole.offset + shift)


def _with_buffers(stage: Stage, buffers: Mapping[Buffer, Buffer]) -> Stage:
    def moved(view: TensorView) -> TensorView:
        return view._replace(buffer=buffers.get(view.buffer, view.buffer))

    if not buffers:
        return stage
    return tuple(replace(step, inputs=tuple(map(moved, step.inputs)), output=moved(step.output)) for step in stage)
