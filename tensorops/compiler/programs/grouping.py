"""The two ways to shorten a sum: taking out a common factor, and computing a term once for its mirror image too."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tensorops.compiler.programs.monomials import Monomial, Term, Use

LINKS = 1000
"""The modes that a common factor and the rest are summed over are numbered from here, past the modes of any sum."""
_MOST_IMAGES = 8
"""Among the terms of one monomial, only so many are compared in search of a mirror."""


class Mirror(NamedTuple):
    """A sum may hold the image of some of its terms: the same with modes exchanged in pairs, and times a sign."""

    sign: int
    modes: tuple[int, ...]

    def image(self, term: Term) -> Term:
        return Term(self.sign * term.coefficient, *term.monomial.use([self.modes[mode] for mode in term.modes]))

    def divide(self, terms: Sequence[Term]) -> tuple[list[Term], list[Term]]:
        """Return one term of each pair of images, and the terms that have no image."""
        unmatched, half = dict[Term, None](), []
        for term in terms:
            if (image := self.image(term)) in unmatched and len(term.modes) == len(self.modes):
                del unmatched[image]
                half.append(image)
            else:
                unmatched[term] = None
        return half, list(unmatched)


def best_mirror(terms: Sequence[Term], rank: int) -> Mirror | None:
    """The mirror that spares the most work, or None if none spares any."""
    alike, spared = defaultdict[Monomial, list[Term]](list), defaultdict[Mirror, float](float)
    for term in terms:
        if len(term.modes) == rank:
            alike[term.monomial].append(term)
    for monomial, uses in alike.items():
        for one, other in itertools.combinations(uses[:_MOST_IMAGES], 2):
            for sign, axes in itertools.product((1, -1), monomial.symmetries):
                exchange = {mode: other.modes[axis] for mode, axis in zip(one.modes, axes, strict=True)}
                if other.coefficient == sign * one.coefficient and all(exchange[exchange[m]] == m for m in exchange):
                    spared[Mirror(sign, tuple(exchange[mode] for mode in range(rank)))] += monomial.seconds
    return max(filter(spared.__getitem__, spared), key=spared.__getitem__, default=None)


class Pick(NamedTuple):
    """Names a factor of one term."""

    term: int
    side: int
    """The mask of a split for its left side, or minus that for its right."""
    flipped: int
    """1 if the term's mirror image is taken in its place."""


class Division(NamedTuple):
    """A term as a `common` factor times a `rest`."""

    common: Use
    rest: Term
    step_seconds: float

    @property
    def key(self) -> tuple[Use, frozenset[int]]:
        """Terms can be grouped if this is equal."""
        return self.common, frozenset(self.rest.modes)


def divide(term: Term, side: int) -> Division:
    split = term.monomial.splits[abs(side)]
    common, rest = split[:2] if side > 0 else split[1::-1]
    external = dict(zip(term.monomial.kept, term.modes, strict=True))
    options = []
    for axes in common.monomial.symmetries:
        modes = [common.modes[axis] for axis in axes]
        names = external | dict(zip([mode for mode in modes if mode not in external], itertools.count(LINKS)))
        options.append((tuple([names[mode] for mode in modes]), [names[mode] for mode in rest.modes]))
    common_modes, rest_modes = min(options)
    return Division(
        Use(common.monomial, common_modes), Term(term.coefficient, *rest.monomial.use(rest_modes)), split.seconds
    )


class _Gain(NamedTuple):
    """What a group would gain from one term, and what the group costs."""

    gain: float
    cost: float
    side: int
    flipped: int


class GreedyGroups:
    """Finds the group that gains most, again and again. It remembers each term's factors for later searches."""

    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self._offers: dict[tuple[Use, Mirror | None], dict[object, _Gain]] = {}

    def groups(self, pool: dict[int, Term], mirror: Mirror | None, noise: Callable[[], float]) -> Iterator[list[Pick]]:
        """After each group, the caller replaces its terms in `pool` with one that has the next number."""
        members, weights = defaultdict[object, dict[int, _Gain]](dict), defaultdict[object, float](noise)
        heap: list[tuple[float, int, object]] = []
        ties, new = itertools.count(), list(pool)

        def priority(key: object) -> float:
            members[key] = offers = {number: offer for number, offer in members[key].items() if number in pool}
            if len(offers) < 2:
                return 0
            return weights[key] * (next(iter(offers.values())).cost - sum([offer.gain for offer in offers.values()]))

        while True:
            touched = {}
            for number in new:
                for key, offer in self._offers_of(pool[number], mirror).items():
                    members[key][number] = touched[key] = offer
            for key in touched:
                if len(members[key]) > 1:
                    heapq.heappush(heap, (priority(key), next(ties), key))
            while heap and (former := heap[0][0]) < 0:  # Gains only fall as terms are taken, so they are updated late.
                key = heapq.heappop(heap)[2]
                if (current := priority(key)) <= former:
                    break
                heapq.heappush(heap, (current, next(ties), key))
            else:
                return
            yield [Pick(number, offer.side, offer.flipped) for number, offer in members[key].items()]
            new = [next(reversed(pool))]

    def _offers_of(self, term: Term, mirror: Mirror | None) -> dict[object, _Gain]:
        monomial, known = term.monomial, (Use(*term[1:]), mirror)
        if known not in self._offers:
            offers = self._offers[known] = {}
            for flipped, form in enumerate([term, mirror.image(term)] if mirror else [term]):
                for side in [*monomial.splits, *[-mask for mask in monomial.splits]]:
                    division = divide(form, side)
                    rest = division.rest.monomial
                    gain = monomial.seconds + monomial.adding_seconds - rest.seconds - rest.adding_seconds
                    cost = division.common.monomial.seconds + division.step_seconds + monomial.adding_seconds
                    if rest.is_atom and not rest.is_constant:  # Such terms need a step of their own to be added up.
                        cost += self._step_seconds + rest.adding_seconds
                    if gain > (offers[division.key].gain if division.key in offers else 0):
                        offers[division.key] = _Gain(gain, cost, side, flipped)
        return self._offers[known]
