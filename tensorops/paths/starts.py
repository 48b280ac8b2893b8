"""Paths from which annealing starts. It mends a tree's details well, but rarely finds another overall direction."""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterable

import numpy as np

from tensorops.base.forking import cached_property
from tensorops.paths.tree import Network, Path, linear_path

_COORDINATES = 6
_SMOOTHING_ROUNDS, _HIGHEST_DEGREE, _LOG_GAIN = 10, 40, 6
_DIRECTIONS, _REFINEMENTS = 24, 72
_FEWEST_TO_BISECT = 8


def by_elimination(network: Network, random: np.random.Generator) -> Path:
    """Sum one mode after another, always the one that leaves the smallest tensor. This suits modes that many share."""
    count, logs = len(network.terms), np.log2(network.extents).tolist()
    holders = {mode: set(own) for mode, own in network.holders().items()}
    terms = {position: {mode for mode in term if mode in holders} for position, term in enumerate(network.terms)}
    noise, pairs = (1 + 0.2 * random.random() * random.random(len(logs))).tolist(), list[tuple[int, int]]()

    def score(mode: int) -> float:
        return noise[mode] * sum(map(logs.__getitem__, set[int]().union(*map(terms.__getitem__, holders[mode]))))

    def joined(tensors: Iterable[int]) -> int:
        total, *others = sorted(tensors, key=lambda tensor: (len(terms[tensor]), tensor))
        for other in others:
            pairs.append(pair := (total, other))
            total = count + len(pairs) - 1
            terms[total] = terms.pop(pair[0]) | terms.pop(other)
            for mode in terms[total]:
                holders[mode].difference_update(pair)
                holders[mode].add(total)
        terms[total] = {mode for mode in terms[total] if len(holders[mode]) > 1 or mode in network.output}
        return total

    waiting = sorted((score(mode), mode) for mode in holders.keys() - network.output)
    while waiting:
        before, mode = heapq.heappop(waiting)
        if len(holders[mode]) > 1 and holders[mode] <= terms.keys():
            if (now := score(mode)) > before:  # Scores mostly grow, so each is brought up to date only when it is met.
                heapq.heappush(waiting, (now, mode))
            else:
                joined(holders[mode])
    joined(terms)
    return linear_path(pairs, count)


class Sweeps:
    """Paths that add one operand after another, in their order along some direction through the network.

    The operands' coordinates are the smoothest eigenvectors of the network's Laplacian. They recover the geometry of a
    lattice or a circuit, however its operands are listed.
    """

    def __init__(self, network: Network, random: np.random.Generator) -> None:
        self._network, self._count, self._random, holders = network, len(network.terms), random, network.holders()
        self._holders = np.fromiter(itertools.chain(*holders.values()), int)
        self._degrees = np.fromiter(map(len, holders.values()), int)
        self._firsts = self._degrees.cumsum() - self._degrees
        self._logs = np.array([math.log2(network.extents[mode]) for mode in holders])
        self._is_open = np.array([mode in network.output for mode in holders], bool)

    @cached_property
    def _parts(self) -> np.ndarray:
        """For each operand, a number that those connected with it share."""
        parts = np.arange(self._count)
        while True:
            least = parts.copy()
            np.minimum.at(least, parts[self._holders], self._over_modes(np.minimum, parts).repeat(self._degrees))
            if ((least := least[least[parts]]) == parts).all():
                return np.unique(parts, return_inverse=True)[1]
            parts = least

    def _over_modes(self, reduce: np.ufunc, values: np.ndarray) -> np.ndarray:
        return reduce.reduceat(values[self._holders], self._firsts)

    @cached_property
    def _coordinates(self) -> np.ndarray:
        """By subspace iteration with Chebyshev polynomials. BLAS is avoided, as its rounding differs by machine."""
        count, parts, degrees = self._count, self._parts, self._degrees
        weights = (self._logs * (degrees > 1)).repeat(degrees)
        totals = np.maximum(np.bincount(self._holders, weights, count), 1e-9)

        def averaged(x: np.ndarray) -> np.ndarray:
            """Its eigenvalues are from 0 to 1, and the smoothest vectors have the largest."""
            means = (self._over_modes(np.add, x) / degrees).repeat(degrees)
            return np.bincount(self._holders, weights * means, count) / totals

        vectors, edge = list(self._random.standard_normal((_COORDINATES, count))), 0.5
        for _ in range(_SMOOTHING_ROUNDS):
            # The polynomial damps the eigenvalues up to `edge`. A steeper one would leave only rounding errors of them.
            degree = min(_HIGHEST_DEGREE, math.ceil(_LOG_GAIN / math.acosh(2 / edge - 1)))
            for number in range(_COORDINATES):
                before = vectors[number]
                x = 2 / edge * averaged(before) - before
                for _ in range(degree):
                    before, x = x, 4 / edge * averaged(x) - 2 * x - before
                x -= (np.bincount(parts, totals * x) / np.bincount(parts, totals))[parts]
                for earlier in vectors[:number]:
                    x -= (totals * x * earlier).sum() * earlier
                vectors[number] = x / (math.sqrt((totals * x * x).sum()) or 1)
            edge = min(max((totals * vectors[-1] * averaged(vectors[-1])).sum(), 0.1), 1 - 1e-6)
        return np.array(vectors)

    def _order(self, direction: np.ndarray) -> np.ndarray:
        return np.lexsort(((direction[:, None] * self._coordinates).sum(0), self._parts))

    def _widths(self, order: np.ndarray) -> np.ndarray:
        """The logarithm of each step's multiply-adds."""
        count, places = self._count, np.empty(self._count, int)
        places[order] = np.arange(count)
        first, last = (self._over_modes(reduce, places) for reduce in (np.minimum, np.maximum))
        stop = np.where(self._is_open, count, last + 1)
        return (np.bincount(first, self._logs, count + 1) - np.bincount(stop, self._logs, count + 1)).cumsum()[:-1]

    def _best_order(self, cost_of: Callable[[np.ndarray], float]) -> np.ndarray:
        """Follow a good direction, which is another one each time."""
        if not self._degrees.size:
            return np.arange(self._count)
        random = self._random
        directions = random.standard_normal((_DIRECTIONS, _COORDINATES)) * 0.5 ** np.arange(_COORDINATES)
        costs = [round(cost_of(self._order(direction)), 6) for direction in directions]
        best, cost = directions[np.argmin(costs)], min(costs)
        for change in random.standard_normal((_REFINEMENTS, _COORDINATES)) * random.random((_REFINEMENTS, 1)) ** 2:
            direction = best / np.abs(best).max() + 0.3 * change
            if (other := round(cost_of(self._order(direction)), 6)) <= cost:
                best, cost = direction, other
        return self._order(best)

    def path(self, bisections: int = 0) -> Path:
        """With `bisections`, each piece is swept alone. Only the joins are then wide, so few cuts serve."""
        pairs: list[tuple[int, int]] = []

        def join(first: int, second: int) -> int:
            pairs.append((first, second))
            return self._count + len(pairs) - 1

        self._contract(np.arange(self._count), bisections, join)
        return linear_path(pairs, self._count)

    def _contract(self, numbers: np.ndarray, bisections: int, join: Callable[[int, int], int]) -> int:
        if not bisections or self._count < _FEWEST_TO_BISECT or not self._degrees.size:
            order = self._best_order(lambda order: np.logaddexp2.reduce(self._widths(order)))
            return functools.reduce(join, numbers[order].tolist())
        middle = slice(self._count * 2 // 5, self._count * 3 // 5)

        def widths(order: np.ndarray) -> np.ndarray:
            return np.logaddexp2(self._widths(order), self._widths(order[::-1])[::-1])[middle]

        order = self._best_order(lambda order: widths(order).min())
        halves = np.split(order, [middle.start + widths(order).round(6).argmin()])
        first, second = (self._piece(half)._contract(numbers[half], bisections - 1, join) for half in halves)
        return join(first, second)

    def _piece(self, members: np.ndarray) -> "Sweeps":
        terms, inside = self._network.terms, set(members.tolist())
        output = self._network.output.union(*(term for n, term in enumerate(terms) if n not in inside))
        piece = Sweeps(Network(tuple(terms[n] for n in members), output, self._network.extents), self._random)
        vars(piece).update(_coordinates=self._coordinates[:, members], _parts=self._parts[members])
        return piece
