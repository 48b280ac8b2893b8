"""Finding a path by the method that `optimize` names, or by all that suit the network."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tensorops.base.forking import import_module
from tensorops.paths import cutensornet
from tensorops.paths.budget import Budget
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.optimize import Finder, Given, Optimize, ask, checked_path, input_order, input_order_from_both_ends
from tensorops.paths.ranking import Ranking
from tensorops.paths.tree import Network, Path, Tree, volume

_MOST_FOR_DP, _MOST_FOR_OUTER_PRODUCTS = 8, 6
_MOST_USES = 128
"""Modes on more operands than this are hidden from the libraries, as a greedy one tries every pair on a mode."""
_LEAST_SECONDS_TO_ANNEAL = 0.02
_MOST_STARTS, _STARTS_SHARE, _GREEDY_SECONDS_AN_OPERAND = 64, 0.3, 4e-4
_SUBTREES_A_ROUND, _SUBTREE_SECONDS, _STALLED_ROUNDS = 24, 6e-3, 12


def find_path(
    network: Network, optimize: Optimize, cost_model: PathCostModel, memory: float, budget: Budget, known: Path | None
) -> Path:
    """Return a path by the method that `optimize` names.

    The automatic search also considers the `known` path, so it never returns one that is predicted to be slower.
    """
    if isinstance(optimize, Given):
        return optimize.path
    if len(network.terms) <= 2 or 0 in network.extents or optimize is Finder.INPUT_ORDER:
        return input_order(len(network.terms))
    if optimize is Finder.CUTENSORNET:
        return cutensornet.find(network, memory)
    if optimize is Finder.AUTO:
        return _PathSearch(network, cost_model, memory, budget).with_all(known)
    if optimize is Finder.COTENGRA:
        return _PathSearch(network, cost_model, memory, budget).with_cotengra()
    if isinstance(optimize, Finder):
        return ask(import_module("opt_einsum").paths.get_path_fn(optimize.value), network)
    return ask(optimize, network)


class _PathSearch:
    """One search. It hands the paths of several finders to a `Ranking`."""

    def __init__(self, network: Network, cost_model: PathCostModel, memory: float, budget: Budget) -> None:
        self._network, self._cost_model, self._memory = network, cost_model, memory
        visible = frozenset(mode for mode, count in network.uses().items() if 1 < count <= _MOST_USES)
        self._visible = replace(
            network, terms=tuple(term & visible for term in network.terms), output=network.output & visible
        )
        self._opt_einsum = import_module("opt_einsum")
        self._ranking = Ranking(network, cost_model, memory, budget)

    def with_all(self, known: Path | None) -> Path:
        count, ranking = len(self._network.terms), self._ranking
        if known:
            ranking.consider(known)
        ranking.consider(input_order(count))
        ranking.consider(self._ask_by_number(self._opt_einsum.paths.greedy))
        if count > _MOST_FOR_DP and not self._cost_model.on_host:
            ranking.consider(input_order_from_both_ends(count))
        if 1 < len(self._network.constants) < count:
            self._consider_constants_first()
        if count <= _MOST_FOR_DP:
            ranking.consider(self._ask_dp())
        if (count > _MOST_FOR_DP or ranking.leader.peak > self._memory) and ranking.allowed > _LEAST_SECONDS_TO_ANNEAL:
            ranking.slice_the_leaders()
            import_module("tensorops.paths.rounds").improve(ranking)  # It loads NumPy's generators.
        return ranking.best_path()

    def _ask_by_number(self, finder: Callable[..., Any], terms: Sequence[frozenset[int]] = ()) -> Path:
        """Run `finder` with modes as integers. A set of strings would iterate differently in each process."""
        visible = self._visible
        terms = terms or visible.terms
        return checked_path(finder(list(terms), visible.output, dict(enumerate(visible.extents))), len(terms))

    def _ask_dp(self) -> Path:
        objective, tree = self._cost_model.objective, Tree(self._visible, self._ranking.leader.tree.path)
        factor, extents = int(objective.partition("-")[2]), self._visible.extents
        known = sum(volume(tree.spanned(n), extents) + factor * volume(tree.modes[n], extents) for n in tree.steps)
        outer = len(self._visible.terms) <= _MOST_FOR_OUTER_PRODUCTS
        return self._ask_by_number(self._opt_einsum.DynamicProgramming(objective, known + 1, search_outer=outer))

    def _consider_constants_first(self) -> None:
        """Try contracting all the constants first, since no finder knows that steps on constants are free."""
        terms, constants = self._visible.terms, sorted(self._network.constants)
        others = [term for position, term in enumerate(terms) if position not in self._network.constants]
        joined = frozenset[int]().union(*(terms[n] for n in constants)) & self._visible.output.union(*others)
        if volume(joined, self._visible.extents) * self._cost_model.itemsize <= self._memory:
            rest = self._ask_by_number(self._opt_einsum.paths.greedy, [*others, joined])
            self._ranking.consider(checked_path([constants, *rest], len(terms)))

    def with_cotengra(self) -> Path:
        """Sample cotengra's random greedy paths, and then have it reconfigure subtrees of the best."""
        from cotengra import ContractionTree
        from cotengra.pathfinders.path_basic import optimize_random_greedy_track_flops

        ranking, visible, count = self._ranking, self._visible, len(self._visible.terms)
        arguments = [sorted(term) for term in visible.terms], sorted(visible.output), dict(enumerate(visible.extents))
        ranking.consider(input_order(count))
        for seed in range(min(_MOST_STARTS, count)):
            ranking.clock.count(_GREEDY_SECONDS_AN_OPERAND * count)
            with suppress(OverflowError):
                path, _ = optimize_random_greedy_track_flops(*arguments, ntrials=1, seed=seed)
                ranking.consider(checked_path(path, count))
            if ranking.clock.spent >= _STARTS_SHARE * ranking.allowed:
                break
        path, objective = ranking.leader.tree.path, self._cost_model.objective
        tree, stalled = ContractionTree.from_path(*arguments, path=path, objective=objective, track_flops=True), 0
        while ranking.clock.spent < ranking.allowed and stalled < _STALLED_ROUNDS:
            ranking.clock.count(_SUBTREES_A_ROUND * _SUBTREE_SECONDS)
            before, seed = ranking.leader, seed + 1
            tree.subtree_reconfigure_(subtree_search="random", select="random", maxiter=_SUBTREES_A_ROUND, seed=seed)
            ranking.consider(checked_path(tree.get_path(), count))
            stalled = stalled + 1 if ranking.leader is before else 0
        return ranking.best_path()
