"""Searching for a quick factorisation. The effort is counted and not timed, so the result is always the same."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from tensorops.compiler.programs.factorisation import Choice, Factorisation, GivenChoices, InnerSum
from tensorops.compiler.programs.grouping import GreedyGroups, Mirror, Pick, best_mirror
from tensorops.compiler.programs.monomials import Monomial, Monomials, Term
from tensorops.compiler.programs.polynomials import Polynomial

_MOST_TRIALS, _TERMS_IN_ALL_TRIALS = 24, 3000
_PLAIN_TRIALS = 3
"""The first trials draw nothing at random: no factoring, groups without mirrors, and groups with them."""
_NEGLIGIBLE_SHARE = 0.03
_NOISE = 0.6


def search(polynomials: Sequence[Polynomial], shapes: Sequence[tuple[int, ...]], may_group: bool) -> list[Choice]:
    """Take the polynomials in turn, each with what the earlier ones have computed already.

    A step that many of them could share may not pay for the first. So a second search spreads each step's cost over all
    that could use it.
    """
    total = sum(term.monomial.seconds for polynomial in polynomials for term in polynomial.terms)
    count = sum(len(polynomial.terms) for polynomial in polynomials)
    most = max(_PLAIN_TRIALS, min(_MOST_TRIALS, _TERMS_IN_ALL_TRIALS // max(count, 1)))
    groups: dict[Monomials, GreedyGroups] = {}

    def run(users: Mapping[Monomial, int], most_trials: int) -> tuple[float, list[Choice]]:
        factorisation, seconds = Factorisation(), 0.0
        for (_, terms, monomials), shape in zip(polynomials, shapes, strict=True):
            matters = sum(term.monomial.seconds for term in terms) > _NEGLIGIBLE_SHARE * total
            trials = min(most_trials, len(terms) + 1) if matters else _PLAIN_TRIALS
            greedy = groups.setdefault(monomials, GreedyGroups(monomials.step_seconds))
            add, mark = partial(factorisation.add, InnerSum(terms)), factorisation.mark()
            best = math.inf, list[Choice]()
            for trial in range(trials if may_group and len(terms) > 1 else 1):
                left = add(shape, monomials, _GreedyChooser(trial, factorisation, greedy, users))
                cost = _seconds_since(factorisation, mark, left, monomials)
                if cost < best[0] or not trial:
                    best = cost, factorisation.choices[mark[-1] :]
                factorisation.take_back(mark)
            add(shape, monomials, GivenChoices(best[1]))
            seconds += best[0]
        return seconds, factorisation.choices

    found = [run({}, most)]
    if users := _shared_parts(polynomials):
        found.append(run(users, _PLAIN_TRIALS))
    return min(found, key=lambda pair: pair[0])[1]


def _shared_parts(polynomials: Sequence[Polynomial]) -> dict[Monomial, int]:
    """The products that could be steps of several terms, each with the number of those."""
    users = Counter[Monomial]()
    for monomial in dict.fromkeys(term.monomial for polynomial in polynomials for term in polynomial.terms):
        users.update({monomial, *(side.monomial for split in monomial.splits.values() for side in split[:2])})
    return {monomial: count for monomial, count in users.items() if count > 1 and len(monomial.factors) > 1}


def _seconds_since(
    factorisation: Factorisation, mark: Sequence[int], terms: Sequence[Term], monomials: Monomials
) -> float:
    products, sums = factorisation.added_since(mark)
    seconds = sum(split.seconds if (split := factorisation.steps[one]) else one.seconds for one in products)
    for total in (*sums, terms):
        if len(total) > 1:
            seconds += sum(term.monomial.adding_seconds for term in total)
            if atoms := [term.monomial for term in total if term.monomial.is_atom][1:]:
                seconds += 0 if all(atom.is_constant for atom in atoms) else monomials.step_seconds
    return seconds


class _GreedyChooser:
    """The `Chooser` of one trial. It is greedy, and after the plain trials its estimates are blurred."""

    def __init__(self, number: int, found: Factorisation, greedy: GreedyGroups, users: Mapping[Monomial, int]) -> None:
        self._number, self._found, self._greedy, self._users = number, found, greedy, users
        self._random = random.Random(number) if number >= _PLAIN_TRIALS else None

    def mirror(self, terms: Sequence[Term], rank: int) -> Mirror | None:
        return best_mirror(terms, rank) if self._number and self._number % 2 == 0 else None

    def groups(self, pool: dict[int, Term], mirror: Mirror | None) -> Iterator[Sequence[Pick]]:
        return self._greedy.groups(pool, mirror, self._noise) if self._number else iter(())

    def _noise(self) -> float:
        return self._random.lognormvariate(0, _NOISE) if self._random else 1

    def split(self, monomial: Monomial) -> int:
        known: dict[Monomial, float] = {}

        def through(whole: Monomial, mask: int) -> float:
            left, right, seconds = whole.splits[mask]
            return seconds / self._users.get(whole, 1) + least(left.monomial) + least(right.monomial)

        def least(part: Monomial) -> float:
            if part in self._found.steps:
                return 0
            if part not in known:
                known[part] = min(map(partial(through, part), part.splits), default=part.seconds)
            return known[part]

        return min(monomial.splits, key=partial(through, monomial))
