"""Rounds of annealing that grow in length. Each tries two kinds of start, and then improves the best tree so far.

A network that needs slices is searched twice side by side, with its memory limit and without. Neither the best tree
without the limit nor any one kind of start is reliably the best to slice.
"""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorops.paths.absorbing import Rest, absorbed
from tensorops.paths.annealing import MOVE_SECONDS, AnnealedTree, anneal
from tensorops.paths.mode_bits import ModeBits
from tensorops.paths.ranking import Ranking
from tensorops.paths.starts import Sweeps, by_elimination
from tensorops.paths.tree import Path, slices_of, volume, with_slices

logger = logging.getLogger(__name__)

_MOST_TABLE_BITS = 2**28
"""The operands times the bits of all modes. Beyond this, moves are too slow to be of use."""
_SHORTEST_ROUND_SECONDS, _START_SECONDS, _START_SECONDS_AN_OPERAND = 0.002, 0.01, 3e-5
_FIRST_SWEEPS, _GROWTH, _LENGTH_WHEN_SLICED = 40, 3, 4
_STALLED_ROUNDS, _MOST_IN_A_SMALL_NETWORK = 3, 8
_COOLEST, _COOL, _HOTTEST_WHEN_SLICED, _HOTTEST = 0.1, 0.2, 0.35, 0.55
_SHARE_FOR_ABSORBING = 0.01
_LEAST_GAIN, _WORTH_JUDGING, _JUDGING_SECONDS_AN_OPERAND = 0.98, 1.5, 5e-4


class _Start(NamedTuple):
    rest: Rest
    path: Path
    temperature: float


@dataclass
class _Track:
    """The search under one limit on memory."""

    room: float
    length: int
    """How long its runs are, beside those of another track."""
    kinds: list[Callable[[], _Start]]
    """The ways to get a start. The last to win is the first, and the others take turns."""
    best: _Start | None = None
    cost: float = math.inf


def improve(ranking: Ranking) -> None:
    network = ranking.network
    if 0 < len(network.terms) * sum(math.log2(network.extents[mode]) for mode in network.holders()) < _MOST_TABLE_BITS:
        _Rounds(ranking).run()


class _Rounds:
    def __init__(self, ranking: Ranking) -> None:
        self._ranking, self._clock, self._random = ranking, ranking.clock, np.random.default_rng(0)
        network = ranking.network
        self._whole = Rest.whole(network)
        # The annealer does not see the absorbed steps, so they must matter neither for time nor for memory.
        room = max(1, ranking.room / ranking.cost_model.itemsize)
        rest = absorbed(network, _SHARE_FOR_ABSORBING * min(room, ranking.leader.multiply_adds / len(network.terms)))
        self._reduced = rest if rest.first_steps and len(rest.network.terms) > 2 else self._whole
        self._bits = {rest.first_steps: ModeBits(rest.network) for rest in (self._whole, self._reduced)}
        self._mean_log_extent = float(np.log2([network.extents[mode] for mode in network.holders()]).mean())
        self._sweeps = Sweeps(self._reduced.network, self._random)
        self._free = _Track(math.inf, 1, [partial(self._swept, 0), self._eliminated, partial(self._swept, 1)])
        kinds: list[Callable[[], _Start]] = [self._best_free, *(partial(self._swept, times) for times in (2, 1, 3))]
        self._fitted = _Track(room, _LENGTH_WHEN_SLICED, kinds)

    def run(self) -> None:
        ranking, clock = self._ranking, self._clock
        seconds = max(_SHORTEST_ROUND_SECONDS, _FIRST_SWEEPS * MOVE_SECONDS * len(self._reduced.network.terms))
        self._anneal(self._free, _Start(self._whole, ranking.leader.tree.path, _COOL), seconds)
        if (best := ranking.best) and best.slicing.lengths:
            path = with_slices(best.tree.path, best.slicing.lengths)
            self._anneal(self._fitted, _Start(self._whole, path, _COOL), seconds)
        record, last_gain, is_extended = ranking.seconds, -1, False
        for number in itertools.count():
            length, left = 2 * sum(track.length for track in self._tracks), ranking.allowed - clock.spent
            if is_last := number > 0 and left < (1 + _GROWTH) * length * seconds:
                seconds = left / length
            if left <= 0:
                return
            if not is_extended and min(ranking.allowed, clock.spent + length * seconds) > ranking.budget.most_seconds:
                message = "the best path so far would take %.2g s, so the search goes on for up to %.0f s"
                logger.warning(message, ranking.seconds, ranking.allowed)
                is_extended = True
            self._round(self._free, seconds)
            if self._fitted in self._tracks:
                self._round(self._fitted, seconds * self._fitted.length)
            if (now := ranking.seconds) < _LEAST_GAIN * record:
                record, last_gain = now, number
            if is_last or number - last_gain >= self._patience:
                return
            seconds *= _GROWTH

    @property
    def _patience(self) -> int:
        """The rounds without a gain that end the search. A small network, or one like a chain, hides little."""
        network, leader = self._ranking.network, self._ranking.leader
        grows = leader.largest > max(volume(term, network.extents) for term in (*network.terms, network.output))
        is_hard = grows or self._fitted in self._tracks
        return _STALLED_ROUNDS if is_hard and len(network.terms) > _MOST_IN_A_SMALL_NETWORK else 1

    @property
    def _tracks(self) -> Sequence[_Track]:
        return [self._free, self._fitted] if self._ranking.leader.peak > self._ranking.memory else [self._free]

    def _round(self, track: _Track, seconds: float) -> None:
        pair = track.kinds[:2]
        costs = [self._anneal(track, kind(), seconds / 2) for kind in pair if self._has_time(track)]
        winner, loser = pair if costs == sorted(costs) else pair[::-1]
        track.kinds = [winner, *track.kinds[2:], loser]
        if track.best and self._has_time(track):
            temperature = self._random.uniform(_COOLEST, _HOTTEST if track is self._free else _HOTTEST_WHEN_SLICED)
            self._anneal(track, track.best._replace(temperature=temperature), seconds)

    def _has_time(self, track: _Track) -> bool:
        return track.best is None or self._clock.spent < self._ranking.allowed

    def _anneal(self, track: _Track, start: _Start, seconds: float) -> float:
        ranking, rest = self._ranking, start.rest
        tree = AnnealedTree(rest, self._bits[rest.first_steps], start.path, ranking.cost_model, self._random)
        # A move costs a power of an extent, so long modes may need more heat to get past it.
        temperature = start.temperature * self._mean_log_extent ** self._random.random()
        cost, path = anneal(tree, track.room, temperature, seconds, self._clock)
        # The annealer's costs are rough, so a close second is judged too, if that takes little time beside its run.
        is_long = seconds > _JUDGING_SECONDS_AN_OPERAND * len(ranking.network.terms)
        if cost < track.cost * (_WORTH_JUDGING if is_long else 1):
            ranking.consider(with_slices((*rest.first_steps, *path), slices_of(path)))
        if cost < track.cost:
            track.best, track.cost = start._replace(path=path), cost
        return cost

    # Starts

    def _swept(self, bisections: int) -> _Start:
        self._clock.count(_START_SECONDS * 2**bisections + _START_SECONDS_AN_OPERAND * len(self._reduced.network.terms))
        return _Start(self._reduced, self._sweeps.path(bisections), self._random.uniform(_COOL, _HOTTEST))

    def _eliminated(self) -> _Start:
        self._clock.count(_START_SECONDS_AN_OPERAND * len(self._reduced.network.terms))
        return _Start(self._reduced, by_elimination(self._reduced.network, self._random), _COOL)

    def _best_free(self) -> _Start:
        assert self._free.best is not None
        return self._free.best._replace(temperature=_HOTTEST_WHEN_SLICED)
