"""A factorisation: the steps and the inner sums that compute some polynomials, built from a list of choices.

Any choices give the right result or a `StaleChoicesError`, so a plan file can hold them. Each is a list of integers:

- for a sum of several terms, its `Mirror` as the sign and the modes, or nothing;
- then each group as its `Pick`s one after another, and at last nothing;
- for a product of over two factors, the mask of its split.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from tensorops.compiler.programs.grouping import LINKS, Mirror, Pick, divide
from tensorops.compiler.programs.monomials import Atom, Monomial, Monomials, Split, Term, merged

Choice = tuple[int, ...]

_FIRST_SUM = 2**40
"""Inner sums are numbered past the values of any computation."""
_MOST_SPELLINGS = 4


class StaleChoicesError(Exception):
    """The choices were made for other polynomials."""


class Chooser(Protocol):
    def mirror(self, terms: Sequence[Term], rank: int) -> Mirror | None: ...

    def groups(self, pool: dict[int, Term], mirror: Mirror | None) -> Iterator[Sequence[Pick]]: ...

    def split(self, monomial: Monomial) -> int: ...


class GivenChoices:
    """The `Chooser` that follows a list."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        self._choices = iter(choices)

    def take(self) -> Choice:
        if (choice := next(self._choices, None)) is None:
            raise StaleChoicesError
        return choice

    def mirror(self, terms: Sequence[Term], rank: int) -> Mirror | None:
        if not (choice := self.take()):
            return None
        sign, *modes = choice
        if abs(sign) != 1 or sorted(modes) != list(range(rank)) or any(modes[m] != n for n, m in enumerate(modes)):
            raise StaleChoicesError
        return Mirror(sign, tuple(modes))

    def groups(self, pool: dict[int, Term], mirror: Mirror | None) -> Iterator[Sequence[Pick]]:
        while choice := self.take():
            picks = list(map(Pick, choice[::3], choice[1::3], choice[2::3]))
            valid = [x for x in picks if x.term in pool and abs(x.side) in pool[x.term].monomial.splits]
            if not 1 < len({pick.term for pick in valid}) == len(picks) or (any(choice[2::3]) and not mirror):
                raise StaleChoicesError
            yield picks

    def split(self, monomial: Monomial) -> int:
        if len(choice := self.take()) != 1 or choice[0] not in monomial.splits:
            raise StaleChoicesError
        return choice[0]


class InnerSum(NamedTuple):
    terms: list[Term]
    mirror: Mirror | None = None
    """If the sum will be added to this image of itself, each term may be replaced by its own image."""


class Factorisation:
    """All its records only grow, so that a trial can be taken back."""

    def __init__(self) -> None:
        self.steps: dict[Monomial, Split | None] = {}
        """How each product is computed. One of a single factor has no split."""
        self.sums: dict[Atom, list[Term]] = {}
        """The inner sums that have been factored in their turn."""
        self.choices: list[Choice] = []
        self._atoms: dict[object, Atom] = {}
        self._unfactored: dict[Atom, InnerSum] = {}
        self._records: list[dict[Any, Any]] = [self.steps, self.sums, self._atoms, self._unfactored]

    def mark(self) -> list[int]:
        return [*map(len, self._records), len(self.choices)]

    def take_back(self, mark: Sequence[int]) -> None:
        for record, length in zip(self._records, mark, strict=False):
            while len(record) > length:
                record.popitem()
        del self.choices[mark[-1] :]

    def added_since(self, mark: Sequence[int]) -> tuple[list[Monomial], list[list[Term]]]:
        """The products and the inner sums."""
        steps = itertools.islice(reversed(self.steps), len(self.steps) - mark[0])
        return list(steps), list(itertools.islice(reversed(self.sums.values()), len(self.sums) - mark[1]))

    def add(self, total: InnerSum, shape: tuple[int, ...], monomials: Monomials, chooser: Chooser) -> list[Term]:
        """Factor a sum, and all that it needs. Return the terms that are left of it."""
        terms, mirror = total
        if len(terms) > 1:
            found = None if mirror else chooser.mirror(terms, len(shape))
            self.choices += [] if mirror else [(found.sign, *found.modes) if found else ()]
            terms = self._halved(terms, shape, found, monomials) if found else terms
            pool, numbers = dict(enumerate(terms)), itertools.count(len(terms))
            for picks in chooser.groups(pool, mirror):
                self.choices.append(tuple(itertools.chain(*picks)))
                pool[next(numbers)] = self._grouped(pool, picks, mirror, monomials)
            self.choices.append(())
            terms = list(pool.values())
        for term in terms:
            self._compute(term.monomial, monomials, chooser)
        return terms

    def _compute(self, monomial: Monomial, monomials: Monomials, chooser: Chooser) -> None:
        if monomial in self.steps:
            return
        if len(monomial.factors) == 1:
            (atom, _), _ = monomial.factors[0]
            if atom in self._unfactored and atom not in self.sums:
                self.sums[atom] = self.add(self._unfactored[atom], atom.shape, monomials, chooser)
            self.steps[monomial] = None
            return
        mask = 1
        if len(monomial.factors) > 2:
            self.choices.append((mask := chooser.split(monomial),))
        split = monomial.splits[mask]
        self._compute(split.left.monomial, monomials, chooser)
        self._compute(split.right.monomial, monomials, chooser)
        self.steps[monomial] = split

    def _halved(
        self, terms: Sequence[Term], shape: tuple[int, ...], mirror: Mirror, monomials: Monomials
    ) -> list[Term]:
        half, others = mirror.divide(terms)
        if not half or shape != tuple(shape[mode] for mode in mirror.modes):
            raise StaleChoicesError
        atom, modes = self._new_atom(InnerSum(half, mirror), shape), tuple(range(len(shape)))
        term = Term(1, *monomials.of([((atom, False), modes)], modes))
        return [*others, term, mirror.image(term)]

    def _grouped(
        self, pool: dict[int, Term], picks: Sequence[Pick], mirror: Mirror | None, monomials: Monomials
    ) -> Term:
        """Take the terms out of the pool, and return their common factor times the sum of their rests."""
        terms = [mirror.image(pool.pop(x.term)) if mirror and x.flipped else pool.pop(x.term) for x in picks]
        divisions = [divide(term, pick.side) for term, pick in zip(terms, picks, strict=True)]
        if len({division.key for division in divisions}) > 1:
            raise StaleChoicesError
        scale, atom, modes = self._sum_of(merged(division.rest for division in divisions))
        common, its_modes = divisions[0].common
        names = {mode: 2 * LINKS + mode for mode in common.extents} | dict(zip(common.kept, its_modes, strict=True))
        factors = [(label, tuple([names[mode] for mode in own])) for label, own in common.factors]
        return Term(scale, *monomials.of([*factors, ((atom, False), modes)], terms[0].modes))

    def _sum_of(self, terms: Sequence[Term]) -> tuple[float, Atom, tuple[int, ...]]:
        """An inner sum as a power of two, an atom and its modes. Sums that differ only in the others share the atom."""
        least = min(term.monomial.key for term in terms)
        spellings = []
        for first in [term for term in terms if term.monomial.key == least][:_MOST_SPELLINGS]:
            size = abs(first.coefficient) or 1
            scale = math.copysign(2.0 ** (math.frexp(size)[1] - 1), first.coefficient.real)
            axes = {mode: axis for axis, mode in enumerate(first.modes)}
            own = [Term(x.coefficient / scale, *x.monomial.use([axes[mode] for mode in x.modes])) for x in terms]
            own.sort(key=lambda term: (term.monomial.key, term.modes))
            rank = [(term.modes, term.coefficient.real, term.coefficient.imag) for term in own]
            spellings.append((rank, own, scale, first))
        _, own, scale, first = min(spellings, key=lambda spelling: spelling[0])
        if (key := tuple(own)) not in self._atoms:
            shape = tuple([first.monomial.extents[mode] for mode in first.monomial.kept])
            self._atoms[key] = self._new_atom(InnerSum(own), shape)
        return scale, self._atoms[key], first.modes

    def _new_atom(self, total: InnerSum, shape: tuple[int, ...]) -> Atom:
        atom = Atom(_FIRST_SUM + len(self._unfactored), shape, all(term.monomial.is_constant for term in total.terms))
        self._unfactored[atom] = total
        return atom
