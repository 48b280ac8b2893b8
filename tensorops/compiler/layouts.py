"""Choosing the order of each intermediate's modes, to suit the steps that write and read it.

Start at a tensor whose order is fixed, and keep descending to the larger child. The intermediates on the way form a
chain, whose orders are searched together. An intermediate that feeds a chain from the side takes the order that suits
the step there, and then starts a chain of its own.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.tree import Modes, Tree, volume

Order = tuple[int, ...]
"""The modes of a tensor, from the slowest in memory to the fastest."""

_SMALLEST_SEARCHED = 2**14
_KEPT_BY_COST = 2
_RUN_BYTES, _RUN_START_BYTES = 256, 64
_WITHOUT_TILES = 8
"""How many times slower the arithmetic is when it cannot use tensor core tiles."""
_LEAST_MATRIX_SIDE = 64
_SUMMED, _BATCH = 0b011, 0b111
"""Which tensors of a step have a mode, as bits: the two inputs, and then the result."""

# Penalties, as fractions of a step's time.
_FOR_WIDER_TILES, _FOR_EACH_RUN, _FOR_CROSSED_BATCH, _FOR_NO_GEMM = 0.06, 0.01, 0.6, 0.12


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
        self.tree, self.extents, self.orders, self.cost_model = tree, extents, dict(fixed), cost_model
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
        if max(self.sizes[node], self.sizes[children[0]]) < _SMALLEST_SEARCHED:
            return [_OrderOption(options[0].seconds, by_last_use[0], options[0])]
        best: dict[Order, _OrderOption] = {}
        for below in options:
            natural = () if node in self.orders else self._natural(node, below.order)
            for order in dict.fromkeys([*by_last_use, *natural]):
                sides = [self._side_order(side, below.order, order) for side in children[1:]]
                seconds = below.seconds + self._seconds([*children, node], [below.order, *sides, order])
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

    def _seconds(self, nodes: Sequence[int], orders: Sequence[Order]) -> float:
        holders: dict[int, int] = {}
        for bit, order in enumerate(orders):
            for mode in order:
                holders[mode] = holders.get(mode, 0) | 1 << bit
        sizes, runs = [self.sizes[node] for node in nodes], _runs(orders, holders)
        large = [order for order, size in zip(orders, sizes, strict=True) if order and 8 * size >= max(sizes)]
        moving = (
            sum(sizes) * self.cost_model.element * (1 + self._tile_penalty(large, holders) + _FOR_EACH_RUN * len(runs))
        )
        arithmetic = volume(holders, self.extents) * self.cost_model.multiply_add
        if spoilt := max(self._batch_in_run(order, holders) for order in [(), *large]):
            # Tensor core tiles cannot span batch modes, so the step either reads short runs or does without tiles.
            return min(moving * (1 + spoilt) + arithmetic, moving + arithmetic * _WITHOUT_TILES)
        if len(orders) == 3 and not self._is_gemm(orders, holders, runs):
            moving, arithmetic = moving * (1 + self.cost_model.on_host), arithmetic * (1 + _FOR_NO_GEMM)
        return moving + arithmetic

    def _tile_penalty(self, large: Sequence[Order], holders: Mapping[int, int]) -> float:
        """The penalty for how far a tile must grow to cover a contiguous run of each large tensor."""
        run, block = _RUN_BYTES // self.cost_model.itemsize, dict[int, float]()
        for order in large:
            missing = float(run)
            for mode in reversed(order):
                block[mode] = max(block.get(mode, 1), min(self.extents[mode], missing))
                if (missing := missing / self.extents[mode]) <= 1:
                    break
        sides: dict[int, float] = {}
        for mode, size in block.items():
            sides[holders[mode]] = sides.get(holders[mode], 1) * size
        fastest = {order[-1] for order in large}
        crossed = len(fastest) > 1 and any(holders[mode] == _BATCH for mode in fastest)
        return _FOR_CROSSED_BATCH * crossed + _FOR_WIDER_TILES * sum(math.log2(max(1, n / run)) for n in sides.values())

    def _batch_in_run(self, order: Order, holders: Mapping[int, int]) -> float:
        """The fraction by which memory access slows if a tensor's contiguous runs end at its fastest batch mode."""
        run = self.cost_model.itemsize
        for mode in reversed(order):
            if run >= _RUN_BYTES:
                break
            if holders[mode] == _BATCH:
                return _RUN_START_BYTES / run
            run *= self.extents[mode]
        return 0

    def _is_gemm(self, orders: Sequence[Order], holders: Mapping[int, int], runs: Sequence[Order]) -> bool:
        """Whether BLAS can run the step in place, on matrices that are not much smaller than they could be."""
        sides = [holders[run[0]] for run in runs]
        if sides.count(_SUMMED) > 1 or len(runs) - len(set(sides) - {_BATCH}) > 1:
            return False
        for run, side in zip(runs, sides, strict=True):
            if any(order[-1:] == run[-1:] for order in orders):
                short = sides.count(side) > 1 and volume(run, self.extents) < _LEAST_MATRIX_SIDE
                if side == _BATCH or short:
                    return False
        return True


def _runs(orders: Sequence[Order], holders: Mapping[int, int]) -> list[Order]:
    """The modes of a step, grouped into those that can be fused."""
    following: dict[int, int | None] = {}
    for order in orders:
        for mode, after in itertools.zip_longest(order, order[1:]):
            agreed = following.get(mode, after) == after and holders.get(after) == holders[mode]
            following[mode] = after if agreed else None
    runs = []
    for first in holders.keys() - set(following.values()):
        run = [first]
        while (after := following[run[-1]]) is not None:
            run.append(after)
        runs.append(tuple(run))
    return runs
