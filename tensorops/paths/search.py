"""Finding a path: several libraries' finders within a time budget, judged by predicted time."""

import bisect
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tensorops.base.errors import InvalidPathError
from tensorops.base.forking import import_module
from tensorops.paths import cutensornet
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.optimize import Finder, Given, Optimize, ask, checked_path, input_order, input_order_from_both_ends
from tensorops.paths.slicing import YEAR_SECONDS, Slicing, SlicingEstimate
from tensorops.paths.tree import Network, Path, Tree, volume
from tensorops.runtime.device import Device

logger = logging.getLogger(__name__)

_MOST_FOR_DP, _MOST_FOR_OUTER_PRODUCTS = 8, 6
_MOST_FOR_CUTENSORNET, _MOST_CUTENSORNET_THREADS = 1500, 4
_MOST_USES = 128
"""Modes on more operands than this are hidden from the finders, as a greedy one tries every pair on a mode."""
_LEAST_SECONDS_FOR_COTENGRA, _LEAST_SECONDS_FOR_CUTENSORNET = 0.05, 1.0
_MOST_STARTS, _STARTS_SHARE = 64, 0.3
_MOST_CANDIDATES, _MOST_SLICED = 3, 4
_SLICING_SHARE, _SHARE_KEPT_BY_A_CUT = 0.45, 0.7
_SUBTREES_A_ROUND = 24
_FIRST_STALLED_ROUNDS, _STALLED_ROUNDS = 2, 12
"""The search stops after this many rounds without a gain: before the first gain, and after it."""
_GREEDY_SECONDS_AN_OPERAND, _SUBTREE_SECONDS = 4e-4, 6e-3


@dataclass(frozen=True)
class Budget:
    """How long the search for a path may take."""

    most_seconds: float
    calls: int
    """The search stops once it has taken as long as the best path so far would for this many calls."""
    repeatable: bool
    """Whether elapsed time is estimated from the work done, so that the search always gives the same path."""


def find_path(
    network: Network,
    optimize: Optimize,
    device: Device,
    cost_model: PathCostModel,
    memory: float,
    budget: Budget,
    known: Path | None,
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
        return _PathSearch(network, device, cost_model, memory, budget).with_all(known)
    if optimize is Finder.COTENGRA:
        return _PathSearch(network, device, cost_model, memory, budget).with_cotengra()
    if isinstance(optimize, Finder):
        return ask(import_module("opt_einsum").paths.get_path_fn(optimize.value), network)
    return ask(optimize, network)


class _PathSearch:
    """One search within a budget. It collects paths from several finders and ranks them by predicted time."""

    def __init__(
        self, network: Network, device: Device, cost_model: PathCostModel, memory: float, budget: Budget
    ) -> None:
        self._network, self._device, self._cost_model = network, device, cost_model
        self._memory, self._budget = memory, budget
        uses = network.uses()
        visible = frozenset(mode for mode, count in uses.items() if 1 < count <= _MOST_USES)
        self._visible = replace(
            network, terms=tuple(term & visible for term in network.terms), output=network.output & visible
        )
        self._opt_einsum, self._random = import_module("opt_einsum"), import_module("random").Random(0)
        self._start, self._counted = time.monotonic(), 0.0
        self._found: list[SlicingEstimate] = []

    # Judging

    def _estimate(self, path: Path) -> SlicingEstimate:
        tree = Tree(self._network, path)
        if constants := self._network.constants:
            varying = tree.above(set(range(len(self._network.terms))) - constants)
            most_kept, extents = self._memory / self._cost_model.itemsize / 2, self._network.extents
            tree = tree.with_steps(n for n in tree.steps if n in varying or volume(tree.modes[n], extents) > most_kept)
        return SlicingEstimate(tree, Slicing(self._network), self._cost_model)

    def _consider(self, path: Path) -> SlicingEstimate:
        """Rank `path` among those found. The memory limit is ignored here, because slicing a poor path is slow."""
        bisect.insort(self._found, estimate := self._estimate(path), key=lambda found: found.seconds)
        return estimate

    def _best_sliced(self) -> SlicingEstimate:
        best = self._found[0].within(self._memory)
        for found in self._found[1:_MOST_SLICED]:
            if (False, found.seconds) < self._rank(best):
                best = min(best, found.within(self._memory), key=self._rank)
        return best

    def _rank(self, estimate: SlicingEstimate) -> tuple[bool, float]:
        return estimate.seconds < YEAR_SECONDS and estimate.peak > self._memory, estimate.seconds

    @property
    def _allowed(self) -> float:
        best = self._found[0]
        at_stake = best.work * max(1, best.peak / max(1, self._memory))
        return min(self._budget.most_seconds, self._budget.calls * at_stake)

    @property
    def _share_spent(self) -> float:
        spent = self._counted if self._budget.repeatable else time.monotonic() - self._start
        return spent / self._allowed if self._allowed else math.inf

    # opt_einsum

    def with_all(self, known: Path | None) -> Path:
        count = len(self._network.terms)
        if known:
            self._consider(known)
        self._consider(input_order(count))
        self._consider(self._ask_by_number(self._opt_einsum.paths.greedy))
        if count > _MOST_FOR_DP and not self._cost_model.on_host:
            self._consider(input_order_from_both_ends(count))
        if 1 < len(self._network.constants) < count:
            self._consider_constants_first()
        if count <= _MOST_FOR_DP:
            self._consider(self._ask_dp())
        elif self._allowed > _LEAST_SECONDS_FOR_COTENGRA:
            return self.with_cotengra(and_cutensornet=True)
        return self._best_sliced().tree.path

    def _ask_by_number(self, finder: Callable[..., Any], terms: Sequence[frozenset[int]] = ()) -> Path:
        """Run `finder` with modes as integers. A set of strings would iterate differently in each process."""
        visible = self._visible
        terms = terms or visible.terms
        return checked_path(finder(list(terms), visible.output, dict(enumerate(visible.extents))), len(terms))

    def _ask_dp(self) -> Path:
        objective, tree = self._cost_model.objective, Tree(self._visible, self._found[0].tree.path)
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
            self._consider(checked_path([constants, *rest], len(terms)))

    # cotengra

    def with_cotengra(self, and_cutensornet: bool = False) -> Path:
        """Sample random greedy paths, and then reconfigure subtrees of the best, keeping fewer as time runs out."""
        loading = time.monotonic()
        import_module("cotengra")
        pending = self._start_cutensornet() if and_cutensornet else []
        self._start += time.monotonic() - loading  # Loading is not counted, or a cold disk would use up the budget.
        for _ in range(min(_MOST_STARTS, len(self._visible.terms))):
            if self._found and self._share_spent >= _STARTS_SHARE:
                break
            self._counted += _GREEDY_SECONDS_AN_OPERAND * len(self._visible.terms)
            self._consider(self._random_greedy())
        candidates, rounds_left = list(map(self._as_cotengra, self._found[:_MOST_CANDIDATES])), _FIRST_STALLED_ROUNDS
        while (share := self._share_spent) < self._share_before_slicing and (rounds_left > 0 or pending):
            candidates = sorted(
                [*candidates, *map(self._as_cotengra, self._collect(pending))], key=lambda r: r.get_score()
            )
            before = self._found[0]
            for candidate in candidates[
                : math.ceil(1.5 * _MOST_CANDIDATES * (1 - share / self._share_before_slicing) ** 2)
            ]:
                if self._share_spent < 1:
                    self._consider(self._reconfigured(candidate))
            rounds_left = _STALLED_ROUNDS if self._found[0].work < 0.999 * before.work else rounds_left - 1
        self._collect(pending)
        return self._improve_sliced(self._best_sliced()).tree.path

    @property
    def _share_before_slicing(self) -> float:
        return 1 if self._found[0].peak <= self._memory else 1 - _SLICING_SHARE

    def _improve_sliced(self, best: SlicingEstimate) -> SlicingEstimate:
        """Cut one more mode at a time, and reconfigure for the cost of a slice after each."""
        current, rounds_left = self._found[0], _STALLED_ROUNDS
        while best.slicing.lengths and self._share_spent < 1 and rounds_left > 0:
            current = current.within(max(self._memory, current.peak * _SHARE_KEPT_BY_A_CUT))
            whole = self._estimate(self._reconfigured(self._as_cotengra(current)))
            current = whole.under(current.slicing)
            if current.peak <= self._memory:
                # The compiler derives the slicing again from the path alone, so judge the path the same way.
                better = min(best, whole.within(self._memory), key=self._rank)
                best, current, rounds_left = better, better, rounds_left - 1 if better is best else _STALLED_ROUNDS
        return best

    def _random_greedy(self) -> Path:
        from cotengra.pathfinders.path_basic import optimize_random_greedy_track_flops

        visible, seed = self._visible, self._random.getrandbits(32)
        terms, extents = [sorted(term) for term in visible.terms], dict(enumerate(visible.extents))
        try:
            path, _ = optimize_random_greedy_track_flops(terms, sorted(visible.output), extents, ntrials=1, seed=seed)
        except OverflowError:
            return input_order(len(terms))
        return checked_path(path, len(terms))

    def _as_cotengra(self, estimate: SlicingEstimate) -> Any:
        import cotengra

        visible, extents = self._visible, dict(enumerate(estimate.slicing.extents))
        terms, objective = [sorted(term) for term in visible.terms], self._cost_model.objective
        return cotengra.ContractionTree.from_path(
            terms, sorted(visible.output), extents, path=estimate.tree.path, objective=objective, track_flops=True
        )

    def _reconfigured(self, tree: Any) -> Path:
        self._counted += _SUBTREES_A_ROUND * _SUBTREE_SECONDS
        seed = self._random.getrandbits(32)
        tree.subtree_reconfigure_(subtree_search="random", select="random", maxiter=_SUBTREES_A_ROUND, seed=seed)
        return checked_path(tree.get_path(), len(self._visible.terms))

    # cuTensorNet

    def _start_cutensornet(self) -> list[Future[Path]]:
        """Start cuTensorNet, which runs beside cotengra without the GIL.

        It cannot be stopped, so late paths are lost.
        """
        worth_it = self._allowed > _LEAST_SECONDS_FOR_CUTENSORNET and len(self._visible.terms) <= _MOST_FOR_CUTENSORNET
        if worth_it and not self._budget.repeatable:
            with suppress(InvalidPathError, RuntimeError):  # Pools take no work once the main thread has ended.
                seeds = range(max(1, min(_MOST_CUTENSORNET_THREADS, (os.cpu_count() or 1) - 1)))
                return [cutensornet.start(self._network, self._memory, self._device, seed) for seed in seeds]
        return []

    def _collect(self, answers: list[Future[Path]]) -> list[SlicingEstimate]:
        """Remove the finished searches from `answers`, and consider their paths."""
        collected = []
        for answer in [answer for answer in answers if answer.done()]:
            answers.remove(answer)
            try:
                collected.append(self._consider(answer.result()))
            except InvalidPathError as error:
                logger.info("%s", error)
        return collected
