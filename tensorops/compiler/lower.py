"""The pass that gives each value a buffer and each node a problem, and puts what differs by slice in a loop."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

from tensorops.base import dtypes
from tensorops.base.layout import FULL_ALIGNMENT, Layout, packed_layout, slowest_first
from tensorops.base.sizes import round_up
from tensorops.compiler import scaling
from tensorops.compiler.schedule import Buffer, Loop, LoopBody, Schedule, Stage, Step, Storage, TensorView, make_step
from tensorops.compiler.target import ResultForm, Target
from tensorops.ir.computation import Computation, Einsum, Node, Operand, Sum, Value
from tensorops.paths.slicing import Slicing
from tensorops.problem import partial_sums
from tensorops.scalar.formula import SCALING, Formula, Load, Reduce, with_epilogue

_FEWEST_TO_REPLAY = 8
"""With fewer slices or steps, a graph would not repay the copies and its recording."""
_MOST_GATHERED_BYTES, _SHARE_FOR_GATHERS = 2**20, 1 / 4
"""The most for the copy of one operand's slice, and for all copies as a share of the largest intermediate."""


def lower(computation: Computation, layouts: Mapping[int, Layout], target: Target, slicing: Slicing) -> Schedule:
    """`layouts` are those of the caller's tensors, by their numbers. Every other value is packed."""
    return Lowering(computation, layouts, target, slicing).schedule()


class Lowering:
    """The buffers, the steps and the loop of one computation."""

    def __init__(
        self, computation: Computation, layouts: Mapping[int, Layout], target: Target, slicing: Slicing
    ) -> None:
        self._computation, self._target, self._slicing = computation, target, slicing
        self._form, self._device = target.signature.form, target.signature.result.device
        self._layouts = {value.number: self._packed(value, target.extents) for value in computation.outputs}
        self._layouts.update(layouts)
        self._buffers = {value.number: Buffer(Storage.ARGUMENT, value.number) for value in computation.arguments}
        self._buffers |= {number: Buffer(Storage.CONSTANT, number) for number in target.constants}
        self._numbers = computation.unused_numbers()
        self._factors: dict[Value, TensorView] = {}
        self._partners: dict[Value, Operand] = {}
        """In a scaled call, for an intermediate, the operand that it meets, if that is read in place."""
        self._gathered: dict[Value, Buffer] = {}

    def schedule(self) -> Schedule:
        computation, extents = self._computation, self._target.extents
        outputs = tuple(self._view(value.operand, extents) for value in computation.outputs)
        nodes = [] if all(0 in view.layout.shape for view in outputs) else computation.nodes
        folded = [node for node in nodes if node.result.number in computation.constants]
        common, loop = list(nodes[len(folded) :]), None
        self._keep_for(common, folded, Storage.FOLDED)
        if self._target.signature.wanted and self._slicing.lengths:
            common, loop = [], self._accumulating_loop(common)
        elif self._target.needs_loop(self._slicing):
            common, loop = self._summing_loop(common)
        buffers = (*self._buffers.values(), *(view.buffer for view in self._factors.values()))
        measuring = itertools.starmap(self._measure, self._partners.items())
        stages = self._stage(folded, extents), (*measuring, *self._stage(common, extents))
        return Schedule(buffers, outputs, *stages, loop, rounds_products=computation.rounds_products)

    # Buffers

    def _packed(self, value: Value, extents: Sequence[int]) -> Layout:
        return packed_layout([extents[mode] for mode in value.dimensions], value.dtype, self._device)

    def _keep(self, value: Value, storage: Storage) -> None:
        self._buffers[value.number] = Buffer(storage, value.number, self._packed(value, self._slicing.extents).nbytes)

    def _keep_for(self, readers: Iterable[Node], writers: Iterable[Node], storage: Storage) -> None:
        """Take what one stage leaves for a later one out of the arena."""
        written = {node.result for node in writers}
        for value in dict.fromkeys(operand.value for node in readers for operand in node.operands) if written else ():
            if value in written:
                self._keep(value, storage)

    def _view(self, operand: Operand, extents: Sequence[int]) -> TensorView:
        """The operand within one slice, which has these `extents`."""
        view = self._view_in_place(operand, extents)
        if not self._gathered or (buffer := self._gathered.get(operand.value)) is None:
            return view
        shape = {view.modes[axis]: view.layout.shape[axis] for axis in slowest_first(view.layout.strides)}
        return TensorView(tuple(shape), packed_layout([*shape.values()], operand.value.dtype, self._device), buffer)

    def _view_in_place(self, operand: Operand, extents: Sequence[int]) -> TensorView:
        value, modes = operand
        if (layout := self._layouts.get(value.number)) is None:
            layout = self._packed(value, extents)
        elif moves := self._moves(operand):
            shape = tuple(min(own, extents[mode]) for mode, own in zip(modes, layout.shape, strict=True))
            alignment = math.gcd(layout.alignment, *(self._slicing.lengths[mode] * step for _, mode, step in moves))
            layout = layout._replace(shape=shape, alignment=alignment)
        buffer = self._buffers.get(value.number) or Buffer(Storage.TEMPORARY, value.number, layout.nbytes)
        return TensorView(modes, layout, buffer)

    def _moves(self, operand: Operand) -> list[tuple[Buffer, int, int]]:
        number, lengths = operand.value.number, self._slicing.lengths
        axes = zip(operand.modes, *self._layouts[number][:2], strict=True) if lengths else ()
        return [
            (self._buffers[number], mode, stride) for mode, extent, stride in axes if mode in lengths and extent > 1
        ]

    # Steps

    def _stage(self, nodes: Iterable[Node], extents: Sequence[int], accumulates: bool = False) -> Stage:
        steps: list[Step] = []
        for node in nodes:
            assert isinstance(node, Einsum | Sum)
            inputs = [self._view(operand, extents) for operand in node.operands]
            output = self._view(node.result.operand, extents)
            if accumulates and output.buffer.storage is Storage.ARGUMENT:
                reduce = _reduction_of(node)
                formula = with_epilogue(reduce, partial_sums.accumulating(reduce, len(inputs)))
                steps.append(make_step([*inputs, output], output, formula, node.dtype, takes_scalars=False))
            else:
                steps.append(make_step(inputs, output, node.formula, node.dtype))
            if node.result in self._factors:
                steps += scaling.normalising_steps(output, self._factors[node.result])
            if partner := self._partners.get(node.result):
                steps.append(scaling.multiplying_step(output, self._factors[partner.value]))
        return tuple(steps)

    # Loops

    def _loop(self, bodies: Sequence[LoopBody], total: TensorView | None) -> Loop:
        operands = [operand for node in self._computation.nodes for operand in (*node.operands, node.result.operand)]
        given = {operand.value: operand for operand in operands if operand.value.number in self._layouts}
        moves = tuple(move for operand in given.values() for move in self._moves(operand))
        return Loop(self._slicing, dict(zip(self._slicing.shapes(), bodies, strict=True)), moves, total)

    def _slice_extents(self) -> list[list[int]]:
        """The extents of all the modes, for each shape that a slice can have."""
        cuts = (dict(zip(self._slicing.lengths, shape, strict=True)) for shape in self._slicing.shapes())
        return [[cut.get(mode, extent) for mode, extent in enumerate(self._slicing.extents)] for cut in cuts]

    def _accumulating_loop(self, nodes: Sequence[Node]) -> Loop:
        """A backward pass has too many outputs for a total beside each, so slices add to the outputs themselves."""
        return self._loop([LoopBody(self._stage(nodes, extents, True)) for extents in self._slice_extents()], None)

    def _summing_loop(self, nodes: Sequence[Node]) -> tuple[list[Node], Loop]:
        """The nodes that all slices share, and the loop over the others. The last node finishes each total."""
        *products, epilogue = nodes
        assert isinstance(epilogue, Sum)
        reduce, part, slicing = _reduction_of(products[-1]), products[-1].result, self._slicing
        values = {x.value.number: x.value for node in products for x in (*node.operands, node.result.operand)}
        children = {node.result.number: [x.value.number for x in node.operands] for node in products}
        depths = slicing.depths(children, {number: frozenset(value.dimensions) for number, value in values.items()})
        common = [node for node in products if slicing.lengths and not depths[node.result.number]]
        repeated = [node for node in products if not slicing.lengths or depths[node.result.number]]
        for number, own in children.items():
            for child in own:
                if depths.get(child, math.inf) < depths[number]:
                    self._keep(values[child], Storage.RESERVED)
        gathered = self._choose_gathers(repeated)
        self._keep(total := part, Storage.RESERVED)
        if self._form.is_scaled:
            self._reserve_factors(products)
        elif slicing.terms > 1:
            total = Value(
                next(self._numbers), partial_sums.total_dtype(reduce, part.dtype, slicing.terms), part.dimensions
            )
            self._keep(total, Storage.RESERVED)

        def body(extents: Sequence[int]) -> LoopBody:
            def combining(operands: Sequence[Operand], result: Value, after: Formula, takes_scalars: bool) -> Stage:
                formula, _ = partial_sums.combining(reduce, after)
                *inputs, output = (self._view(operand, extents) for operand in (*operands, result.operand))
                return (make_step(inputs, output, formula, total.dtype, takes_scalars),)

            start = add = finish = Stage()
            if total != part:
                start = combining([part.operand], total, SCALING, False)
                add = combining([part.operand, total.operand], total, partial_sums.accumulating(reduce, 1), False)
            if self._form is ResultForm.WHOLE:
                finish = combining(
                    [total.operand, *epilogue.operands[1:]], epilogue.result, epilogue.as_epilogue(1), True
                )
            gathers = {self._gather(x, extents): slicing.depth_of(x.value.dimensions) for x in gathered}
            if not slicing.most_kept:  # All steps lie in the innermost loop. A program's must be lowered together.
                return LoopBody(self._stage(repeated, extents), start, add, finish, tuple(gathers), gathers)
            steps = {step: depths[node.result.number] for node in repeated for step in self._stage([node], extents)}
            return LoopBody(tuple(steps), start, add, finish, tuple(gathers), gathers | steps)

        return common, self._loop(list(map(body, self._slice_extents())), self._view(total.operand, slicing.extents))

    def _reserve_factors(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            given = [x for x in node.operands if x.value.number in self._layouts]
            self._partners |= {x.value: one for x in node.operands for one in given if x != one}
        layout = packed_layout((), dtypes.real_part(nodes[-1].result.dtype), self._device)
        for value in (*(node.result for node in nodes), *(x.value for x in self._partners.values())):
            factor = Buffer(Storage.FACTOR, next(self._numbers), layout.nbytes)
            self._factors[value] = TensorView((), layout._replace(alignment=layout.nbytes), factor)

    def _measure(self, partner: Value, operand: Operand) -> Step:
        """The whole operand is measured, as the intermediate that it meets may serve many slices."""
        whole = TensorView(operand.modes, self._layouts[operand.value.number], self._buffers[operand.value.number])
        return scaling.partner_factor_step(whole, self._factors[operand.value], partner.dtype)

    def _choose_gathers(self, nodes: Sequence[Node]) -> list[Operand]:
        """Reserve a place for the slice of each small operand that is cut, if the steps can then replay as a graph."""
        slicing, chosen = self._slicing, []
        if not replays_slices(self._target) or min(slicing.count, len(nodes)) < _FEWEST_TO_REPLAY:
            return []
        spare = _SHARE_FOR_GATHERS * max(self._packed(node.result, slicing.extents).nbytes for node in nodes)
        for operand in (x for node in nodes for x in node.operands if x.value.number in self._layouts):
            nbytes = self._packed(operand.value, slicing.extents).nbytes
            if self._moves(operand) and nbytes <= _MOST_GATHERED_BYTES:
                chosen.append((operand, Buffer(Storage.RESERVED, next(self._numbers), nbytes)))
                spare -= round_up(nbytes, FULL_ALIGNMENT)
        for operand, buffer in chosen if spare >= 0 else ():
            self._buffers[buffer.number] = self._gathered[operand.value] = buffer
        return [operand for operand, _ in chosen if spare >= 0]

    def _gather(self, operand: Operand, extents: Sequence[int]) -> Step:
        source, copy = self._view_in_place(operand, extents), self._view(operand, extents)
        return make_step([source], copy, with_epilogue(Load(0), SCALING), copy.layout.dtype, takes_scalars=False)


def replays_slices(target: Target) -> bool:
    return not target.cost_model.on_host


def _reduction_of(node: Node) -> Reduce:
    assert isinstance(node, Einsum)
    assert isinstance(node.body, Reduce)
    return node.body


def unstaging(staged: Layout, out: Layout) -> Stage:
    """The copy of a result from the workspace to an `out` that overlaps an input."""
    modes = tuple(range(len(out.shape)))
    source = TensorView(modes, staged, Buffer(Storage.RESERVED, -1, staged.nbytes))
    formula = with_epilogue(Load(0), SCALING)
    return (make_step([source], TensorView(modes, out, Buffer(Storage.ARGUMENT, -1)), formula, out.dtype, False),)
