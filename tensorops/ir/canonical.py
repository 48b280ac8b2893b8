"""One spelling for a product of labelled tensors, whatever the order of its factors and the names of its modes."""

import itertools
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

_MOST_ORDERS = 24
"""If factors that look alike can be ordered in more ways, one is taken. That only loses a chance to share."""

Labelled = tuple[Any, tuple[int, ...]]
"""Something that identifies a tensor and can be sorted, and the tensor's modes."""


class Spelling(NamedTuple):
    order: Sequence[int]
    """The positions of the factors."""
    modes: list[int]
    """The modes, by their first appearance in that order."""


def canonical(factors: Sequence[Labelled], kept: Container[int]) -> tuple[tuple[Labelled, ...], list[Spelling]]:
    """Return the factors in order with their modes numbered afresh, and each way to get there.

    There are several ways if the product has a symmetry, as the outer product of a vector with itself does.
    """
    looks = [(label, [mode in kept for mode in modes]) for label, modes in factors]
    ranked = sorted(range(len(factors)), key=looks.__getitem__)
    alike = [list(run) for _, run in itertools.groupby(ranked, looks.__getitem__)]
    orders = [ranked]
    if len(alike) < len(ranked) and math.prod(math.factorial(len(run)) for run in alike) <= _MOST_ORDERS:
        orders = [list(itertools.chain(*runs)) for runs in itertools.product(*map(itertools.permutations, alike))]
    least, spellings = None, list[Spelling]()
    for order in orders:
        numbers: dict[int, int] = {}
        terms = [tuple([numbers.setdefault(mode, len(numbers)) for mode in factors[n][1]]) for n in order]
        if least is None or terms < least:
            least, spellings = terms, []
        if terms == least:
            spellings.append(Spelling(order, list(numbers)))
    return tuple(zip([factors[n][0] for n in ranked], least or (), strict=True)), spellings
