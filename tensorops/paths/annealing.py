"""Simulated annealing of a contraction tree and its slices.

A move turns (a·b)·c into (a·c)·b, which changes one intermediate and two steps. It is judged by the ratio of those two
steps' costs, so that cheap and costly parts of the tree are at the same temperature.
"""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.paths.absorbing import Rest
from tensorops.paths.budget import Clock
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.mode_bits import ModeBits
from tensorops.paths.slicing import MOST_SLICES, Slicing
from tensorops.paths.tree import Path, linear_path, slices_of, with_slices

MOVE_SECONDS, _CUT_SECONDS = 0.8e-6, 4e-4
_SHARE_OF_TRAFFIC, _MOST_FOR_AN_ELEMENT = 0.8, 30
"""Traffic and arithmetic overlap. At its full weight on a GPU, traffic would hide the moves that save arithmetic."""
_SHARE_OF_WAIT = 0.1
"""Only the waits along the longest branch add up, but a move cannot tell whether it is on that branch."""
_SMALL_FOOTPRINT = 64
"""Steps that are smaller than the room by this factor have no say in the choice of a cut."""
_CUTS_UNDONE, _LEAST_OVERHEAD, _CUT_NOISE = 3, 0.1, 0.1
_STAGES, _MOST_MOVES_A_STAGE = 40, 20_000
_RAMP, _QUENCH_FROM = 0.4, 0.9
"""The shares of a run at which the room is final, and at which the temperature starts to fall quickly."""
_MOST_HELD, _SMOOTHING = 0.8, 0.3
"""The share of the room that is left for tensors that wait while a step runs follows the tree, up to this."""
_WARM, _COLD = 0.2, 0.04


class Annealed(NamedTuple):
    cost: float
    path: Path


def anneal(tree: "AnnealedTree", room: float, temperature: float, seconds: float, clock: Clock) -> Annealed:
    """Cool the tree from `temperature`, and return the best state that it passes whose peak is within `room`.

    If the tree needs cuts, the room shrinks gradually, so that the tree adapts to each cut before the next is chosen.
    """
    start, narrowing = clock.spent, max(1, tree.largest_footprint / room)
    moves = min(_MOST_MOVES_A_STAGE, seconds / MOVE_SECONDS / _STAGES)
    sweeps, best, cost, held = math.ceil(moves / 2 / tree.step_count), None, math.inf, 0.0
    tree.update(tree.slicing, room * narrowing)
    while True:
        peak = tree.peak() if room < math.inf else 0
        if peak <= room and tree.cost < cost:
            best, cost = tree.snapshot(), tree.cost
        if (share := (clock.spent - start) / seconds) >= 1:
            break
        warm = min(_WARM, temperature)
        heat = math.exp(np.interp(share, [0, _QUENCH_FROM, 1], np.log([temperature, warm, min(_COLD, warm)])))
        if peak:
            held += _SMOOTHING * (min(_MOST_HELD, (peak - tree.largest_footprint) / max(room, peak)) - held)
        tree.undo_cuts()
        tree.rotate(sweeps, heat)
        step_room = room * (1 - held) * narrowing ** max(0, 1 - share / _RAMP)
        clock.count(_CUT_SECONDS * tree.cut(step_room, heat))
        tree.rotate(sweeps, heat)
        clock.count(MOVE_SECONDS * (2 * sweeps + 4) * tree.step_count)
    if best is None:
        tree.cut(room * (1 - held), 0)
        best, cost = tree.snapshot(), tree.cost * max(1, tree.peak() / room) ** 2
    return Annealed(cost, tree.path_of(*best))


class AnnealedTree:
    """A binary tree that changes in place. Costs are in multiply-adds, and sizes in elements."""

    def __init__(
        self, rest: Rest, bits: ModeBits, path: Path, cost_model: PathCostModel, random: np.random.Generator
    ) -> None:
        network, self._least_size = rest.network, FULL_ALIGNMENT / cost_model.itemsize
        self._bits, self._random, count = bits, random, len(network.terms)
        self._count, self.step_count = count, count - 1
        self._element = min(_MOST_FOR_AN_ELEMENT, _SHARE_OF_TRAFFIC * cost_model.element / cost_model.multiply_add)
        self._wait = _SHARE_OF_WAIT * cost_model.wait / cost_model.multiply_add
        self._overhead = (cost_model.slice + _SHARE_OF_WAIT * count * cost_model.step) / cost_model.multiply_add
        self._left, self._right, pool = [-1] * count, [-1] * count, list(range(count))
        inside = list(map(bits.of, network.terms))
        for positions in path:
            taken = [pool.pop(position) for position in sorted(positions, reverse=True)]
            pool.append(len(inside) if len(taken) == 2 else taken[0])
            if len(taken) == 2:
                self._left.append(taken[0])
                self._right.append(taken[1])
                inside.append(inside[taken[0]] | inside[taken[1]])
        self._steps = list(range(len(inside) - 1, count - 1, -1))
        self._modes = [*inside[:-1], inside[-1] & bits.of(network.output)]
        for step in self._steps:
            for child, sibling in itertools.permutations((self._left[step], self._right[step])):
                self._modes[child] = inside[child] & (inside[sibling] | self._modes[step])
        self._heights = [0] * len(inside)
        self._copies = [int(n not in rest.operands) for n in range(len(inside))]
        """How many buffers each tensor takes. The operands and an unsliced result are the caller's."""
        self.update(Slicing(network, slices_of(path)), math.inf)

    def update(self, slicing: Slicing, room: float) -> None:
        """Work out the costs anew. A step is penalised if its tensors need more than `room`."""
        self.slicing, self.room, self._live = slicing, room, self._bits.within(slicing)
        modes, live, volumes, count, copies = self._modes, self._live, self._bits.volumes, self._count, self._copies
        copies[-1] = bool(slicing.lengths) + (slicing.terms > 1)
        self._sizes = sizes = [volumes[(own & live).bit_count()] for own in modes]
        self._costs = [0.0] * count
        for step, (a, b) in enumerate(zip(self._left[count:], self._right[count:], strict=True), count):
            traffic = sizes[a] + sizes[b] + sizes[step]
            cost = volumes[((modes[a] | modes[b]) & live).bit_count()] + self._element * traffic
            excess = (sizes[a] * copies[a] + sizes[b] * copies[b] + sizes[step] * copies[step]) / room
            self._costs.append(cost * excess * excess if excess > 1 else cost)

    @property
    def cost(self) -> float:
        return (sum(self._costs) + self._overhead) * self.slicing.count

    @property
    def largest_footprint(self) -> float:
        return float(self._footprints().max())

    def peak(self) -> float:
        """The memory of a slice: its steps in the leanest order, beside the results that all slices share."""
        left, right, least = self._left, self._right, self._least_size
        held = [max(least, size) * copies for size, copies in zip(self._sizes, self._copies, strict=True)]
        varies, peaks, kept = [modes & self._live != modes for modes in self._modes], held.copy(), held[-1]
        held[-1] = 0
        for step in reversed(self._backwards(left, right)):
            a, b = left[step], right[step]
            if varies[a] != varies[b]:
                shared = b if varies[a] else a
                kept, held[shared] = kept + held[shared], 0
            varies[step] = varies[a] or varies[b]
            first = min(max(peaks[a], held[a] + peaks[b]), max(peaks[b], held[b] + peaks[a]))
            peaks[step] = max(first, held[a] + held[b] + held[step])
        return kept + peaks[-1]

    def _backwards(self, left: list[int], right: list[int]) -> list[int]:
        """The steps, each before those that it depends on."""
        steps, pending = [], [self._steps[0]]
        while pending:
            if (node := pending.pop()) >= self._count:
                steps.append(node)
                pending += left[node], right[node]
        return steps

    def _footprints(self) -> np.ndarray:
        held = np.multiply(self._sizes, self._copies)
        return (held + held[self._left] + held[self._right])[self._count :]

    def rotate(self, sweeps: int, temperature: float) -> None:
        """Try a move at each step, `sweeps` times. This is nearly all of a search, so it calls no function."""
        left, right, modes, sizes, costs = self._left, self._right, self._modes, self._sizes, self._costs
        volumes, live, room, element, count = self._bits.volumes, self._live, self.room, self._element, self._count
        steps, wait, heights, copies = (
            self._steps * sweeps,
            self._wait * (room == math.inf),
            self._heights,
            self._copies,
        )
        ratios = np.exp2(temperature * self._random.standard_exponential(len(steps))).tolist()
        for top, ratio, choice in zip(steps, ratios, self._random.integers(4, size=len(steps)).tolist(), strict=True):
            inner, c = left[top], right[top]
            if inner < count or (choice & 1 and c >= count):
                inner, c = c, inner
                if inner < count:
                    heights[top] = 1
                    continue
            a, b = (left[inner], right[inner]) if choice & 2 else (right[inner], left[inner])
            allowed = (costs[top] + costs[inner]) * ratio
            if wait:
                heights[top] = 1 + max(heights[inner], heights[c])
                height = 1 + max(heights[a], heights[c])
                allowed += wait * (heights[top] - 1 - max(height, heights[b]))
            spanned = modes[a] | modes[c]
            if (first := volumes[(spanned & live).bit_count()]) > allowed:
                continue
            kept = spanned & (modes[b] | modes[top])
            size = volumes[(kept & live).bit_count()]
            traffic = sizes[a] + sizes[c] + size
            first += element * traffic
            if traffic > room and (excess := (sizes[a] * copies[a] + sizes[c] * copies[c] + size) / room) > 1:
                first *= excess * excess
            traffic = size + sizes[b] + sizes[top]
            second = volumes[((kept | modes[b]) & live).bit_count()] + element * traffic
            if traffic > room and (excess := (size + sizes[b] * copies[b] + sizes[top] * copies[top]) / room) > 1:
                second *= excess * excess
            if first + second <= allowed:
                left[inner], right[inner], modes[inner], sizes[inner], costs[inner] = a, c, kept, size, first
                left[top], right[top], costs[top] = inner, b, second
                if wait:
                    heights[inner], heights[top] = height, 1 + max(height, heights[b])

    def undo_cuts(self) -> None:
        """Undo a few at random, so that others can take their place."""
        if cuts := list(self.slicing.lengths.items()):
            for _ in range(min(len(cuts), _CUTS_UNDONE)):
                del cuts[self._random.integers(len(cuts))]
            self.update(replace(self.slicing, lengths=dict(cuts)), self.room)

    def cut(self, room: float, temperature: float) -> int:
        """Cut until every step has `room`, and return the number of cuts. Each adds the least work for its relief."""
        slicing, footprints, made = self.slicing, self._footprints(), 0
        if footprints.max() > room:
            tensors = np.array([self._left, self._right, range(len(self._modes))])[:, self._count :]
            tensors = tensors[:, (footprints >= room / _SMALL_FOOTPRINT) | (tensors[2] == self._steps[0])]
            has = self._bits.table([self._modes[tensor] for tensor in tensors.ravel().tolist()])
            has = has.reshape(3, tensors.shape[1], -1)
            steps, columns = np.nonzero(has[0] | has[1])
            has, modes = has[:, steps, columns], np.array(self._bits.modes)[columns]
            others = self._overhead + float(np.delete(self._costs, tensors[2]).sum())
            copies, extents = np.array(self._copies)[tensors], np.array(slicing.extents)
        while footprints.max() > room and slicing.count < MOST_SLICES:
            logs, shares = self._bits.logs(extents)[modes], np.where(extents == 3, 1 / 3, 0.5)
            copies[2, -1] = bool(slicing.lengths) + (slicing.terms > 1)
            sizes = self._bits.powers([np.bincount(steps, logs * own, tensors.shape[1]) for own in has])
            points, footprints = self._bits.powers(np.bincount(steps, logs, tensors.shape[1])), (sizes * copies).sum(0)
            spared = sizes[:, steps] * has * (1 - shares[modes])
            less = footprints[steps] - (spared * copies[:, steps]).sum(0)
            excess = np.log2(np.maximum(1, np.array([footprints[steps], less]) / room))
            relief = np.bincount(modes, (excess[0] - excess[1]) * (logs > 0), len(extents))
            if not relief.any():
                break
            saved = np.bincount(
                modes, points[steps] * (1 - shares[modes]) + self._element * spared.sum(0), len(extents)
            )
            overheads = np.log2((1 - saved / (others + points.sum() + self._element * sizes.sum())) / shares)
            scores = np.log2((np.maximum(0, overheads) + _LEAST_OVERHEAD) / np.maximum(relief, 1e-30))
            mode = int((scores - _CUT_NOISE * temperature * self._random.gumbel(size=len(extents))).argmin())
            slicing, made = slicing.halved(mode), made + 1
            extents[mode] = slicing.lengths[mode]
        if made or room != self.room:
            self.update(slicing, room)
        return made

    def snapshot(self) -> tuple[list[int], list[int], Slicing]:
        return self._left.copy(), self._right.copy(), self.slicing

    def path_of(self, left: list[int], right: list[int], slicing: Slicing) -> Path:
        numbers = {node: number for number, node in enumerate(reversed(self._backwards(left, right)), self._count)}
        pairs = ([numbers.get(child, child) for child in (left[node], right[node])] for node in numbers)
        return with_slices(linear_path(pairs, self._count), slicing.lengths)
