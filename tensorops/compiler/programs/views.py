"""The passes that take views off intermediates. A value that has one can be neither sliced nor placed in an output.

A part of a result, or a result with an axis split, is computed from the same view of its operands. Axes that a reshape
merges stay apart in the nodes that read them.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorops.base.layout import Layout, reshaped_strides
from tensorops.ir.builder import UNNUMBERED, Builder, Rewriter, has_positions, with_operands
from tensorops.ir.computation import Computation, Cut, Einsum, Node, Operand, Reshape, Sum, Value, Window
from tensorops.ir.modes import ModeTable

_DEEPEST, _MOST_COPIES_OF_A_NODE = 100, 8

Change = range | int | tuple[int, ...]
"""What becomes of an axis: some of its indices, one of them, or several axes with these extents."""
Pieces = Mapping[int, Sequence[int]]
"""The modes that take the place of each mode that is changed."""


def without_views_of_large_values(computation: Computation, table: ModeTable, fewest_bytes: float) -> Computation:
    mover = _ViewMover(computation, table, fewest_bytes)
    for node in computation.nodes:
        mover.rewrite(node)
    return mover.finish()


class _ViewMover(Rewriter):
    def __init__(self, old: Computation, table: ModeTable, fewest_bytes: float) -> None:
        super().__init__(old, table)
        self._fewest_bytes, self._copies_left = fewest_bytes, _MOST_COPIES_OF_A_NODE * len(old.nodes)
        self._writers: dict[Value, Node] = {}
        self._changed: dict[object, tuple[Value, list[int]]] = {}
        self._unmerged: dict[Value, tuple[Operand, Pieces]] = {}
        """Old values that stand with some axes split. Each also has a true reshape, for the nodes that need one."""

    def add(self, node: Node) -> Operand:
        operand = super().add(node)
        self._writers.setdefault(operand.value, self.nodes[-1])
        return operand

    def rewrite(self, node: Node) -> None:
        if isinstance(node, Window) and self._is_large(node.operands[0].value):
            extents = self.table.extents
            changes: dict[int, Change] = {
                whole: start if part is None else range(start, start + step * extents[part], step)
                for whole, start, step, part in node.cuts
            }
            pieces = {
                cut.whole: [] if cut.part is None else [self.table.unique(extents[cut.part])] for cut in node.cuts
            }
            value, modes = self._with_changes(self.operand(node.operands[0]), changes, pieces, 0)
            parts = {mode: cut.part or 0 for cut in node.cuts for mode in pieces[cut.whole]}
            self.define(node.result, Operand(value, tuple(parts[mode] for mode in modes)))
        elif not (self._reshapes(node) or self._reads_unmerged(node)):
            self.keep(node)

    def _is_large(self, value: Value) -> bool:
        return self.table.volume(value.dimensions) * value.dtype.itemsize >= self._fewest_bytes

    # Merged axes

    def _reshapes(self, node: Node) -> bool:
        """If both shapes are groupings of one finer shape, give the operand that shape."""
        if not (isinstance(node, Reshape) and self._is_large(node.result)):
            return False
        shapes = self.table.shape_of(node.order), self.table.shape_of(node.result.dimensions)
        ends = sorted({end for shape in shapes for end in itertools.accumulate(shape, operator.mul, initial=1)})
        if any(later % earlier for earlier, later in itertools.pairwise(ends)):
            return False
        fine = [self.table.unique(later // earlier) for earlier, later in itertools.pairwise(ends)]
        pieces = self._grouped(fine, node.order)
        changes: dict[int, Change] = {mode: self.table.shape_of(own) for mode, own in pieces.items()}
        operand = self._with_changes(self.operand(node.operands[0]), changes, pieces, 0)
        self._define_unmerged(node.result, operand, self._grouped(fine, node.result.dimensions))
        return True

    def _grouped(self, fine: Sequence[int], modes: Sequence[int]) -> Pieces:
        remaining, pieces = iter(fine), {mode: list[int]() for mode in modes}
        for mode, own in pieces.items():
            while self.table.volume(own) < self.table.extents[mode]:
                own.append(next(remaining))
        return pieces

    def _define_unmerged(self, old: Value, operand: Operand, pieces: Pieces) -> None:
        order = _replaced(old.dimensions, pieces)
        if len(order) == len(old.dimensions):
            self.define(old, Operand(operand.value, tuple(old.dimensions[order.index(mode)] for mode in operand.modes)))
            return
        self.define(old, self.reshape(operand, order, old.dimensions))
        if self._is_large(old):
            self._unmerged[old] = operand, pieces

    def _reads_unmerged(self, node: Node) -> bool:
        """Split the node's modes as those of its first such operand are, and its other operands to match."""
        first = next((operand for operand in node.operands if operand.value in self._unmerged), None)
        if first is None or not _can_change(node) or node.result in self._old.output_set:
            return False
        (value, fine), own = self._unmerged[first.value]
        if len(set(first.modes)) < len(first.modes):
            return False
        pieces = {mode: own.get(axis, [axis]) for mode, axis in zip(first.modes, first.value.dimensions, strict=True)}
        names = {old: self.table.unique(self.table.extents[old]) for group in pieces.values() for old in group}
        pieces = {mode: [names[old] for old in group] for mode, group in pieces.items()}
        changes: dict[int, Change] = {mode: self.table.shape_of(group) for mode, group in pieces.items()}
        operands = [
            Operand(value, tuple(names[mode] for mode in fine))
            if operand == first
            else self._with_changes(self.operand(operand), changes, pieces, 0)
            for operand in node.operands
        ]
        self._define_unmerged(node.result, self._with_modes(node, operands, pieces), pieces)
        return True

    # Parts and split axes

    def _with_changes(self, operand: Operand, changes: Mapping[int, Change], pieces: Pieces, depth: int) -> Operand:
        value, modes = operand
        shape = self.table.shape_of(modes)
        own = tuple(changes.get(mode, (extent,)) for mode, extent in zip(modes, shape, strict=True))
        new_modes = _replaced(modes, pieces)
        if all(change in ((extent,), range(extent)) for change, extent in zip(own, shape, strict=True)):
            return Operand(value, new_modes)
        if (value, own) not in self._changed:
            named = {
                axis: list(map(self.table.unique, _extents(one)))
                for axis, one in zip(value.dimensions, own, strict=True)
            }
            new, its_modes = self._new_view(value, dict(zip(value.dimensions, own, strict=True)), named, depth)
            self._changed[value, own] = new, list(map(_replaced(value.dimensions, named).index, its_modes))
        new, axes = self._changed[value, own]
        return Operand(new, tuple(new_modes[axis] for axis in axes))

    def _new_view(self, value: Value, changes: Mapping[int, Change], pieces: Pieces, depth: int) -> Operand:
        node, kept = self._writers.get(value), _replaced(value.dimensions, pieces)
        if node and _can_change(node) and self._is_large(value) and depth < _DEEPEST and self._copies_left:
            self._copies_left -= 1
            return self._with_modes(
                node, [self._with_changes(x, changes, pieces, depth + 1) for x in node.operands], pieces
            )
        if all(isinstance(change, tuple) for change in changes.values()):
            return self.reshape(value.operand, value.dimensions, kept)
        cuts = [
            Cut(mode, change) if isinstance(change, int) else Cut(mode, *_start_and_step(change), *pieces[mode])
            for mode, change in changes.items()
        ]
        return self.window(value.operand, cuts, kept)

    def _with_modes(self, node: Node, operands: Sequence[Operand], pieces: Pieces) -> Operand:
        result = Value(UNNUMBERED, node.result.dtype, _replaced(node.result.dimensions, pieces))
        return self.add(replace(with_operands(node, operands), result=result))


def _can_change(node: Node) -> bool:
    return isinstance(node, Einsum | Sum) and not has_positions(node)


def _replaced(modes: Sequence[int], pieces: Pieces) -> tuple[int, ...]:
    return tuple(piece for mode in modes for piece in pieces.get(mode, [mode]))


def _extents(change: Change) -> Sequence[int]:
    return () if isinstance(change, int) else (len(change),) if isinstance(change, range) else change


def _start_and_step(change: range | tuple[int, ...]) -> tuple[int, int]:
    return (change.start, change.step) if isinstance(change, range) else (0, 1)


def with_outputs_reshaped(
    computation: Computation, table: ModeTable, layouts: Mapping[int, Layout]
) -> tuple[Computation, dict[int, Layout]]:
    """Where a reshaped value is returned, see the output in that value's shape, so that it can be computed there."""
    reshapes = {node.result: node for node in computation.nodes if isinstance(node, Reshape)}
    writer, outputs, layouts = Builder(table), {value: value for value in computation.outputs}, dict(layouts)
    for node in computation.nodes:
        if node.result not in outputs:
            writer.nodes.append(node)
            continue
        output, (operand,) = node.result, node.operands
        while reshape := reshapes.get(operand.value):
            layout, axes = layouts[output.number], [output.dimensions.index(mode) for mode in operand.modes]
            shape = table.shape_of(reshape.order)
            if not (
                strides := reshaped_strides(table.shape_of(operand.modes), [layout.strides[n] for n in axes], shape)
            ):
                break
            output, operand = output._replace(dimensions=reshape.order), reshape.operands[0]
            layouts[output.number] = layout._replace(shape=shape, strides=strides)
        writer.write(output, operand)
        outputs[node.result] = output
    return writer.computation(computation.inputs, list(outputs.values()), computation.constants), layouts
