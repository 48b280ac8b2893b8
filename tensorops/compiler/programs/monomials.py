"""Products of tensors in a canonical form, with each way to compute them from two smaller ones."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tensorops.base.forking import cached_property
from tensorops.ir.canonical import Labelled, canonical
from tensorops.paths.cost_model import PathCostModel

_LAUNCH_SECONDS = 2.5e-6
"""What one more step adds to a graph on a GPU."""
_ONCE = 1e-3
"""Work on constants is done once, so it counts for this much."""


class Atom(NamedTuple):
    """A tensor that is not multiplied out: a value of the computation, or a sum that factoring has made."""

    number: int
    shape: tuple[int, ...]
    is_constant: bool


class Use(NamedTuple):
    """A monomial, with a mode for each axis of its result."""

    monomial: "Monomial"
    modes: tuple[int, ...]


class Term(NamedTuple):
    """One term of a sum whose modes are 0, 1, 2 and so on."""

    coefficient: complex
    monomial: "Monomial"
    modes: tuple[int, ...]


class Split(NamedTuple):
    """A monomial's last step. Its sides are in the monomial's own modes."""

    left: Use
    right: Use
    seconds: float


class Monomial:
    """Each factor's label is an `Atom` and whether that is conjugated. `Monomials` makes one object of each."""

    def __init__(
        self,
        factors: tuple[Labelled, ...],
        kept: tuple[int, ...],
        symmetries: Sequence[Sequence[int]],
        known: "Monomials",
    ) -> None:
        self.factors, self.kept, self.key, self._known = factors, kept, (factors, kept), known
        self.symmetries = symmetries
        """The permutations of the result's axes that leave it as it is."""
        self.extents = {m: n for (atom, _), modes in factors for m, n in zip(modes, atom.shape, strict=True)}
        self.size = math.prod([self.extents[mode] for mode in kept], start=1.0)
        self.is_constant = all(atom.is_constant for (atom, _), _ in factors)
        self.is_atom = len(factors) == 1 and len(kept) == len(self.extents)
        """Whether it is one tensor as it is, or a diagonal of one."""

    def use(self, modes: Sequence[int]) -> Use:
        """The one form of all those that the symmetries make equal."""
        return Use(self, min([tuple([modes[axis] for axis in axes]) for axes in self.symmetries]))

    @cached_property
    def splits(self) -> dict[int, Split]:
        """By a bit mask of the factors on the left. The last factor is always on the right."""
        count, splits = len(self.factors), {}
        for mask in range(1, 1 << count - 1):
            left, right = ([x for n, x in enumerate(self.factors) if (mask >> n & 1) == side] for side in (1, 0))
            sides = [
                self._known.of(own, {*self.kept, *[mode for _, modes in other for mode in modes]})
                for own, other in ((left, right), (right, left))
            ]
            points = math.prod([self.extents[mode] for mode in {*sides[0].modes, *sides[1].modes}], start=1.0)
            splits[mask] = Split(sides[0], sides[1], self._step_seconds([x.monomial.size for x in sides], points))
        return splits

    @cached_property
    def seconds(self) -> float:
        """The time of the best path, if nothing is shared."""
        if len(self.factors) == 1:
            points = math.prod(self.extents.values(), start=1.0)
            return 0.0 if self.is_atom else self._step_seconds([points], points)
        return min(x.seconds + x.left.monomial.seconds + x.right.monomial.seconds for x in self.splits.values())

    @cached_property
    def adding_seconds(self) -> float:
        """What it costs to add this to a sum, besides computing it."""
        return self.size * self._known.cost_model.element * (_ONCE if self.is_constant else 1)

    def _step_seconds(self, sizes: Sequence[float], points: float) -> float:
        seconds = self._known.cost_model.step_work([*sizes, self.size], points) + self._known.step_seconds
        is_kept = self.is_constant and self.size <= self._known.most_kept_elements
        return seconds * (_ONCE if is_kept else 1)


class Monomials:
    """All the monomials of one dtype. A result of constants can be kept if it has up to `most_kept_elements`."""

    def __init__(self, cost_model: PathCostModel, most_kept_elements: float) -> None:
        self.cost_model, self.most_kept_elements = cost_model, most_kept_elements
        self.step_seconds = cost_model.step if cost_model.on_host else _LAUNCH_SECONDS
        self._by_key: dict[object, Monomial] = {}

    def of(self, factors: Sequence[Labelled], kept: Collection[int]) -> Use:
        """The product of these factors, summed over the modes that are not kept."""
        spelled, spellings = canonical(factors, kept)
        first, *_ = results = [[mode for mode in spelling.modes if mode in kept] for spelling in spellings]
        key = spelled, tuple([number for number, mode in enumerate(spellings[0].modes) if mode in kept])
        if key not in self._by_key:
            symmetries = list(dict.fromkeys(tuple(map(first.index, modes)) for modes in results))
            self._by_key[key] = Monomial(*key, symmetries, self)
        return self._by_key[key].use(first)


def merged(terms: Iterable[Term]) -> list[Term]:
    """Add the coefficients of equal terms. One that cancels stays, as it may hold a NaN."""
    coefficients: dict[Use, complex] = {}
    for coefficient, monomial, modes in terms:
        use = Use(monomial, modes)
        coefficients[use] = coefficients.get(use, 0) + coefficient
    return [Term(coefficient, *use) for use, coefficient in coefficients.items()]
