"""Cutting modes into ranges, so that a network's intermediates fit in memory."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from tensorops.base.forking import cached_property
from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import ceil_div
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.tree import Modes, Network, Tree, volume

YEAR_SECONDS = 365 * 24 * 3600
_MOST_RAGGED_MODES = 2
"""Each mode that is cut unevenly doubles the number of slice shapes, and every shape needs a plan."""
_SLICE_SECONDS, _SLICE_STEP_SECONDS = 50e-6, 5e-6


@dataclass(frozen=True)
class Slicing:
    """How a network's modes are cut. Slices that add up to the same part of the result have consecutive numbers."""

    network: Network
    lengths: Mapping[int, int] = field(default_factory=dict)
    """For each mode that is cut, the length of its ranges. The last may be shorter."""

    @cached_property
    def _ranges(self) -> dict[int, int]:
        modes = sorted(self.lengths, key=lambda mode: (mode not in self.network.output, mode))
        return {mode: ceil_div(self.network.extents[mode], self.lengths[mode]) for mode in modes}

    @property
    def count(self) -> int:
        return math.prod(self._ranges.values())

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

    def shape(self, number: int) -> tuple[int, ...]:
        """A slice's extents along the modes that are cut, in the order of `lengths`."""
        ranges = self.ranges(number)
        return tuple(len(ranges[mode]) for mode in self.lengths)

    def shapes(self) -> Iterator[tuple[int, ...]]:
        """Every `shape`, the largest first."""
        extents = self.network.extents
        return itertools.product(*(dict.fromkeys((n, extents[mode] % n or n)) for mode, n in self.lengths.items()))

    def count_of(self, shape: tuple[int, ...]) -> int:
        lengths, extents = self.lengths.items(), self.network.extents
        return math.prod(extents[mode] // n if own == n else 1 for (mode, n), own in zip(lengths, shape, strict=True))

    def halved(self, mode: int) -> "Slicing":
        extent, half = self.network.extents[mode], ceil_div(self.extents[mode], 2)
        ragged = sum(self.network.extents[other] % n > 0 for other, n in self.lengths.items() if other != mode)
        shortest = half * 2 // 3 if ragged < _MOST_RAGGED_MODES else 0
        length = next((n for n in range(half, shortest, -1) if extent % n == 0), half)
        return replace(self, lengths={**self.lengths, mode: length})

    def varying(self, tree: Tree) -> set[int]:
        """The nodes that differ from slice to slice."""
        return tree.above(node for node, modes in enumerate(tree.modes) if not modes.isdisjoint(self.lengths))


class SlicingEstimate:
    """The memory and time that a tree would take under a slicing."""

    def __init__(self, tree: Tree, slicing: Slicing, cost_model: PathCostModel, in_parts: bool = False) -> None:
        """Count separate buffers for the result if there are slices, or if it is computed `in_parts`."""
        self.tree, self.slicing, self._cost_model, self._in_parts = tree, slicing, cost_model, in_parts
        varying = slicing.varying(tree)
        order = sorted(tree.steps, key=lambda node: node in varying)
        self._work = {node: cost_model.work(tree, node, slicing.extents) for node in order}
        self._bytes = {
            n: max(FULL_ALIGNMENT, volume(tree.modes[n], slicing.extents) * cost_model.itemsize) for n in order
        }
        self._bytes[tree.root] *= 2 if slicing.terms > 1 else in_parts or bool(slicing.lengths)
        places, whole = {node: place for place, node in enumerate(order)}, range(len(order))
        self._lives, depths = {tree.root: whole}, dict[int, int]()
        for node in order:
            steps = [child for child in tree.children[node] if child in places]
            depths[node] = 1 + max((depths[child] for child in steps), default=0)
            for child in steps:
                shared = slicing.lengths and node in varying and child not in varying
                self._lives[child] = whole if shared else range(places[child], places[node] + 1)
        self.work = sum(self._work.values())
        """The time of one slice's steps, less the overheads."""
        self.seconds = self.work + len(order) * cost_model.step + depths[tree.root] * cost_model.wait
        if slicing.lengths:
            overheads = _SLICE_SECONDS + len(varying) * (cost_model.step + _SLICE_STEP_SECONDS)
            each = overheads + sum(self._work.get(node, 0) for node in varying)
            self.seconds += (slicing.count - 1) * (each + self._adding_seconds(slicing.terms > 1))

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

    def within(self, nbytes: float, spared: Modes = frozenset()) -> "SlicingEstimate":
        """Cut until the peak is at most `nbytes`, or until cutting further is of no use."""
        best = self
        while best.seconds < YEAR_SECONDS and best.peak > nbytes:
            if (mode := best._cheapest_cut(nbytes, spared)) is None:
                return best
            best = best.under(best.slicing.halved(mode))
        for mode in best.slicing.lengths.keys() - self.slicing.lengths.keys() if best.seconds < YEAR_SECONDS else ():
            lengths = {other: length for other, length in best.slicing.lengths.items() if other != mode}
            if (looser := best.under(replace(best.slicing, lengths=lengths))).peak <= nbytes:
                best = looser  # A later cut has made this one needless.
        return best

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
        overheads = _SLICE_SECONDS + len(self._work) * self._cost_model.step

        def merit(mode: int) -> float:
            adding = 0 if mode in tree.network.output else self._adding_seconds(True)
            # Short ranges make poor matrices, so a long mode is a little cheaper to cut.
            return freed[mode] / (self.work - divided[mode] + overheads + adding + self.work / (8 + extents[mode]))

        return max(
            (mode for mode in sorted(freed.keys() - spared) if freed[mode] and extents[mode] > 1),
            key=merit,
            default=None,
        )
