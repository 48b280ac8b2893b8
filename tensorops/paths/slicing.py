"""Cutting modes into ranges, so that a network's intermediates fit in memory."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from tensorops.base.forking import cached_property
from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import ceil_div
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.tree import Modes, Network, Tree, volume

YEAR_SECONDS = 365 * 24 * 3600
MOST_SLICES = 2**100
"""Cutting stops here, as a network that needs more is of no interest even to plan."""
SHARE_WHEN_SLICED = 0.9
"""The rest of the memory limit is left for the engines' workspace."""
_HOST_BUFFER_BYTES = 2**20
_MOST_RAGGED_MODES = 2
"""Each mode that is cut unevenly doubles the number of slice shapes, and every shape needs a plan."""
_LARGEST_TRIED_DIVISOR = 2**18
_LEAST_GAIN_FROM_NESTING = 1.05


def unseen_bytes(on_host: bool, limit: float) -> float:
    """The part of a memory limit that is left for the buffers of NumPy and Python."""
    return min(_HOST_BUFFER_BYTES, limit / 4) * on_host


def room_for_a_slice(on_host: bool, limit: float) -> float:
    return SHARE_WHEN_SLICED * limit - unseen_bytes(on_host, limit)


@lru_cache(maxsize=1024)
def _divisors(extent: int) -> list[int]:
    small = [n for n in range(1, min(math.isqrt(extent), _LARGEST_TRIED_DIVISOR) + 1) if extent % n == 0]
    return small + [extent // n for n in small]


@dataclass(frozen=True)
class Slicing:
    """How a network's modes are cut. Slices that add up to the same part of the result have consecutive numbers."""

    network: Network
    lengths: Mapping[int, int] = field(default_factory=dict)
    """For each mode that is cut, the length of its ranges. The last may be shorter.

    The slices are nested loops over these modes, from the outermost in, but with the result's modes outside the others.
    """
    most_kept: float = 0
    """The elements of the largest intermediate that is kept while inner loops, which do not affect it, go round."""

    @cached_property
    def _ranges(self) -> dict[int, int]:
        modes = sorted(self.lengths, key=lambda mode: mode not in self.network.output)
        return {mode: ceil_div(self.network.extents[mode], self.lengths[mode]) for mode in modes}

    @cached_property
    def runs(self) -> list[int]:
        """How often a step runs that lies within no loop, one loop, and so on."""
        return list(itertools.accumulate(self._ranges.values(), operator.mul, initial=1))

    @property
    def count(self) -> int:
        return self.runs[-1]

    @property
    def terms(self) -> int:
        """How many slices add up to each part of the result."""
        return math.prod(count for mode, count in self._ranges.items() if mode not in self.network.output)

    @cached_property
    def extents(self) -> list[int]:
        """The extents of the largest slice."""
        return [self.lengths.get(mode, extent) for mode, extent in enumerate(self.network.extents)]

    def ranges(self, number: int) -> dict[int, range]:
        found = {}
        for mode, count in reversed(self._ranges.items()):
            number, index = divmod(number, count)
            found[mode] = range(self.network.extents[mode])[index * self.lengths[mode] :][: self.lengths[mode]]
        return found

    def shapes(self) -> Iterator[tuple[int, ...]]:
        """The extents that a slice can have along the modes in `lengths`, the largest first."""
        extents = self.network.extents
        return itertools.product(*(dict.fromkeys((n, extents[mode] % n or n)) for mode, n in self.lengths.items()))

    def runs_of(self, shape: tuple[int, ...], depth: int) -> int:
        """How often a step within `depth` loops runs for a slice of this shape. Inner loops are at their start."""
        extents, outer, runs = self.network.extents, list(self._ranges)[:depth], 1
        for (mode, length), own in zip(self.lengths.items(), shape, strict=True):
            runs *= (extents[mode] // length if own == length else 1) if mode in outer else own == length
        return runs

    def same_loops(self, number: int, other: int) -> int:
        """How many loops, from the outermost in, stand at the same range in two slices."""
        same = len(self._ranges)
        for count in reversed(self._ranges.values()):
            if number == other:
                break
            number, other, same = number // count, other // count, same - 1
        return same

    def halved(self, mode: int) -> "Slicing":
        extent, half = self.network.extents[mode], ceil_div(self.extents[mode], 2)
        ragged = sum(self.network.extents[other] % n > 0 for other, n in self.lengths.items() if other != mode)
        shortest = half * 2 // 3 if ragged < _MOST_RAGGED_MODES else 0
        length = max((n for n in _divisors(extent) if shortest < n <= half), default=half)
        return replace(self, lengths={**self.lengths, mode: length})

    @cached_property
    def _loops(self) -> dict[int, int]:
        return {mode: depth for depth, mode in enumerate(self._ranges, 1)}

    def depth_of(self, modes: Iterable[int]) -> int:
        """How many loops there are down to the innermost one over any of `modes`."""
        return max(map(self._loops.get, modes, itertools.repeat(0)), default=0)

    def depths(
        self, children: Mapping[int, Sequence[int]], modes: Sequence[Modes] | Mapping[int, Modes]
    ) -> dict[int, int]:
        """How many loops each step lies within. `children` has the steps in order, and `modes` has every tensor."""
        loops, depths = self._loops, dict[int, int].fromkeys(children, 0)
        for node, own in children.items() if loops else ():
            depths[node] = max((depths[x] if x in depths else self.depth_of(modes[x]) for x in own), default=0)
        depths[list(children)[-1]] = len(loops)
        for node, own in reversed(list(children.items())) if loops else ():
            for child in own:
                if 0 < depths.get(child, 0) < depths[node] and volume(modes[child], self.extents) > self.most_kept:
                    depths[child] = depths[node]
        return depths


class SlicingEstimate:
    """The memory and time that a tree would take under a slicing."""

    def __init__(self, tree: Tree, slicing: Slicing, cost_model: PathCostModel, in_parts: bool = False) -> None:
        """Count separate buffers for the result if there are slices, or if it is computed `in_parts`."""
        self.tree, self.slicing, self._cost_model, self._in_parts = tree, slicing, cost_model, in_parts
        self._depths = depths = slicing.depths({node: tree.children[node] for node in tree.steps}, tree.modes)
        order = sorted(tree.steps, key=depths.__getitem__)
        self._work = {node: cost_model.work(tree, node, slicing.extents) for node in order}
        self._sizes = {node: volume(tree.modes[node], slicing.extents) for node in order}
        self._bytes = {node: max(FULL_ALIGNMENT, size * cost_model.itemsize) for node, size in self._sizes.items()}
        self._bytes[tree.root] *= 2 if slicing.terms > 1 else in_parts or bool(slicing.lengths)
        places, whole = {node: place for place, node in enumerate(order)}, range(len(order))
        self._lives, self._kept, waits = {tree.root: whole}, list[int](), dict[int, float]()
        for node in order:
            steps = [child for child in tree.children[node] if child in places]
            waits[node] = slicing.runs[depths[node]] + max((waits[child] for child in steps), default=0.0)
            for child in steps:
                is_kept = depths[child] < depths[node]
                self._lives[child] = whole if is_kept else range(places[child], places[node] + 1)
                self._kept += [child] * (is_kept and depths[child] > 0)
        self.work = sum(self._work.values())
        """The time of one slice's steps, less the overheads."""
        self.seconds = sum((work + cost_model.step) * slicing.runs[depths[node]] for node, work in self._work.items())
        self.seconds += waits[tree.root] * cost_model.wait
        if slicing.lengths:
            self.seconds += (slicing.count - 1) * (cost_model.slice + self._adding_seconds(slicing.terms > 1))

    @property
    def multiply_adds(self) -> float:
        tree, slicing = self.tree, self.slicing
        return sum(volume(tree.spanned(n), slicing.extents) * slicing.runs[depth] for n, depth in self._depths.items())

    @property
    def largest(self) -> float:
        """The elements of the largest tensor that a step writes."""
        return max(self._sizes.values())

    def _adding_seconds(self, adds: bool) -> float:
        return volume(self.tree.network.output, self.slicing.extents) * self._cost_model.element * (2 + adds)

    @cached_property
    def _live_bytes(self) -> list[float]:
        changes = [0.0] * (len(self._work) + 1)
        for node, life in self._lives.items():
            changes[life.start] += self._bytes[node]
            changes[life.stop] -= self._bytes[node]
        return list(itertools.accumulate(changes))

    @cached_property
    def peak(self) -> float:
        return max(self._live_bytes)

    def within(self, nbytes: float, spared: Modes = frozenset(), hint: Mapping[int, int] = {}) -> "SlicingEstimate":
        """Cut until the peak is at most `nbytes`, or until cutting further is of no use. `hint` has the first cuts."""
        best, given, extents = self, self.slicing.lengths, self.slicing.extents
        free = frozenset[int]().union(*self.tree.network.terms) - spared if hint else frozenset()
        hint = {mode: length for mode, length in hint.items() if mode in free and length < extents[mode]}
        if hint and self.peak > nbytes:
            best = self.under(replace(self.slicing, lengths={**hint, **given}))
        while best.peak > nbytes:
            hopeless = best.slicing.count > MOST_SLICES or best.seconds == math.inf
            if hopeless or (mode := best._cheapest_cut(nbytes, spared)) is None:
                return best
            best = best.under(best.slicing.halved(mode))
        for mode in best.slicing.lengths.keys() - given.keys():
            if mode in hint and 2 * best.peak > nbytes:
                continue  # The search has found each of its cuts to be needed, unless it had less memory.
            lengths = {other: length for other, length in best.slicing.lengths.items() if other != mode}
            if (looser := best.under(replace(best.slicing, lengths=lengths))).peak <= nbytes:
                best = looser  # A later cut has made this one needless.
        return best

    def nested(self, nbytes: float) -> "SlicingEstimate":
        """Order the loops, and move steps out of those that do not affect them, as far as memory allows."""
        if len(self.slicing.lengths) < 2 or self.peak > nbytes or self.seconds == math.inf:
            return self
        lengths = {mode: self.slicing.lengths[mode] for mode in self._loop_order()}
        most_kept, size = nbytes / self._cost_model.itemsize, self._sizes.__getitem__
        while (other := self.under(Slicing(self.tree.network, lengths, most_kept))).peak > nbytes and other._kept:
            most_kept = max(map(size, other._kept)) * 0.7
        return other if other.peak <= nbytes and other.seconds * _LEAST_GAIN_FROM_NESTING < self.seconds else self

    def _loop_order(self) -> list[int]:
        """From the inside out, each loop is the one that affects the least of the work that is still to be placed."""
        tree, cut, order = self.tree, self.slicing.lengths.keys(), list[int]()
        affecting, work = dict[int, Modes](), defaultdict[Modes, float](float)
        for node in tree.steps:
            own = (affecting.get(child, tree.modes[child]) for child in tree.children[node])
            affecting[node] = frozenset[int]().union(*own).intersection(cut)
            work[affecting[node]] += self._work[node] + self._cost_model.step
        while left := sorted(cut - set(order)):
            unplaced = [(modes, seconds) for modes, seconds in work.items() if modes.isdisjoint(order)]
            costs = {m: (m in tree.network.output, sum(s for modes, s in unplaced if m in modes)) for m in left}
            order.append(min(costs, key=costs.__getitem__))
        return order[::-1]

    def under(self, slicing: Slicing) -> "SlicingEstimate":
        return SlicingEstimate(self.tree, slicing, self._cost_model, self._in_parts)

    def _cheapest_cut(self, nbytes: float, spared: Modes) -> int | None:
        """The mode whose cut frees the most memory, at the times when the limit is exceeded, per unit of added work."""
        tree, extents = self.tree, self.slicing.extents
        excess = [0.0, *itertools.accumulate(max(0.0, live - nbytes) for live in self._live_bytes)]
        freed, divided = defaultdict[int, float](float), defaultdict[int, float](float)
        for node, life in self._lives.items():
            for mode in tree.modes[node] if self._bytes[node] > FULL_ALIGNMENT else ():
                freed[mode] += self._bytes[node] * (excess[life.stop] - excess[life.start])
            for mode in tree.spanned(node):
                divided[mode] += self._work[node]
        overheads = self._cost_model.slice + len(self._work) * self._cost_model.step

        def merit(mode: int) -> float:
            adding = 0 if mode in tree.network.output else self._adding_seconds(True)
            # Short ranges make poor matrices, so a long mode is a little cheaper to cut.
            return freed[mode] / (self.work - divided[mode] + overheads + adding + self.work / (8 + extents[mode]))

        return max(
            (mode for mode in sorted(freed.keys() - spared) if freed[mode] and extents[mode] > 1),
            key=merit,
            default=None,
        )
