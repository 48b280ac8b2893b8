"""The pass that decides which intermediates lie in the memory of another value, and in which order their axes lie."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorops.base.layout import Layout, slowest_first
from tensorops.compiler.layout_costs import LayoutCosts, Order
from tensorops.compiler.layouts import SMALLEST_SEARCHED
from tensorops.compiler.programs.nodes import accumulates, count_readers, is_view, modes_of
from tensorops.ir.computation import Computation, Einsum, Operand, Reshape, Sum, Value, Window
from tensorops.paths.cost_model import PathCostModel
from tensorops.scalar import formula as tree

_MOST_NODES_WEIGHED, _SWEEPS = 8, 2
_FOR_CROSSED_AXES, _FOR_ANOTHER_ORDER = 0.6, 0.1
"""What an elementwise node pays, as a share of a tensor's traffic, if that differs in its fastest axis or in others."""

Axes = tuple[int, ...]
"""The positions of a value's axes, from the slowest in memory to the fastest."""


class Placement(NamedTuple):
    homes: Mapping[Value, tuple[Value, Axes]]
    """For a value that lies in another's memory: that one, and its axis for each of the first's."""
    orders: Mapping[Value, Axes]


def place(
    computation: Computation,
    extents: Sequence[int],
    layouts: Mapping[int, Layout],
    cost_model: PathCostModel,
) -> Placement:
    """`layouts` are those of the inputs and the outputs, and `extents` those of one slice."""
    homes = _homes(computation)
    return Placement(homes, _Arranger(computation, homes, extents, layouts, cost_model).arrange())


def _homes(computation: Computation) -> dict[Value, tuple[Value, Axes]]:
    """A result that is copied to an output is computed there, and a sum is accumulated where it will end up."""
    readers, outputs, homes = count_readers(computation), computation.output_set, dict[Value, tuple[Value, Axes]]()
    movable = {node.result for node in computation.nodes if not is_view(node)} - outputs
    for node in reversed(computation.nodes):
        value, modes = node.operands[-1] if node.operands else node.result.operand
        is_copy = node.result in outputs and isinstance(node, Sum)
        stays_constant = (value.number in computation.constants) == (node.result.number in computation.constants)
        may_move = value in movable and value not in homes and stays_constant and value.dtype == node.result.dtype
        if may_move and (is_copy or (accumulates(node) and readers[value.number] == 1)):
            owner, axes = homes.get(node.result, (node.result, range(len(modes))))
            homes[value] = owner, tuple(axes[node.result.dimensions.index(mode)] for mode in modes)
    return homes


class _Arranger:
    """Gives each intermediate in turn the order that suits the heaviest nodes around it, as the others then are."""

    def __init__(
        self,
        computation: Computation,
        homes: Mapping[Value, tuple[Value, Axes]],
        extents: Sequence[int],
        layouts: Mapping[int, Layout],
        cost_model: PathCostModel,
    ) -> None:
        self._homes, self._extents, self._costs = homes, extents, LayoutCosts(extents, cost_model)
        self._orders: dict[Value, Axes] = {}
        for value in (*computation.inputs, *computation.outputs):
            self._orders[value] = tuple(slowest_first(layouts[value.number].strides))
        self._windows = [node for node in computation.nodes if isinstance(node, Window)]
        self._fixed = {*self._orders, *(node.result for node in computation.nodes if is_view(node))}
        self._undecided: set[Value] = set()
        """These can still follow the others, so elementwise nodes do not weigh them."""
        self._users = defaultdict[Value, list[tuple[Einsum, Operand]]](list)
        for node in computation.nodes:
            if isinstance(node, Reshape) and (source := self._at_home(node.operands[0])).value not in self._fixed:
                self._orders[source.value] = tuple(map(source.modes.index, node.order))
                self._fixed.add(source.value)
            elif isinstance(node, Einsum):
                for operand in dict.fromkeys(map(self._at_home, (*node.operands, node.result.operand))):
                    self._users[operand.value].append((node, operand))

    def arrange(self) -> dict[Value, Axes]:
        free = [value for value in self._users if value not in self._fixed and len(value.dimensions) > 1]
        free = [value for value in free if self._volume(value.dimensions) >= SMALLEST_SEARCHED]
        self._undecided.update(free)
        for sweep in range(_SWEEPS):
            for window in self._windows:
                parts = {cut.whole: cut.part for cut in window.cuts}
                modes = [parts[mode] for mode in self._order_of(window.operands[0]) if parts[mode] is not None]
                self._orders[window.result] = tuple(map(window.result.dimensions.index, modes))
            for value in free if sweep % 2 else reversed(free):
                self._improve(value)
        return self._orders

    def _improve(self, value: Value) -> None:
        users = sorted(self._users[value], key=lambda user: -self._volume(modes_of(user[0])))[:_MOST_NODES_WEIGHED]
        nodes, options = list({id(node): node for node, _ in users}.values()), {self._axes_of(value): None}
        for node, operand in users:
            if len(set(operand.modes)) == len(operand.modes):
                options |= {tuple(map(operand.modes.index, order)): None for order in self._suitable(node, operand)}

        def seconds(axes: Axes) -> float:
            self._orders[value] = axes
            return sum(map(self._seconds, nodes))

        self._undecided.discard(value)
        self._orders[value] = min(options, key=seconds)

    def _suitable(self, node: Einsum, operand: Operand) -> Iterator[Order]:
        """Orders that follow the node's other tensors: each alone, and two at a time with their shared modes first."""
        others = [self._order_of(x) for x in self._tensors(node) if self._at_home(x) != operand][-3:]
        own = self._order_of(operand)
        for first in others:
            for second in others:
                batch = [mode for mode in first if mode in second and first is not second]
                order = dict.fromkeys([*batch, *first, *second])
                yield (*(mode for mode in own if mode not in order), *(mode for mode in order if mode in own))
        if len(others) == 2:  # A matrix product can put its new modes in the place of those that it sums.
            for main, side in (others, others[::-1]):
                place = next((n for n, mode in enumerate(main) if mode not in own), 0)
                yield tuple(
                    mode
                    for mode in dict.fromkeys([*main[:place], *(m for m in side if m not in main), *main, *own])
                    if mode in own
                )

    def _tensors(self, node: Einsum) -> list[Operand]:
        """A contraction's factors and its result, or every tensor of any other node."""
        factors = tree.loaded(node.body)
        return [*(node.operands[position] for position in factors), node.result.operand]

    def _seconds(self, node: Einsum) -> float:
        orders = list(map(self._order_of, self._tensors(node)))
        points = self._volume(modes_of(node))
        if len(orders) == 3 and node.reduced_modes and points > max(map(self._volume, orders)):
            return self._costs.seconds(orders)
        orders = [self._order_of(x) for x in self._tensors(node) if self._at_home(x).value not in self._undecided]
        leader, seconds = max(reversed(orders), key=self._volume, default=()), 0.0
        for order in orders:
            if order != (followed := tuple(mode for mode in leader if mode in order)):
                is_crossed = order[-1:] != followed[-1:]
                seconds += self._volume(order) * (_FOR_CROSSED_AXES if is_crossed else _FOR_ANOTHER_ORDER)
        return seconds * self._costs.cost_model.element

    def _volume(self, modes: Collection[int]) -> int:
        volume = 1
        for mode in modes:
            volume *= self._extents[mode]
        return volume

    def _at_home(self, operand: Operand) -> Operand:
        if operand.value not in self._homes:
            return operand
        owner, axes = self._homes[operand.value]
        return Operand(owner, tuple(operand.modes[axes.index(axis)] for axis in range(len(axes))))

    def _axes_of(self, value: Value) -> Axes:
        return self._orders.get(value) or tuple(range(len(value.dimensions)))

    def _order_of(self, operand: Operand) -> Order:
        value, modes = self._at_home(operand)
        return tuple(dict.fromkeys([modes[axis] for axis in self._axes_of(value)]))
