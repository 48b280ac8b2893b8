"""The paths that a search has found, judged by their predicted time within the memory limit."""

import bisect
import math

from tensorops.paths.budget import Budget, Clock
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.slicing import Slicing, SlicingEstimate, room_for_a_slice
from tensorops.paths.tree import Network, Path, Tree, slices_of, volume

_MOST_SLICED, _FEW_OPERANDS, _MOST_EXCESS = 4, 8, 2**11
"""Slicing a long path that was found without regard to memory is slow, and of no use if it needs far too much."""
_ESTIMATE_SECONDS_AN_OPERAND = 4e-5


class Ranking:
    """It also keeps the search's clock, as the time that a search deserves follows from its best path."""

    def __init__(self, network: Network, cost_model: PathCostModel, memory: float, budget: Budget) -> None:
        self.network, self.cost_model, self.memory, self.budget = network, cost_model, memory, budget
        self.room = room_for_a_slice(cost_model.on_host, memory)
        self.clock = Clock(budget.repeatable)
        self._whole: list[SlicingEstimate] = []
        """The quickest of the paths that came without slices, whether they fit or not."""
        self._sliced: set[SlicingEstimate] = set()
        self.best: SlicingEstimate | None = None
        """The quickest of those that fit or came with slices."""

    @property
    def leader(self) -> SlicingEstimate:
        """The quickest path if memory is ignored."""
        return self._whole[0]

    @property
    def seconds(self) -> float:
        """The predicted time of the best path that has been fitted to the memory limit."""
        return self.best.seconds if self.best else math.inf

    @property
    def allowed(self) -> float:
        """The seconds that the search deserves. Only the steps' work counts, as no path avoids their overheads."""
        if best := self.best:
            at_stake = best.seconds if best.slicing.lengths else best.work
        else:
            at_stake = self.leader.work * self.leader.peak / max(1, self.memory)
        return self.budget.allowed(at_stake)

    def consider(self, path: Path) -> None:
        network, tree = self.network, Tree(self.network, path)
        self.clock.count(_ESTIMATE_SECONDS_AN_OPERAND * len(network.terms))
        if constants := network.constants:
            varying = tree.above(set(range(len(network.terms))) - constants)
            most_kept = self.memory / self.cost_model.itemsize / 2
            kept = (n for n in tree.steps if n in varying or volume(tree.modes[n], network.extents) > most_kept)
            tree = tree.with_steps(kept)
        whole = SlicingEstimate(tree, Slicing(network), self.cost_model)
        if whole.peak <= self.memory or slices_of(path):
            self._fit(whole)
        if not slices_of(path) and self._rank(whole) not in map(self._rank, self._whole):
            bisect.insort(self._whole, whole, key=lambda found: found.seconds)
            del self._whole[_MOST_SLICED:]

    def _fit(self, estimate: SlicingEstimate) -> None:
        if estimate.peak > self.memory:
            tree = estimate.tree
            folded = tree.children.keys() - tree.steps
            spared = frozenset[int]().union(*(tree.modes[node] for node in folded))
            cut = estimate.within(self.room, spared, slices_of(tree.path))
            estimate = (estimate.within(self.room) if folded and cut.peak > self.room else cut).nested(self.room)
        if self.best is None or self._rank(estimate) < self._rank(self.best):
            self.best = estimate

    def _rank(self, estimate: SlicingEstimate) -> tuple[bool, float, float]:
        """Times that differ only by rounding are equal, and then less memory is better."""
        return estimate.peak > self.memory, float(f"{estimate.seconds:.6g}"), estimate.peak

    def slice_the_leaders(self) -> None:
        """Cut the paths that were found without regard to memory, where that is quick and may win."""
        count = len(self.network.terms)
        for whole in self._whole:
            is_promising = self.best is None or (False, whole.seconds) < self._rank(self.best)[:2]
            is_quick = count <= _FEW_OPERANDS or whole.peak * count < _MOST_EXCESS * self.memory
            if is_promising and is_quick and whole not in self._sliced:
                self._sliced.add(whole)
                self._fit(whole)

    def best_path(self) -> Path:
        """It keeps the slices that it came with, from which the compiler derives the same as were ranked here."""
        self.slice_the_leaders()
        if self.best is None:
            self._fit(self.leader)
        assert self.best is not None
        return self.best.tree.path
