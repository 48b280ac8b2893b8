"""Multiplying a program of sums and einsums out into a flat list of terms, by running it on symbols."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from string import ascii_letters
from types import SimpleNamespace

Factor = tuple[str, tuple[int, ...]]
Term = tuple[float, str, tuple[str, ...]]
"""A coefficient, the subscripts of an einsum, and the names of its operands."""

_summed_modes = itertools.count(100)


@dataclass
class Symbols:
    """A sum of products. Modes under 100 are the axes of the result, and the others are summed."""

    terms: list[tuple[float, list[Factor]]]

    def relabelled(self, modes: Sequence[int]) -> "Symbols":
        """Give each axis another mode, and the summed modes new ones."""
        summed = {mode for _, factors in self.terms for _, own in factors for mode in own if mode >= 100}
        names = dict(enumerate(modes)) | dict(zip(summed, _summed_modes, strict=False))
        return Symbols(
            [(c, [(name, tuple(map(names.get, own))) for name, own in factors]) for c, factors in self.terms]
        )

    def transpose(self, *axes: int) -> "Symbols":
        return self.relabelled([axes.index(axis) for axis in range(len(axes))])

    def __add__(self, other: "Symbols") -> "Symbols":
        return Symbols(self.terms + other.terms)

    def __sub__(self, other: "Symbols") -> "Symbols":
        return self + -1 * other

    def __rmul__(self, number: float) -> "Symbols":
        return Symbols([(number * coefficient, factors) for coefficient, factors in self.terms])


def _einsum(expression: str, *operands: Symbols) -> Symbols:
    inputs, output = expression.split("->")
    modes = dict(zip(inputs, _summed_modes, strict=False)) | {label: axis for axis, label in enumerate(output)}
    terms = [(1.0, [])]
    for labels, operand in zip(inputs.split(","), operands, strict=True):
        own = operand.relabelled([modes[label] for label in labels]).terms
        terms = [(c * d, factors + more) for c, factors in terms for d, more in own]
    return Symbols(terms)


def _spelling(factors: Iterable[Factor], symmetries: Mapping[str, Sequence[str]]) -> tuple[str, tuple[str, ...]]:
    """The first in the alphabet of all the ways to write a product."""
    spellings, names = [], tuple(sorted(name for name, _ in factors))
    for order in itertools.permutations(factors):
        if tuple(name for name, _ in order) == names:
            forms = [[[modes[int(axis)] for axis in axes] for axes in symmetries[name]] for name, modes in order]
            for terms in itertools.product(*forms):
                letters = {axis: ascii_letters[axis] for axis in range(8)}
                spelled = ["".join(letters.setdefault(mode, ascii_letters[len(letters)]) for mode in x) for x in terms]
                spellings.append(",".join(spelled))
    return min(spellings), names


@cache
def multiplied_out(program: Callable, symmetries: tuple[tuple[str, Sequence[str]], ...]) -> list[list[Term]]:
    """The terms of each result of `program(einsum, tensors)`. Those that the symmetries make equal are merged."""
    tensors = {name: Symbols([(1.0, [(name, tuple(map(int, orders[0])))])]) for name, orders in symmetries}
    results = []
    for total in program(_einsum, SimpleNamespace(**tensors)):
        coefficients = Counter()
        for coefficient, factors in total.terms:
            coefficients[_spelling(factors, dict(symmetries))] += coefficient
        output = ascii_letters[: 1 + max(mode for _, modes in total.terms[0][1] for mode in modes)]
        results.append([(c, f"{inputs}->{output}", names) for (inputs, names), c in coefficients.items() if c])
    return results
