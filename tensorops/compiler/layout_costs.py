"""What the orders of its tensors' modes cost a product."""

import itertools
import math
from collections.abc import Mapping, Sequence

from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.tree import volume

Order = tuple[int, ...]
"""The modes of a tensor, from the slowest in memory to the fastest."""

_RUN_BYTES, _RUN_START_BYTES = 256, 64
_WITHOUT_TILES = 8
"""How many times slower the arithmetic is when it cannot use tensor core tiles."""
_LEAST_MATRIX_SIDE = 64
_SUMMED, _BATCH = 0b011, 0b111
"""Which tensors of a step have a mode, as bits: the two inputs, and then the result."""

# Penalties, as fractions of a step's time.
_FOR_WIDER_TILES, _FOR_EACH_RUN, _FOR_CROSSED_BATCH, _FOR_NO_GEMM = 0.06, 0.01, 0.6, 0.12


class LayoutCosts:
    def __init__(self, extents: Sequence[int], cost_model: PathCostModel) -> None:
        self.extents, self.cost_model = extents, cost_model

    def seconds(self, orders: Sequence[Order]) -> float:
        """The time of a step whose inputs and result have these orders."""
        holders: dict[int, int] = {}
        for bit, order in enumerate(orders):
            for mode in order:
                holders[mode] = holders.get(mode, 0) | 1 << bit
        sizes, runs = [volume(order, self.extents) for order in orders], _runs(orders, holders)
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
