"""Paths from which annealing starts. It mends a tree's details well, but rarely finds another overall direction."""

import heapq
import itertools
import math
from collections.abc import Iterable

import numpy as np

from tensorops.base.forking import cached_property
from tensorops.paths.tree import Network, Path, linear_path

_COORDINATES = 6
_SMOOTHING_ROUNDS, _HIGHEST_DEGREE, _LOG_GAIN = 10, 40, 6
_DIRECTIONS, _REFINEMENTS = 32, 128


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
        self._count, self._random, holders = len(network.terms), random, network.holders()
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
    def _coordinates(self) -> list[np.ndarray]:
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
        return vectors

    def _along(self, direction: np.ndarray) -> tuple[float, np.ndarray]:
        """The logarithm of the multiply-adds, and the order of the operands."""
        count, heights = self._count, (direction[:, None] * self._coordinates).sum(0)
        order = np.lexsort((heights, self._parts))
        places = np.empty(count, int)
        places[order] = np.arange(count)
        first, last = (self._over_modes(reduce, places) for reduce in (np.minimum, np.maximum))
        stop = np.where(self._is_open, count, last + 1)
        changes = np.bincount(first, self._logs, count + 1) - np.bincount(stop, self._logs, count + 1)
        return round(np.logaddexp2.reduce(changes.cumsum()), 6), order

    def path(self) -> Path:
        """Follow a good direction, which is another one each time."""
        random, order = self._random, np.arange(self._count)
        if self._degrees.size:
            directions = random.standard_normal((_DIRECTIONS, _COORDINATES)) * 0.5 ** np.arange(_COORDINATES)
            best = min(directions, key=lambda direction: self._along(direction)[0])
            cost, order = self._along(best)
            for change in random.standard_normal((_REFINEMENTS, _COORDINATES)) * random.random((_REFINEMENTS, 1)) ** 2:
                direction = best / np.abs(best).max() + 0.3 * change
                if (found := self._along(direction))[0] <= cost:
                    best, (cost, order) = direction, found
        first, *others = order.tolist()
        totals = [first, *range(self._count, 2 * self._count - 2)]
        return linear_path(zip(totals, others, strict=True), self._count)
