"""Rounds of annealing that double in length. Each tries new starts, and then improves the best tree so far."""

import itertools
import logging
import math
from typing import NamedTuple

import numpy as np

from tensorops.paths.absorbing import absorbed
from tensorops.paths.annealing import MOVE_SECONDS, AnnealedTree, anneal
from tensorops.paths.mode_bits import ModeBits
from tensorops.paths.ranking import Ranking
from tensorops.paths.slicing import slices_of, with_slices
from tensorops.paths.starts import Sweeps, by_elimination
from tensorops.paths.tree import Network, Path

logger = logging.getLogger(__name__)

G = dict(first=40, hot=0.7, cool=0.25, fresh=2, sl=0.5, stall=8, lo=0.25, share=1.0)
_MOST_TABLE_BITS = 2**28
_START_SECONDS_AN_OPERAND = 3e-5
_SHARE_FOR_ABSORBING = 0.01
_LEAST_GAIN, _WORTH_JUDGING = 0.98, 1.5


class _Form(NamedTuple):
    """What is left of the network after the first steps of a path."""

    first_steps: Path
    network: Network
    bits: ModeBits


class _Found(NamedTuple):
    cost: float
    path: Path
    form: _Form


def improve(ranking: Ranking) -> None:
    network = ranking.network
    if 0 < len(network.terms) * sum(math.log2(network.extents[mode]) for mode in network.holders()) < _MOST_TABLE_BITS:
        _Rounds(ranking).run()


class _Rounds:
    def __init__(self, ranking: Ranking) -> None:
        self._ranking, self._clock, self._random = ranking, ranking.clock, np.random.default_rng(G.get("seed", 0))
        network, self._room = ranking.network, max(1, ranking.room / ranking.cost_model.itemsize)
        self._whole = _Form((), network, ModeBits(network))
        steps, rest = absorbed(network, _SHARE_FOR_ABSORBING * ranking.leader.multiply_adds / len(network.terms))
        self._reduced = _Form(steps, rest, ModeBits(rest)) if steps and len(rest.terms) > 2 else self._whole
        self._sweeps = Sweeps(self._reduced.network, self._random)
        self._free: list[_Found] = []
        """The best trees if memory is ignored."""
        self._fitted: list[_Found] = []

    def run(self) -> None:
        ranking, clock, reduced = self._ranking, self._clock, self._reduced
        seconds = max(0.002, G["first"] * MOVE_SECONDS * len(reduced.network.terms))
        for known in {ranking.leader.tree.path, (ranking.best or ranking.leader).tree.path}:
            self._anneal(self._whole, known, G["cool"], seconds)
        record, gained_at, is_extended = math.inf, 0.0, False
        for number in itertools.count():
            if (left := ranking.allowed - clock.spent) <= 0:
                return
            if left < 3 * self._lengths * seconds:
                seconds = left / self._lengths
            if not is_extended and clock.spent + self._lengths * seconds > 1.1 * ranking.budget.most_seconds:
                is_extended = True
                message = "the best path so far would take %.2g s, so the search goes on for up to %.0f s"
                logger.warning(message, (ranking.best or ranking.leader).seconds, ranking.allowed)
            self._round(number, seconds)
            if (now := (ranking.best or ranking.leader).seconds) < _LEAST_GAIN * record:
                record, gained_at = now, clock.spent
            if clock.spent > G["stall"] * gained_at or left <= self._lengths * seconds:
                return
            seconds *= 2

    @property
    def _needs_slices(self) -> bool:
        return self._ranking.leader.peak > self._ranking.memory

    @property
    def _lengths(self) -> float:
        return 2 + 4 * self._needs_slices

    def _round(self, number: int, seconds: float) -> None:
        reduced, random = self._reduced, self._random
        count = G["fresh"]
        for n in range(count):
            self._clock.count(_START_SECONDS_AN_OPERAND * len(reduced.network.terms))
            if n == 0 and number < 2 + self._elimination_wins:
                start, temperature = by_elimination(reduced.network, random), G["cool"]
            else:
                start, temperature = self._sweeps.path(), random.uniform(G["lo"], G["hot"])
            self._anneal(reduced, start, temperature, seconds / count)
        best = self._free[0]
        self._anneal(best.form, best.path, random.uniform(0.1, G["hot"]), seconds)
        if self._needs_slices:
            start = self._free[0]
            self._anneal(start.form, start.path, G["sl"], 2 * seconds, self._room)
            start = self._fitted[0]
            self._anneal(start.form, start.path, random.uniform(0.2, G["sl"]), 2 * seconds, self._room)

    _elimination_wins = 100

    def _anneal(self, form: _Form, start: Path, temperature: float, seconds: float, room: float = math.inf) -> None:
        ranking, peers = self._ranking, self._free if room == math.inf else self._fitted
        if peers and self._clock.spent >= ranking.allowed:
            return
        tree = AnnealedTree(form.network, form.bits, start, ranking.cost_model, self._random)
        cost, path = anneal(tree, room, temperature, seconds, self._clock)
        if G.get("v"):
            print(
                f"  {self._clock.spent:6.2f} {seconds:6.3f} T{temperature:.2f} room={room < math.inf} {math.log10(cost):.2f}"
            )
        if not peers or cost < peers[0].cost * (_WORTH_JUDGING if seconds > 1e-3 * len(ranking.network.terms) else 1):
            ranking.consider(with_slices((*form.first_steps, *path), slices_of(path)))
        peers.append(_Found(cost, path, form))
        peers.sort(key=lambda found: found.cost)
