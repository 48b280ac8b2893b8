"""The pass that keeps large intermediates from ever existing whole.

Each node that reads one, and whose own result is kept, becomes a loop over slices of some of its modes. The body
computes just the part of each large intermediate that the slice needs. One that is read in several transpositions is
computed once for each.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import ceil_div, round_up
from tensorops.compiler.programs.extremes import with_own_extremes
from tensorops.compiler.programs.nodes import accumulates, modes_of
from tensorops.compiler.programs.sequence import bytes_alive, in_lean_order
from tensorops.ir.builder import has_positions, renamed, with_operands
from tensorops.ir.computation import Computation, Einsum, Node, Operand, Sliced, Sum, Summand, Value
from tensorops.ir.modes import ModeTable
from tensorops.paths.cost_model import PathCostModel
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import NO_EPILOGUE, Load, Reduce

_MOST_COPIES_OF_A_NODE = 24
_BEAM, _MOST_MODES_TRIED = 4, 12
_LAUNCH_SECONDS = 10e-6
_SHORTEST_RUN = 32
"""Cutting the fastest mode of a tensor to fewer elements than this wastes a part of each memory access."""


def may_be_recomputed(node: Node) -> bool:
    return isinstance(node, Einsum) and not has_positions(node)


def with_loops(
    computation: Computation, table: ModeTable, large: Collection[Value], limit: float, cost_model: PathCostModel
) -> Computation | None:
    """Return None unless each loop's intermediates fit in `limit` bytes. The `large` values must be recomputable."""
    computation, compared = with_own_extremes(computation, large)
    recomputed = {*large, *compared}
    writers = {x.result: x for x in computation.nodes if x.result in recomputed and isinstance(x, Einsum)}
    numbers, nodes = computation.unused_numbers(), list[Node]()
    for node in computation.nodes:
        if node.result in writers:
            continue
        if not any(operand.value in writers for operand in node.operands):
            nodes.append(node)
            continue
        assert isinstance(node, Einsum)
        sink, *after = _without_scalars(node, numbers) if _is_small(node, table, writers, limit) else [node]
        if (loop := _LoopSearch(sink, _Recomputed(writers, compared), table, limit, cost_model).best()) is None:
            return None
        nodes += [_sliced(loop, sink, table), *after]
    return replace(computation, nodes=tuple(nodes))


def _is_small(node: Einsum, table: ModeTable, large: Collection[Value], limit: float) -> bool:
    has_large_addend = accumulates(node) and node.operands[-1].value in large
    return not has_large_addend and table.volume(node.result.dimensions) * node.dtype.itemsize <= limit / 8


def _without_scalars(node: Einsum, numbers: Iterator[int]) -> list[Einsum]:
    """An epilogue is applied once, so it becomes a node of its own if the slices may have to be added up first."""
    if not node.scalars:
        return [node]
    count, total = len(tree.loaded(node.body)), node.result._replace(number=next(numbers))
    epilogue = tree.renumbered(node.epilogue, {count: 1})
    return [
        Einsum(node.operands[:count], node.body, total, node.dtype),
        replace(node, operands=(total.operand, *node.operands[count:]), body=Load(0), epilogue=epilogue),
    ]


class _Recomputed(NamedTuple):
    writers: Mapping[Value, Einsum]
    compared: Mapping[Value, Value]
    """For some extremes, the value that is compared with each. Both must come from one copy of that value."""

    def splits_a_comparison(self, node: Node, cut: Collection[int]) -> bool:
        modes = {value: {mode for mode in own if mode in cut} for value, own in node.operands}
        return any(modes[value] != modes[self.compared[value]] for value in modes if value in self.compared)


class _LoopDraft(NamedTuple):
    """The body of a loop, whose `outer` values are its inputs."""

    body: Computation
    outer: Sequence[Value]
    lengths: dict[int, int]
    peak: int
    seconds: float


class _LoopSearch:
    """Tries ever more of a node's modes, until some can be cut finely enough."""

    def __init__(
        self, sink: Einsum, large: _Recomputed, table: ModeTable, limit: float, cost_model: PathCostModel
    ) -> None:
        self._sink, self._large, self._table, self._limit, self._cost_model = sink, large, table, limit, cost_model
        modes = dict.fromkeys(mode for value, modes in sink.operands if value in large.writers for mode in modes)
        counted = {
            mode for at in tree.positions(sink.body) for mode in modes if mode < len(at.steps) and at.steps[mode]
        }
        counted.update(() if sink.epilogue == NO_EPILOGUE else sink.reduced_modes)
        self._modes = {mode: table.unique(table.extents[mode]) for mode in modes if mode not in counted}
        """The modes that may be cut, each with a name that no node of the body has for another."""

    def best(self) -> _LoopDraft | None:
        fitting, level = list[_LoopDraft](), [frozenset[int]()]
        while level:
            had_one, loops = bool(fitting), {}
            for cut in level:
                for mode in [mode for mode in self._modes if mode not in cut][:_MOST_MODES_TRIED]:
                    if (more := cut | {mode}) not in loops:
                        loops[more] = self._loop(sorted(more, key=list(self._modes).index))
            found = {cut: loop for cut, loop in loops.items() if loop}
            fitting += [loop for loop in found.values() if loop.peak <= self._limit]
            ranked = sorted(found, key=lambda cut: (max(found[cut].peak, self._limit), found[cut].seconds))
            level = [] if had_one else ranked[:_BEAM]
        return min(fitting, key=lambda loop: loop.seconds, default=None)

    def _loop(self, cut: Sequence[int]) -> _LoopDraft | None:
        """With the longest ranges that fit, or with single indices if none do."""
        if (copied := _BodyWriter(self._large, self._table).body(self._sink, {m: self._modes[m] for m in cut})) is None:
            return None
        (body, outer), extents = copied, self._table.extents
        lengths = {self._modes[mode]: 1 for mode in cut}

        def points(modes: Sequence[int]) -> int:
            return math.prod([lengths.get(mode) or extents[mode] for mode in set(modes)])

        def size(value: Value) -> int:
            return round_up(points(value.dimensions) * value.dtype.itemsize, FULL_ALIGNMENT)

        def peak() -> int:
            """Slices that add up have a part of the result and a wider total. Others write to the result itself."""
            alive = bytes_alive(body.nodes, size, uncounted=body.outputs)
            return max(alive) + (0 if set(lengths) <= set(body.outputs[0].dimensions) else 3 * size(body.outputs[0]))

        body = in_lean_order(body, size)
        for mode in reversed(lengths):
            for length in _lengths(extents[mode]) if peak() <= self._limit else ():
                former, lengths[mode] = lengths[mode], length
                if peak() > self._limit:
                    lengths[mode] = former
                    break
        seconds = 0.0
        for node in body.nodes:
            tensors = [(*operand.modes,) for operand in node.operands] + [node.result.dimensions]
            waste = [_SHORTEST_RUN / lengths.get(modes[-1], _SHORTEST_RUN) if modes else 1 for modes in tensors]
            sizes = [points(modes) * max(1, factor) ** 0.5 for modes, factor in zip(tensors, waste, strict=True)]
            seconds += (
                self._cost_model.step_work(sizes, points(modes_of(node))) + self._cost_model.step + _LAUNCH_SECONDS
            )
        slices = math.prod(ceil_div(extents[mode], length) for mode, length in lengths.items())
        return _LoopDraft(body, outer, lengths, peak(), seconds * slices)


def _lengths(extent: int) -> list[int]:
    """Ever longer ranges. Each divides the extent if a divisor is near, as a short last slice needs its own plans."""
    lengths = []
    for power in range(1, extent.bit_length()):
        near = range(2**power, max(2**power * 2 // 3, 2**power - 4096), -1)
        lengths.append(next((n for n in near if extent % n == 0), ceil_div(extent, ceil_div(extent, 2**power))))
    return [*lengths, extent]


class _BodyWriter:
    """Copies a node and the large values that it reads, with the modes that are cut carried down to each."""

    def __init__(self, large: _Recomputed, table: ModeTable) -> None:
        self._large, self._writers, self._table, self._numbers = large, large.writers, table, itertools.count()
        self._copies: dict[tuple[Value, tuple[int, ...]], Value] = {}
        self._cut: Collection[int] = ()

    def body(self, sink: Einsum, names: Mapping[int, int]) -> tuple[Computation, list[Value]] | None:
        """Return the body and the outer value of each input, or None if these modes cannot be cut."""
        self._cut, nodes = set(names.values()), list[tuple[int, Node]]()
        output = Value(next(self._numbers), sink.result.dtype, tuple(names.get(m, m) for m in sink.result.dimensions))
        pending, seen = [(sink, names, output)], 0
        places = {value: place for place, value in enumerate(self._writers)}
        while pending:
            node, names, result = pending.pop()
            copy = renamed(node, {mode: names.get(mode, mode) for mode in modes_of(node)}, node.result)
            if self._large.splits_a_comparison(copy, self._cut):
                return None
            copy = with_operands(
                replace(copy, result=result), [Operand(self._copy_of(x), x.modes) for x in copy.operands]
            )
            nodes.append((places.get(node.result, len(places)), copy))
            for (value, _), part in itertools.islice(self._copies.items(), seen, None):
                if value in self._writers:
                    cut = [mode for mode in part.dimensions if mode in self._cut]
                    if len(set(cut)) < len(cut) or len(nodes) > _MOST_COPIES_OF_A_NODE * (len(self._writers) + 1):
                        return None
                    pending.append(
                        (self._writers[value], dict(zip(value.dimensions, part.dimensions, strict=True)), part)
                    )
            seen = len(self._copies)
        inputs = {part: value for (value, _), part in self._copies.items() if value not in self._writers}
        in_order = tuple(node for _, node in sorted(nodes, key=lambda pair: pair[0]))
        return Computation(tuple(inputs), in_order, (output,)), list(inputs.values())

    def _copy_of(self, operand: Operand) -> Value:
        value, modes = operand
        dimensions = tuple(new if new in self._cut else old for new, old in zip(modes, value.dimensions, strict=True))
        if (value, dimensions) not in self._copies:
            self._copies[value, dimensions] = Value(next(self._numbers), value.dtype, dimensions)
        return self._copies[value, dimensions]


def _sliced(loop: _LoopDraft, sink: Einsum, table: ModeTable) -> Sliced:
    body, lengths = loop.body, tuple((m, n) for m, n in loop.lengths.items() if n < table.extents[m])
    operands, (*others, last) = tuple(value.operand for value in loop.outer), body.nodes
    assert isinstance(last, Einsum)
    if all(mode in last.result.dimensions for mode, _ in lengths):
        return Sliced(operands, body, lengths, sink.result)
    assert isinstance(last.body, Reduce)
    wide = tree.node_dtype(last.body, last.dtype, last.dtype)
    part = Value(next(body.unused_numbers()), wide, last.result.dimensions)
    total = Sum((Summand(part.operand),), last.result, wide)
    return Sliced(operands, replace(body, nodes=(*others, replace(last, result=part), total)), lengths, sink.result)
