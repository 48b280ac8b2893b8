"""Choosing the order of each intermediate's modes, to suit the steps that write and read it.

Start at a tensor whose order is fixed, and keep descending to the larger child. The intermediates on the way form a
chain, whose orders are searched together. An intermediate that feeds a chain from the side takes the order that suits
the step there, and then starts a chain of its own.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorops.compiler.layout_costs import LayoutCosts, Order
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.tree import Modes, Tree, volume

SMALLEST_SEARCHED = 2**14
_KEPT_BY_COST = 2


class _OrderOption(NamedTuple):
    """One order for a node, with the time of the chain up to it and the option chosen for the node below."""

    seconds: float
    order: Order
    below: "_OrderOption | None"


def choose_orders(
    tree: Tree, extents: Sequence[int], fixed: Mapping[int, Order], cost_model: PathCostModel
) -> dict[int, Order]:
    """The order of every node, given those of the operands and the root."""
    chooser, tops = _OrderChooser(tree, extents, fixed, cost_model), [tree.root]
    while tops:
        tops += chooser.order_chain(tops.pop())
    return chooser.orders


class _OrderChooser:
    """Searches the mode orders of a tree's intermediates, one chain at a time."""

    def __init__(
        self, tree: Tree, extents: Sequence[int], fixed: Mapping[int, Order], cost_model: PathCostModel
    ) -> None:
        self.tree, self.orders, self.costs = tree, dict(fixed), LayoutCosts(extents, cost_model)
        self.sizes = [volume(modes, extents) for modes in tree.modes]
        # If every tensor sorts its modes by the step at which they are last used, none needs transposing.
        last = tree.last_steps()
        self.ranks: dict[int, tuple[float, int, int]] = {}
        self.parents = {child: node for node in tree.steps for child in tree.children[node]}
        for node in [*filter(fixed.__contains__, self.parents), tree.root]:  # The last node with a mode sets its rank.
            for place, mode in enumerate(fixed[node]):
                self.ranks[mode] = (math.inf if node == tree.root else last[mode], node, place)

    def order_chain(self, top: int) -> list[int]:
        """Order the chain below `top`, and return the intermediates that join it."""
        chain = [top]
        while (child := self._children(chain[-1])[0]) not in self.orders:
            chain.append(child)
        options = [_OrderOption(0, self.orders[child], None)]
        for node in reversed(chain):
            options = self._extend(options, node)
        option: _OrderOption | None = options[0]
        joining = []
        for node in chain:
            assert option is not None and option.below is not None  # noqa: PT018
            self.orders[node] = option.order
            for side in self._children(node)[1:]:
                if side not in self.orders:
                    self.orders[side] = self._side_order(side, option.below.order, option.order)
                    joining.append(side)
            option = option.below
        return joining

    def _children(self, node: int) -> list[int]:
        return sorted(self.tree.children[node], key=lambda child: -self.sizes[child])

    def _side_order(self, side: int, main: Order, result: Order) -> Order:
        """Order a side input: batch modes, then summed modes in the chain's order, then the rest in the result's."""
        modes = self.tree.modes[side]
        shared = sorted((mode for mode in main if mode in modes), key=lambda mode: mode not in result)
        return self.orders.get(side) or tuple(dict.fromkeys([*shared, *(m for m in result if m in modes), *modes]))

    def _extend(self, options: Sequence[_OrderOption], node: int) -> list[_OrderOption]:
        """Return the best few options for `node`, given the `options` for the node below it in the chain."""
        children = self._children(node)
        by_last_use = [self.orders[node]] if node in self.orders else self._by_last_use(node)
        if max(self.sizes[node], self.sizes[children[0]]) < SMALLEST_SEARCHED:
            return [_OrderOption(options[0].seconds, by_last_use[0], options[0])]
        best: dict[Order, _OrderOption] = {}
        for below in options:
            natural = () if node in self.orders else self._natural(node, below.order)
            for order in dict.fromkeys([*by_last_use, *natural]):
                sides = [self._side_order(side, below.order, order) for side in children[1:]]
                seconds = below.seconds + self.costs.seconds([below.order, *sides, order])
                if order not in best or seconds < best[order].seconds:
                    best[order] = _OrderOption(seconds, order, below)
        ranked = sorted(best.values(), key=lambda option: option.seconds)
        return [option for place, option in enumerate(ranked) if place < _KEPT_BY_COST or option.order in by_last_use]

    def _by_last_use(self, node: int) -> list[Order]:
        """Orders that sort the modes by their last use, in both directions, and both again with batch modes first."""
        rising = sorted(self.tree.modes[node], key=self.ranks.__getitem__)
        orders = [rising, sorted(rising, key=lambda mode: -self.ranks[mode][0])]
        if batch := self._batch(node) | self._batch(self.parents[node]):
            orders += [sorted(order, key=lambda mode: mode not in batch) for order in orders]
        return list(map(tuple, orders))

    def _batch(self, node: int) -> Modes:
        children = self.tree.children[node]
        return self.tree.modes[node].intersection(*(self.tree.modes[c] for c in children)) if children[1:] else Modes()

    def _natural(self, node: int, main: Order) -> Iterator[Order]:
        """The orders that a matrix product gives: the new modes last, first, or in place of the summed ones."""
        modes, side = self.tree.modes[node], self._children(node)[-1]
        theirs = self.orders[side] if side in self.orders else self._by_last_use(side)[0]
        new = tuple(mode for mode in theirs if mode in modes and mode not in main)
        old = tuple(mode for mode in main if mode in modes)
        batch = len(list(itertools.takewhile(theirs.__contains__, old)))
        summed = len(list(itertools.takewhile(modes.__contains__, main)))
        for place in (len(old), batch, summed):
            yield old[:place] + new + old[place:]
